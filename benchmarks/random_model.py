"""Seeded random tensors, a config and a tokenizer for any model that transformers can lay out."""

import copy
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Draw = Callable[[np.random.Generator, int], Array]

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
GROUP = 128
_ITEM_BYTES = {"BF16": 2, "F16": 2, "I32": 4}
_ROW_SHIFT = 37
_CODE_SPREAD = 4.32  # the standard deviation of codes 1 to 15, about their zero point of 8
_LEFT_DENSE = re.compile(r"embed|lm_head|vis(ual|ion)|\.(gate|router|shared_expert_gate|in_proj_(a|b|ba))\.weight$")


@dataclass(frozen=True)
class RandomTensor:
    name: str
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    draw: Draw
    seed: int

    @property
    def size(self) -> int:
        return prod(self.shape) * _ITEM_BYTES[self.dtype]

    def array(self) -> Array:
        """Rows are overlapping windows on one random sequence. They are uncorrelated, and take almost no memory."""
        rows, columns = prod(self.shape[:-1]), prod(self.shape[-1:])
        shift = min(_ROW_SHIFT, columns)
        rng = np.random.default_rng([self.seed, zlib.crc32(self.name.encode())])
        sequence = self.draw(rng, (rows - 1) * shift + columns)
        return np.lib.stride_tricks.sliding_window_view(sequence, columns)[::shift].reshape(self.shape)


@dataclass(frozen=True)
class RandomModel:
    name: str
    config: dict[str, Any]
    tensors: list[RandomTensor]

    @staticmethod
    def make(name: str, shapes: Path | None, format: str, layers: int | None = None, seed: int = 0) -> "RandomModel":
        entries = json.loads(shapes.read_bytes()) if shapes else DEFAULT_SHAPES
        if name not in entries:
            raise click.UsageError(f"No shape is named {name}. Choose from {', '.join(entries)}, or pass --shapes.")
        config = _config(entries[name], format, layers)
        tensors = [
            RandomTensor(*fields, seed)
            for tensor, shape in _checkpoint_shapes(config).items()
            for fields in _stored_as(tensor, shape, format)
        ]
        return RandomModel(f"{name}-{format}", config, tensors)

    def tokenizer(self) -> str:
        """Single bytes, and made-up words for the other ids. Id 0 ends a text."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers

        words = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        words += [f"w{index}" for index in range(self.config.get("text_config", self.config)["vocab_size"] - 257)]
        tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<eos>"])
        return str(tokenizer.to_str())


def _config(entry: dict[str, Any], format: str, layers: int | None) -> dict[str, Any]:
    config = copy.deepcopy(entry)
    text = config.get("text_config", config)
    for section in (config, text):
        for key in ("quantization_config", "torch_dtype"):
            section.pop(key, None)
        section.update(dtype="float16" if format == "gptq" else "bfloat16", bos_token_id=0, eos_token_id=0)
    if layers and layers < text["num_hidden_layers"]:
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    if format == "gptq":
        config["quantization_config"] = dict(quant_method="gptq", bits=4, group_size=GROUP, desc_act=False, sym=True)
    return config


def _checkpoint_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors that transformers would save, from a model that holds no memory."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    plain = copy.deepcopy({key: value for key, value in config.items() if key != "quantization_config"})
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.for_model(**plain))
    untied = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, untied).items()}


def _stored_as(name: str, shape: tuple[int, ...], format: str) -> Iterator[tuple[str, str, tuple[int, ...], Draw]]:
    """Magnitudes are such that each projection keeps the size of its input."""
    dense = "F16" if format == "gptq" else "BF16"
    if len(shape) < 2 or "bias" in name:
        yield name, dense, shape, partial(_normal, dense, 1 if "norm" in name and "bias" not in name else 0, 0.02)
        return
    rows, columns = shape[0], shape[-1]
    packable = len(shape) == 2 and name.endswith(".weight") and rows % 8 == 0 and columns % 8 == 0
    if format != "gptq" or not packable or _LEFT_DENSE.search(name):
        yield name, dense, shape, partial(_normal, dense, 0, columns**-0.5)
        return
    module, groups = name.removesuffix(".weight"), -(-columns // GROUP)
    scale = 1 / (_CODE_SPREAD * columns**0.5)
    yield f"{module}.qweight", "I32", (columns // 8, rows), _codes
    yield f"{module}.qzeros", "I32", (groups, rows // 8), lambda rng, count: np.full(count, 0x77777777, "<i4")
    yield f"{module}.scales", "F16", (groups, rows), partial(_normal, "F16", scale, scale / 8)
    yield f"{module}.g_idx", "I32", (columns,), lambda rng, count: np.arange(count, dtype="<i4") // GROUP


def _normal(dtype: str, mean: float, spread: float, rng: np.random.Generator, count: int) -> Array:
    values = rng.standard_normal(count, np.float32) * np.float32(spread) + np.float32(mean)
    return values.astype("<f2") if dtype == "F16" else (values.view(np.uint32) >> 16).astype("<u2")


def _codes(rng: np.random.Generator, count: int) -> Array:
    low, high = rng.integers(1, 16, (2, 4 * count), np.uint8)
    packed: Array = (low | high << 4).view("<i4")
    return packed
