"""llama.cpp's ternary, 1-bit and 2-bit types, all as 2-bit integers with one scale for each block."""

from collections.abc import Callable

import numpy as np

from qcompile._containers.gguf_blocks import Blocks, negated
from qcompile._formats import Module, _ggml
from qcompile._formats._ggml import Fields
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Encoding

SUPPORTED = "GGUF TQ1_0, TQ2_0, Q1_0 and Q2_0"
METHODS = ()


def _tq1(blocks: Blocks) -> tuple[Array, Array]:
    """A byte is a fraction of 256, and its first digits in base 3 are weights."""
    runs = []
    for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4)):
        packed = blocks.take(start, stop)
        runs += [(packed * np.uint8(3**digit)).reshape(-1, stop - start) for digit in range(digits)]
    fractions = np.concatenate(runs, 1).reshape(len(packed), 64 * packed.shape[1])
    return (fractions > 85).view(np.uint8) + (fractions > 170), blocks.scales(52)


def _tq2(blocks: Blocks) -> tuple[Array, Array]:
    return blocks.fields(0, 64, 2, 32), blocks.scales(64)


def _q1(blocks: Blocks) -> tuple[Array, Array]:
    return blocks.fields(2, 18, 1, 1) * 2, blocks.scales(0)


def _q2(blocks: Blocks) -> tuple[Array, Array]:
    return blocks.fields(2, 18, 2, 1), blocks.scales(0)


def _type(group: int, read_digits: Callable[[Blocks], tuple[Array, Array]]) -> _ggml.Type:
    """`read_digits` gives digits and scales such that a weight is (digit - 1) * scale."""

    def unpack(blocks: Blocks) -> Fields:
        digits, scales = read_digits(blocks)
        digits ^= 3  # these levels run from -1 to 2 and int2's from -2 to 1, so both factors change sign
        return digits, negated(scales)

    return Encoding("int", 2, group, "f16"), unpack


TYPES = {"TQ1_0": _type(256, _tq1), "TQ2_0": _type(256, _tq2), "Q1_0": _type(128, _q1), "Q2_0": _type(64, _q2)}


def read(module: Module) -> Matrix | None:
    return _ggml.read(module, TYPES)
