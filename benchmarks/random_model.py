"""Seeded random tensors, a config and a tokenizer for any model that transformers can lay out."""

import copy
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import click
import numpy as np

from random_formats import FORMATS, ITEMS, Array, Draw, Format, Part, Place, normal

DEFAULT_SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_act": "silu",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": False,
    }
}
DEFAULT_SHAPES["Llama-3.2-1B"] = DEFAULT_SHAPES["Llama-3.1-8B"] | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "rope_scaling": DEFAULT_SHAPES["Llama-3.1-8B"]["rope_scaling"] | {"factor": 32.0},
    "tie_word_embeddings": True,
}
SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # Llama 3.1's defaults
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_ROW_SHIFT_BYTES = 74
_HYBRIDS = ("qwen3_next", "qwen3_5")
_NORMS_ADD_ONE = ("gemma", *_HYBRIDS)
_IMAGE_IDS = re.compile(r"(image|boi|eoi|vision_start|vision_end)_token_(id|index)")
_LOG_DECAY = -4  # so that a recurrent state lasts some tens of tokens


@dataclass(frozen=True)
class RandomTensor:
    name: str
    dtype: str  # as safetensors or GGUF names it
    shape: tuple[int, ...]
    draw: Draw
    seed: tuple[int, int]

    @property
    def size(self) -> int:
        weights, size = ITEMS[self.dtype]
        return prod(self.shape) // weights * size

    def rows(self) -> Array:
        """The bytes of each row. Rows are overlapping windows on one random sequence, so they take almost no memory."""
        count, item = prod(self.shape[:-1]), ITEMS[self.dtype][1]
        width = self.size // count
        shift = min(max(_ROW_SHIFT_BYTES // item, 1) * item, width)
        sequence = self.draw(np.random.default_rng(self.seed), ((count - 1) * shift + width) // item)
        return np.lib.stride_tricks.sliding_window_view(sequence.view(np.uint8), width)[::shift]


@dataclass(frozen=True)
class RandomModel:
    name: str
    format: Format
    config: dict[str, Any]
    tensors: list[RandomTensor]  # under their Hugging Face names

    @staticmethod
    def make(name: str, shapes: Path | None, format: str, layers: int | None = None, seed: int = 0) -> "RandomModel":
        entries = json.loads(shapes.read_bytes()) if shapes else DEFAULT_SHAPES
        if name not in entries:
            raise click.UsageError(f"No shape is named {name}. Choose from {', '.join(entries)}, or pass --shapes.")
        chosen = FORMATS[format]
        config = _config(entries[name], chosen, layers)
        llama = llama_shapes(config)
        if chosen.gguf and not llama:
            raise click.UsageError(f"{format} is written only for Llama shapes without biases.")
        depth, tensors = config.get("text_config", config)["num_hidden_layers"], []
        layout = llama or transformers_shapes(config)
        for tensor, shape in _by_expert(layout) if chosen.parts else layout.items():
            # llama.cpp quantizes a tied embedding as it would the head.
            role = "lm_head.weight" if chosen.gguf and "embed" in tensor and "lm_head.weight" not in layout else tensor
            for part in _stored_as(role, shape, chosen, depth, config["model_type"]):
                stored = ".".join([*tensor.split(".")[:-1], part.suffix])
                seeds = seed, zlib.crc32((part.seeded_as or stored).encode())
                tensors.append(RandomTensor(stored, part.dtype, part.shape, part.draw, seeds))
        return RandomModel(f"{name}-{format}", chosen, config, tensors)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    @property
    def bytes_per_token(self) -> int:
        """Of the matrices that a dense model multiplies by: not norms or biases, nor an embedding that is not tied."""
        untied = any(tensor.name.startswith("lm_head.") for tensor in self.tensors)
        left_out = ("norm", ".bias", *["embed_tokens"] * untied)
        return sum(tensor.size for tensor in self.tensors if not any(word in tensor.name for word in left_out))

    @property
    def head_size(self) -> int:
        return _head_size(self.config)

    def words(self) -> list[str]:
        """Single bytes, and made-up words for the other ids. Id 0 ends a text."""
        from tokenizers import pre_tokenizers

        count = self.config.get("text_config", self.config)["vocab_size"]
        return ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"w{index}" for index in range(count - 257))]

    def markers(self) -> dict[str, int]:
        """The words whose ids the config keeps for images."""
        ids = [number for key, number in self.config.items() if _IMAGE_IDS.fullmatch(key) and number is not None]
        words = self.words()
        return {words[number]: number for number in ids if number < len(words)}

    def tokenizer(self) -> str:
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(self.words())}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<eos>", *self.markers()])
        return str(tokenizer.to_str())


def _config(entry: dict[str, Any], format: Format, layers: int | None) -> dict[str, Any]:
    config = copy.deepcopy(entry)
    text = config.get("text_config", config)
    for section in (config, text):
        for key in ("quantization_config", "torch_dtype"):
            section.pop(key, None)
        section.update(dtype=_DTYPES[format.dense], bos_token_id=0, eos_token_id=0)
    if layers and layers < text["num_hidden_layers"]:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    if format.settings:
        config["quantization_config"] = format.settings
    return config


def transformers_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers would save, from a model that holds no memory."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    plain = copy.deepcopy({key: value for key, value in config.items() if key != "quantization_config"})
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.for_model(**plain))
    untied = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, untied).items()}


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def llama_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]] | None:
    """The same for a plain Llama. Importing transformers would take longer than writing the model."""
    if config["model_type"] != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
        return None
    hidden, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[count] * _head_size(config) for count in ("num_attention_heads", "num_key_value_heads"))
    layer: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (words, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{module}.weight": shape for module, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    return shapes if config.get("tie_word_embeddings") else shapes | {"lm_head.weight": (words, hidden)}


def _by_expert(layout: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Quantizers give each expert modules of its own, where gpt-oss stacks them as [expert, input, output]."""
    for name, shape in layout.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj(_bias)?", name)):
            yield name, shape
            continue
        roles = found[2].split("_")
        size = (shape[-1] // len(roles), *shape[1:-1])
        for expert, role in product(range(shape[0]), roles):
            yield f"{found[1]}.{expert}.{role}_proj.{'bias' if found[3] else 'weight'}", size


def _stored_as(name: str, shape: tuple[int, ...], format: Format, layers: int, model_type: str) -> Iterator[Part]:
    module, _, suffix = name.rpartition(".")
    if len(shape) < 2 or "bias" in name:
        adds_one = model_type.startswith(_NORMS_ADD_ONE) and "linear_attn" not in name
        mean = 1 if "norm" in name and "bias" not in name and not adds_one else 0
        mean = _LOG_DECAY if suffix == "A_log" else mean
        yield Part(suffix, format.dense, shape, partial(normal, format.dense, mean, 0.02))
        return
    place = Place(module, shape[0], shape[-1], layers)
    if format.parts and len(shape) == 2 and suffix == "weight" and format.quantizes(place):
        yield from format.parts(place)
    else:
        # Random recurrent layers amplify rounding until the self-test is blunt, unless the stream outweighs them.
        steadied = module.endswith("embed_tokens") and model_type.startswith(_HYBRIDS)
        spread = layers**0.5 if steadied else shape[-1] ** -0.5
        yield Part(suffix, format.dense, shape, partial(normal, format.dense, 0, spread))
