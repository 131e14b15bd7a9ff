"""llama.cpp's I-quants, as 4-bit codes for a table of whole numbers.

IQ4 is stored that way. IQ1 to IQ3 choose several weights at once from a codebook, which would not fit in registers.
But each codebook is made of at most 16 signed values, so these types are widened to a code for each weight.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.gguf_blocks import Blocks, stacked
from qcompile._errors import CompileError
from qcompile._formats import Module, _ggml
from qcompile._formats._ggml import Fields
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Encoding, Float

SUPPORTED = "GGUF IQ1 to IQ4"
METHODS = ()

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# A widened code is a place in one of these lists, plus 8 if the weight is negative.
IQ1_IQ2_SIZES = (0, 1, 7, 8, 9, 25, 43, 0)  # one list, because files mix these types and each table costs kernels
IQ3_XXS_SIZES = (4, 12, 20, 28, 36, 44, 52, 62)
IQ3_S_SIZES = (1, 3, 5, 7, 9, 11, 13, 15)

_SIGNS = (np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little") * np.uint8(8)).view("<u8")
_PARITY_SIGNS = _SIGNS[[bits | bits.bit_count() % 2 << 7 for bits in range(128)]]  # the eighth sign is implied


def _iq4_nl(blocks: Blocks) -> Fields:
    return blocks.fields(2, 18, 4, 16), blocks.scales(0)


def _iq4_xs(blocks: Blocks) -> Fields:
    scales = stacked(blocks.fields(4, 8, 4, 1), blocks.fields(2, 4, 2, 1), 4)
    return blocks.fields(8, 136, 4, 16), scales.view(np.int8) - 32, None, blocks.scales(0)


def _iq3_s(blocks: Blocks) -> Fields:
    entries = _join(blocks.take(2, 66), blocks.fields(66, 74, 1, 1))
    codes = _look_up("IQ3_S", entries, _SIGNS.take(blocks.take(74, 106)))
    return codes, _odd(blocks.fields(106, 110, 4, 1)), None, blocks.scales(0)


def _iq3_xxs(blocks: Blocks) -> Fields:
    words = blocks.take(66, 98, "<u4")
    codes = _look_up("IQ3_XXS", blocks.take(2, 66), _PARITY_SIGNS.take(_four(words, 7)))
    return codes, _odd(words >> 28), None, _divided(blocks.scales(0), 4)


def _iq2_s(blocks: Blocks) -> Fields:
    entries = _join(blocks.take(2, 34), blocks.fields(66, 74, 2, 1))
    codes = _look_up("IQ2_S", entries, _SIGNS.take(blocks.take(34, 66)))
    return codes, _odd(blocks.fields(74, 82, 4, 1)), None, _divided(blocks.scales(0), 8)


def _iq2_xs(blocks: Blocks) -> Fields:
    words = blocks.take(2, 66, "<u2")
    codes = _look_up("IQ2_XS", words & 511, _PARITY_SIGNS.take(words >> 9))
    return codes, _odd(blocks.fields(66, 74, 4, 1)), None, _divided(blocks.scales(0), 8)


def _iq2_xxs(blocks: Blocks) -> Fields:
    pairs = blocks.take(2, 66, "<u4")
    entries, words = pairs[:, ::2].copy().view(np.uint8), pairs[:, 1::2]
    codes = _look_up("IQ2_XXS", entries, _PARITY_SIGNS.take(_four(words, 7)))
    return codes, _odd(words >> 28), None, _divided(blocks.scales(0), 8)


def _iq1_m(blocks: Blocks) -> Fields:
    words = blocks.take(48, 56, "<u2")
    outer = np.asarray(sum(words[:, i::4] >> 12 << 4 * i for i in range(4))).view("<f2")
    blocks.tensor.require_finite(outer, "f16", "scales")
    codes = _look_up("IQ1_M", _join(blocks.take(0, 32), blocks.fields(32, 48, 4, 1)))
    return codes, _odd(_four(words, 3)), None, _divided(outer, 8)


def _iq1_s(blocks: Blocks) -> Fields:
    words = blocks.take(34, 50, "<u2")
    high = _four(words, 3).view("<u4") | (words >> 15).astype("<u4") * 0x08080808
    codes = _look_up("IQ1_S", _join(blocks.take(2, 34), high.view(np.uint8)))
    return codes, _odd(words >> 12 & 7), None, _divided(blocks.scales(0), 8)


def _join(low: Array, high: Array) -> Array:
    return np.asarray(high.astype(np.uint16) << 8 | low)


def _four(words: Array, bits: int) -> NDArray[np.uint8]:
    """The four lowest fields of each word."""
    fields = np.stack([(words >> bits * i).astype(np.uint8) for i in range(4)], 2)
    fields &= (1 << bits) - 1
    return fields.reshape(len(words), 4 * words.shape[1])


def _odd(steps: Array) -> Array:
    return steps.astype(np.int8) * 2 + 1


def _divided(scales: Array, divisor: int) -> Array:
    return scales.astype(np.float32) / divisor  # a small float16 would lose bits


def _look_up(name: str, entries: Array, signs: Array | None = None) -> NDArray[np.uint8]:
    codes = _codebook(name).take(entries).view("<u8")
    if signs is not None:
        codes |= signs
    return codes.view(np.uint8)


@cache
def _codebook(name: str) -> Array:
    """Each entry's codes, as one word."""
    try:
        from gguf import quants
    except ImportError:
        raise CompileError(f"The codebook of {name} is in the gguf package. Run `pip install gguf`.") from None
    source = getattr(quants, name)
    source.init_grid()
    values = source.grid.reshape(source.grid_shape)
    if name.startswith("IQ1"):  # -1, 0 or 1, and an eighth that the next bit of the entry's number adds or subtracts
        values = np.concatenate([8 * values + 1, 8 * values - 1])
    matches = values[..., None] == np.array(TYPES[name][0].table)
    assert matches.any(-1).all()
    return np.asarray(matches.argmax(-1).astype(np.uint8).view(f"<u{values.shape[1]}").ravel())


def _widened(sizes: tuple[int, ...], group: int, outer: Float = "f32") -> Encoding:
    return Encoding("table", 4, group, "i8", outer_group=256, outer=outer, table=(*sizes, *(-size for size in sizes)))


TYPES: _ggml.Types = {
    "IQ1_S": (_widened(IQ1_IQ2_SIZES, 32), _iq1_s),
    "IQ1_M": (_widened(IQ1_IQ2_SIZES, 16), _iq1_m),
    "IQ2_XXS": (_widened(IQ1_IQ2_SIZES, 32), _iq2_xxs),
    "IQ2_XS": (_widened(IQ1_IQ2_SIZES, 16), _iq2_xs),
    "IQ2_S": (_widened(IQ1_IQ2_SIZES, 16), _iq2_s),
    "IQ3_XXS": (_widened(IQ3_XXS_SIZES, 32), _iq3_xxs),
    "IQ3_S": (_widened(IQ3_S_SIZES, 32, "f16"), _iq3_s),
    "IQ4_NL": (Encoding("table", 4, 32, "f16", table=IQ4_LEVELS), _iq4_nl),
    "IQ4_XS": (Encoding("table", 4, 32, "i8", outer_group=256, outer="f16", table=IQ4_LEVELS), _iq4_xs),
}


def read(module: Module) -> Matrix | None:
    return _ggml.read(module, TYPES)
