"""A vision tower in llama.cpp's mmproj file, under the names and the config that transformers has for it."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcompile._architectures.processor import NESTED
from qcompile._architectures.wrappers import PROJECTOR, TOWER
from qcompile._containers import Contents, gguf_file, views
from qcompile._containers.tensor import FLOATS, File, Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings

ARCHITECTURE = "clip"
# For each GGUF architecture that has a tower: its projector_type, and the model_type of the two together.
FAMILIES = {
    "gemma3": ("gemma3", "gemma3"),
    "qwen35": ("qwen3vl_merger", "qwen3_5"),
    "qwen35moe": ("qwen3vl_merger", "qwen3_5_moe"),
}
BLOCK = re.compile(r"v\.blk\.([0-9]{1,9})\.(\w+)")
GEMMA_MODULES = {
    "v.patch_embd": f"{TOWER}.embeddings.patch_embedding",
    "v.position_embd": f"{TOWER}.embeddings.position_embedding",
    "v.post_ln": f"{TOWER}.post_layernorm",
    "mm.soft_emb_norm": f"{PROJECTOR}.mm_soft_emb_norm",
    "mm.input_projection": f"{PROJECTOR}.mm_input_projection",
    "v.blk": f"{TOWER}.encoder.layers",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
}
QWEN_MODULES = {
    "v.patch_embd": f"{TOWER}.patch_embed.proj",
    "v.position_embd": f"{TOWER}.pos_embed",
    "v.post_ln": f"{TOWER}.merger.norm",
    "mm.0": f"{TOWER}.merger.linear_fc1",
    "mm.2": f"{TOWER}.merger.linear_fc2",
    "v.blk": f"{TOWER}.blocks",
    **{"attn_qkv": "attn.qkv", "attn_out": "attn.proj"},
    **{"ln1": "norm1", "ln2": "norm2", "ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
}
KERNEL, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
PROCESSOR_KEYS = {"image_mean": "image_mean", "image_std": "image_std"}
PROCESSOR_KEYS |= {"image_min_pixels": "min_pixels", "image_max_pixels": "max_pixels"}
VISION = "clip.vision."


class Mismatch(Exception):
    """The file is sound, but not this model's tower. The message says what it is instead."""


def has_tower(model: Settings) -> bool:
    """Whether a model with this metadata could use one."""
    return model.text("general.architecture") in FAMILIES


def joined(contents: Contents, model: Settings, path: Path) -> Contents:
    """`contents` with the tower in `path`. `model` is the language model's metadata."""
    architecture, file = model.text("general.architecture"), File(path)
    projector, model_type = FAMILIES[architecture]
    metadata, stored = gguf_file.read_file(file)
    _require_match(metadata, projector, contents.config.integer("hidden_size"))
    named = {tensor.name: tensor for tensor in stored}
    if len(named) < len(stored):
        raise file.damaged("it has two tensors of one name")

    def size(key: str, default: int | None = None) -> int:
        return metadata.integer(VISION + key, default)

    tower: dict[str, Any] = {"hidden_size": size("embedding_length"), "patch_size": size("patch_size")}
    tower["hidden_act"] = "silu" if metadata.flag("clip.use_silu") else "gelu_pytorch_tanh"
    processor = {new: metadata.values.get(VISION + old) for old, new in PROCESSOR_KEYS.items()}
    wrapper: dict[str, Any] = {"model_type": model_type, "vision_config": tower, NESTED: processor}
    if projector == "gemma3":
        tower |= {"num_hidden_layers": size("block_count"), "num_attention_heads": size("attention.head_count")}
        tower["image_size"] = size("image_size")
        tower["layer_norm_eps"] = metadata.values.get(f"{VISION}attention.layer_norm_epsilon")
        side = size("image_size") // size("patch_size") // size("projector.scale_factor", 4)
        wrapper["mm_tokens_per_image"] = side * side
    else:  # the file's epsilon is the language model's, which the tower's own class does not use
        tower |= {"depth": size("block_count"), "num_heads": size("attention.head_count")}
        tower["spatial_merge_size"] = size("spatial_merge_size", 2)
        tower["num_position_embeddings"] = _required(named, POSITIONS, file).shape[0]
        named[KERNEL] = _both_frames(_required(named, KERNEL, file), _required(named, f"{KERNEL}.1", file))
        del named[f"{KERNEL}.1"]
        if sections := model.items(f"{architecture}.rope.dimension_sections", int, []):
            wrapper["rope_parameters"] = {"mrope_section": sections}

    modules = dict(GEMMA_MODULES if projector == "gemma3" else QWEN_MODULES)
    up = _required(named, "v.blk.0.ffn_up.weight", file)
    if up.shape[-1] != up.shape[0] == tower["hidden_size"]:  # older converters gave the two each other's names
        modules["ffn_up"], modules["ffn_down"] = modules["ffn_down"], modules["ffn_up"]
    tensors = {_usual(name, modules): tensor for name, tensor in named.items()}
    files, described = [*contents.files, file], Settings(wrapper, metadata.origin)
    return replace(contents, files=files, tensors=contents.tensors | tensors, wrapper=described)


def _require_match(metadata: Settings, projector: str, width: int) -> None:
    if (architecture := metadata.text("general.architecture", "")) != ARCHITECTURE:
        raise Mismatch(f"it is not an mmproj file, but has the architecture {architecture[:60]!r}")
    stated = metadata.text(f"{VISION}projector_type", metadata.text("clip.projector_type", ""))
    if stated != projector:
        raise Mismatch(f"its projector is of the type {stated[:60]!r}, and the model needs {projector!r}")
    if any(metadata.items(f"{VISION}is_deepstack_layers", bool, [])):
        raise Mismatch("it also feeds later layers (deepstack), as the tower of Qwen3-VL does")
    if (given := metadata.integer(f"{VISION}projection_dim", width)) != width:
        raise Mismatch(f"its embeddings are {given} wide, and the model's are {width}")


def _required(named: dict[str, Tensor], name: str, file: File) -> Tensor:
    if name not in named:
        raise CompileError(f"The tensor {name} is missing from {file.path}. Download the file again.")
    return named[name]


def _both_frames(first: Tensor, second: Tensor) -> Tensor:
    """The converter cuts the kernel [rows, channels, frames, side, side] into one for each frame."""
    first.expect(tuple(FLOATS), first.shape if len(first.shape) == 4 else ())
    second.expect((first.dtype,), first.shape)
    shape = first.shape[1:]
    return views.gathered((first, second), np.arange(2 * math.prod(shape)).reshape(2, *shape).swapaxes(0, 1))


def _usual(name: str, modules: dict[str, str]) -> str:
    """An unknown tensor goes under the tower too, which then has no place for it."""
    module, _, part = name.rpartition(".")
    if block := BLOCK.fullmatch(module):
        return f"{modules['v.blk']}.{block[1]}.{modules.get(block[2], block[2])}.{part}"
    return f"{modules[module]}.{part}" if module in modules else f"{TOWER}.{name}"
