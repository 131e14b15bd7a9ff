"""How each format stores a random matrix. Weights have mean zero, and a projection keeps the size of its input."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Rng = np.random.Generator
Draw = Callable[[Rng, int], Array]  # so many items

GROUP = 128
# The weights and the bytes in one item of each type. A GGUF block is one item.
ITEMS = {"BF16": (1, 2), "F16": (1, 2), "F32": (1, 4), "I32": (1, 4), "U8": (1, 1), "F8_E4M3": (1, 1)}
ITEMS |= {"Q4_0": (32, 18), "Q4_K": (256, 144), "Q6_K": (256, 210)}
# The root mean square of the levels that are drawn.
_GPTQ_SPREAD, _INT4_SPREAD, _E2M1_SPREAD, _INT6_SPREAD, _E4M3_SPREAD = 4.18, 4.64, 2.93, 18.5, 54
_LEFT_DENSE = re.compile(r"embed|lm_head|vis(ual|ion)|\.(gate|router|shared_expert_gate|in_proj_(a|b|ba))$")


class Part(NamedTuple):
    suffix: str
    dtype: str
    shape: tuple[int, ...]
    draw: Draw
    seeded_as: str = ""  # tensors with one such name are equal


class Place(NamedTuple):
    """A matrix in its model."""

    module: str
    rows: int
    columns: int
    layers: int


@dataclass(frozen=True)
class Format:
    dense: str  # the type of whatever is not quantized
    parts: Callable[[Place], Iterator[Part]] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    gguf: bool = False

    def quantizes(self, place: Place) -> bool:
        if self.gguf or not self.parts:
            return self.gguf
        return place.rows % 8 == 0 and place.columns % 8 == 0 and not _LEFT_DENSE.search(place.module)


def normal(dtype: str, mean: float, spread: float, rng: Rng, count: int) -> Array:
    values = rng.standard_normal(count, np.float32) * np.float32(spread) + np.float32(mean)
    if dtype == "BF16":
        return (values.view(np.uint32) >> 16).astype("<u2")
    return values.astype("<f2" if dtype == "F16" else "<f4")


def _bytes(rng: Rng, count: int) -> Array:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def _words(rng: Rng, count: int) -> Array:
    return _bytes(rng, 4 * count).view("<i4")


def _scales(dtype: str, size: float, rng: Rng, count: int) -> Array:
    return normal(dtype, size, size / 8, rng, count)


def _gptq(place: Place, act_order: bool = False) -> Iterator[Part]:
    module, rows, columns, _ = place
    groups = -(-columns // GROUP)

    def codes(rng: Rng, count: int) -> Array:
        words = _words(rng, count).view("<u4")
        nonzero = (words | words >> 1 | words >> 2 | words >> 3) & 0x11111111
        words |= (nonzero ^ 0x11111111) << 3  # 0 becomes 8, since no code balances it
        return words

    def index(rng: Rng, count: int) -> Array:
        members = np.arange(count, dtype="<i4") // GROUP
        return rng.permutation(members) if act_order else members

    yield Part("qweight", "I32", (columns // 8, rows), codes)
    yield Part("qzeros", "I32", (groups, rows // 8), lambda rng, count: np.full(count, 0x77777777, "<i4"))
    yield Part("scales", "F16", (groups, rows), partial(_scales, "F16", 1 / (_GPTQ_SPREAD * columns**0.5)))
    # The order comes from a projection's input, which q, k and v share, as do gate and up.
    yield Part("g_idx", "I32", (columns,), index, re.sub(r"\b([qkv]|gate|up)_proj$", "input", module))


def _awq(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    groups = -(-columns // GROUP)

    def sevens_and_eights(rng: Rng, count: int) -> Array:
        return (_bytes(rng, 4 * count) & 0x11) + 0x77

    yield Part("qweight", "I32", (columns, rows // 8), _words)
    yield Part("qzeros", "I32", (groups, rows // 8), sevens_and_eights)
    yield Part("scales", "F16", (groups, rows), partial(_scales, "F16", 1 / (_INT4_SPREAD * columns**0.5)))


def _mxfp4(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    lower = round(127 - np.log2(1.58 * _E2M1_SPREAD * columns**0.5))  # half of the scales are twice this one
    yield Part("weight_packed", "U8", (rows, columns // 2), _bytes)
    yield Part("weight_scale", "U8", (rows, -(-columns // 32)), lambda rng, count: (_bytes(rng, count) & 1) + lower)


def _nvfp4(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    yield Part("weight_packed", "U8", (rows, columns // 2), _bytes)
    # From 128 to 240.
    yield Part("weight_scale", "F8_E4M3", (rows, -(-columns // 16)), lambda rng, count: _bytes(rng, count) & 7 | 0x70)
    yield Part("weight_global_scale", "F32", (1,), partial(_scales, "F32", 188 * _E2M1_SPREAD * columns**0.5))


def _fp8(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    # Either sign, from 8 to 120.
    yield Part("weight", "F8_E4M3", (rows, columns), lambda rng, count: (_bytes(rng, count) & 0x9F) + 0x50)
    yield Part("weight_scale", "BF16", (rows, 1), partial(_scales, "BF16", 1 / (_E4M3_SPREAD * columns**0.5)))


def _mxfp8(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    exponent = round(127 - np.log2(_E4M3_SPREAD * columns**0.5))
    yield next(_fp8(place))
    yield Part("weight_scale", "U8", (rows, -(-columns // 32)), lambda rng, count: np.full(count, exponent, np.uint8))


def _fp8_blocks(place: Place) -> Iterator[Part]:
    _, rows, columns, _ = place
    blocks = -(-rows // GROUP), -(-columns // GROUP)
    yield next(_fp8(place))
    yield Part("weight_scale_inv", "F32", blocks, partial(_scales, "F32", 1 / (_E4M3_SPREAD * columns**0.5)))


def _mixed(place: Place) -> Iterator[Part]:
    return _nvfp4(place) if ".mlp." in place.module else _mxfp8(place)


def _blocks(dtype: str, columns: int, rng: Rng, count: int) -> Array:
    """Random bytes, but for the float scales. These take either sign, as the codes' mean is not zero."""
    blocks = _bytes(rng, count * ITEMS[dtype][1]).reshape(count, -1)
    spread = {"Q4_0": _INT4_SPREAD, "Q4_K": _INT4_SPREAD * 36.7, "Q6_K": _INT6_SPREAD * 74}[dtype]
    scales = _scales("F32", 1 / (spread * columns**0.5), rng, count)
    halves = blocks.view("<f2")
    if dtype == "Q4_K":  # each group's minimum is 7.5 of its steps
        halves[:, 0], halves[:, 1] = scales, 7.5 * scales
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    else:
        halves[:, 0 if dtype == "Q4_0" else -1] = np.where(_bytes(rng, count) & 1, scales, -scales)
    return blocks.view(f"V{blocks.shape[1]}").ravel()


