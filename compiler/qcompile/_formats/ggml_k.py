"""llama.cpp's K-quants. A block of 256 weights has a float16 scale, which multiplies a small integer for each group."""

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.gguf_blocks import Blocks, negated, stacked
from qcompile._formats import Module, _ggml
from qcompile._formats._ggml import Fields
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Encoding

SUPPORTED = "GGUF Q2_K to Q6_K"
METHODS = ()


def _q2(blocks: Blocks) -> Fields:
    both = blocks.take(0, 16)
    return blocks.fields(16, 80, 2, 32), both & 15, both >> 4, blocks.scales(80), _minimums(blocks, 82)


def _q3(blocks: Blocks) -> Fields:
    codes = stacked(blocks.fields(32, 96, 2, 32), blocks.fields(0, 32, 1, 32), 2)
    scales = stacked(blocks.fields(96, 104, 4, 8), blocks.fields(104, 108, 2, 4), 4)
    return codes, scales.view(np.int8) - 32, None, blocks.scales(108), None


def _q4(blocks: Blocks) -> Fields:
    return _with_six_bit_scales(blocks, blocks.fields(16, 144, 4, 32))


def _q5(blocks: Blocks) -> Fields:
    return _with_six_bit_scales(blocks, stacked(blocks.fields(48, 176, 4, 32), blocks.fields(16, 48, 1, 32), 4))


def _q6(blocks: Blocks) -> Fields:
    codes = stacked(blocks.fields(0, 128, 4, 64), blocks.fields(128, 192, 2, 32), 4)
    return codes, blocks.take(192, 208, "i1"), None, blocks.scales(208), None


def _with_six_bit_scales(blocks: Blocks, codes: NDArray[np.uint8]) -> Fields:
    """One word holds four scales and the next four minimums. The other four of each have their low nibbles in a
    third word, and their two high bits on top of the first four."""
    nibbles = blocks.take(12, 16, "<u4")

    def eight(start: int, shift: int) -> Array:
        first = blocks.take(start, start + 4, "<u4")
        last = nibbles >> shift & 0x0F0F0F0F | first >> 2 & 0x30303030
        return np.stack([first & 0x3F3F3F3F, last], 2).view(np.int8).reshape(len(first), 8 * first.shape[1])

    return codes, eight(4, 0), eight(8, 4), blocks.scales(0), _minimums(blocks, 2)


def _minimums(blocks: Blocks, start: int) -> Array:
    return negated(blocks.scales(start, "minimums"))  # GGUF subtracts what a Block adds


TYPES: _ggml.Types = {
    "Q2_K": (Encoding("int", 2, 16, "u4", "min", 256, "f16"), _q2),
    "Q3_K": (Encoding("int", 3, 16, "i8", "none", 256, "f16"), _q3),
    "Q4_K": (Encoding("int", 4, 32, "i8", "min", 256, "f16"), _q4),
    "Q5_K": (Encoding("int", 5, 32, "i8", "min", 256, "f16"), _q5),
    "Q6_K": (Encoding("int", 6, 16, "i8", "none", 256, "f16"), _q6),
}


def read(module: Module) -> Matrix | None:
    return _ggml.read(module, TYPES)
