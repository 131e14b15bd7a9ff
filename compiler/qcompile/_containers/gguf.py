"""A GGUF model, with what llama.cpp's converter changed put back: names, config keys and the order of rows."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from qcompile._containers import Contents, gguf_config, gguf_file, views
from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings

PAIRED_ROPE = {"llama"}  # architectures whose query and key rows are stored with each rotated pair side by side
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "model.rotary_emb.divisors",
}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def read(path: Path, vet: Callable[[Settings], object]) -> tuple[Contents, Settings]:
    """The model, and the metadata, which also holds the tokenizer. `vet` may refuse the architecture first."""
    files, metadata, stored = gguf_file.read_split(path)
    architecture = metadata.text("general.architecture")
    if (kind := metadata.text("general.type", "model")) != "model":
        raise CompileError(f"{path} is a GGUF {kind}, not a language model. Pass the model's own file.")
    tensors: dict[str, Tensor] = {}
    for tensor in stored:
        if tensors.setdefault(_canonical(tensor.name), tensor) is not tensor:
            raise tensor.file.damaged(f"it has two tensors named {tensor.name}")
    own = gguf_config.stated(metadata, architecture)
    translated = gguf_config.translate(own, architecture)
    config = Settings(translated | {"tie_word_embeddings": "lm_head.weight" not in tensors}, metadata.origin)
    vet(config)
    gguf_config.check(own, architecture)
    _split_fused(tensors, config)
    if architecture in PAIRED_ROPE:
        _unpair(tensors, config.integer("num_attention_heads"))
    return Contents("gguf", files, config, tensors, Settings({}, metadata.origin)), metadata


def _canonical(name: str) -> str:
    module, _, part = name.rpartition(".")
    if (layer := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and layer[2] in LAYER_MODULES:
        return f"model.layers.{layer[1]}.{LAYER_MODULES[layer[2]]}.{part}"
    return f"{MODULES[module]}.{part}" if module in MODULES else name


def _split_fused(tensors: dict[str, Tensor], config: Settings) -> None:
    """The converter's --fuse-qkv puts the rows of the queries, keys and values in one tensor."""
    for name, tensor in list(tensors.items()):
        if not (fused := re.fullmatch(r"(blk\.\d+)\.attn_qkv\.(weight|bias|scale|input_scale)", name)):
            continue
        heads, kv_heads = config.integer("num_attention_heads"), config.integer("num_key_value_heads")
        size, left_over = divmod(tensor.shape[0], heads + 2 * kv_heads)
        by_row = fused[2] in ("weight", "bias")
        if by_row and left_over:
            raise tensor.file.damaged(f"{name} does not hold {heads} query heads and {kv_heads} key and value heads")
        edges = (0, heads * size, (heads + kv_heads) * size, tensor.shape[0])
        for index, letter in enumerate("qkv"):
            part = views.cut(tensor, *edges[index : index + 2]) if by_row else tensor
            if tensors.setdefault(_canonical(f"{fused[1]}.attn_{letter}.{fused[2]}"), part) is not part:
                raise tensor.file.damaged(f"it has both {name} and a separate attn_{letter}")
        del tensors[name]


def _unpair(tensors: dict[str, Tensor], heads: int) -> None:
    """Within a head, stored row 2j is row j, and stored row 2j + 1 is row j + size / 2."""
    query = tensors.get("model.layers.0.self_attn.q_proj.weight")
    size = query.shape[0] // heads if query else 0
    for name, tensor in tensors.items():
        # A shape that does not divide is left for the architecture to refuse.
        moved = re.search(r"\.[qk]_proj\.(weight|bias)$", name) and tensor.size
        if moved and size and size % 2 == 0 and tensor.shape[0] % size == 0:
            order = np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
            tensors[name] = replace(tensor, order=order)