def _gguf(usual: str, place: Place) -> Iterator[Part]:
    """llama.cpp's choice of types. Q4_K_M gives six bits to v and down in the outer eighths and each third layer."""
    module, rows, columns, layers = place
    more_bits = module == "lm_head"
    if usual == "Q4_K" and (found := re.search(r"layers\.(\d+)\..*\.(v|down)_proj$", module)):
        layer = int(found[1])
        more_bits = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    dtype = "Q4_0" if columns % 256 else "Q6_K" if more_bits else usual
    yield Part("weight", dtype, (rows, columns), partial(_blocks, dtype, columns))


def _compressed(layout: str, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "format": layout, "weights": {"type": "float", "symmetric": True} | weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"0": group},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],  # vLLM would expect routers packed
    }


_INT4 = {"bits": 4, "group_size": GROUP}
_GPTQ = _INT4 | {"quant_method": "gptq", "sym": True}
_NVFP4 = _compressed("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16)
_MXFP8 = _compressed("mxfp8-quantized", num_bits=8, strategy="group", group_size=32)
_MIXED_GROUPS = {
    "0": _NVFP4["config_groups"]["0"] | {"targets": [r"re:.*\.mlp\..*_proj$"]},
    "1": _MXFP8["config_groups"]["0"] | {"targets": [r"re:.*_attn\..*(_proj|_qkv|_z)$"]},
}
FORMATS = {
    "gptq": Format("F16", _gptq, _GPTQ | {"desc_act": False}),
    "gptq-act-order": Format("F16", partial(_gptq, act_order=True), _GPTQ | {"desc_act": True}),
    "awq": Format("F16", _awq, _INT4 | {"quant_method": "awq", "version": "gemm", "zero_point": True}),
    "mxfp4": Format("BF16", _mxfp4, _compressed("mxfp4-pack-quantized", num_bits=4, strategy="group", group_size=32)),
    "nvfp4": Format("BF16", _nvfp4, _NVFP4),
    "nvfp4-mxfp8": Format("BF16", _mixed, _NVFP4 | {"format": "mixed-precision", "config_groups": _MIXED_GROUPS}),
    "fp8-block": Format("BF16", _fp8_blocks, {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}),
    "fp8": Format("BF16", _fp8, _compressed("float-quantized", num_bits=8, strategy="channel")),
    "q4_0": Format("F32", partial(_gguf, "Q4_0"), gguf=True),
    "q4_k_m": Format("F32", partial(_gguf, "Q4_K"), gguf=True),
    "bf16": Format("BF16"),
}
