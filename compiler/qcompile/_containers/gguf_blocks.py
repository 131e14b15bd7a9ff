"""The fields of GGUF's blocks. The formats that give them a meaning are in `_formats/ggml_*`."""

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.gguf_file import BLOCK_BYTES
from qcompile._containers.tensor import Tensor
from qcompile_kernels.encoding import STORAGE, Array, Float


class Blocks:
    """Some rows of a tensor. Each method gathers the bytes `start:stop` of every block into a new [rows, n] array."""

    def __init__(self, tensor: Tensor, start: int, stop: int) -> None:
        self.tensor, self._data = tensor, tensor.rows(start, stop)

    def take(self, start: int, stop: int, dtype: str = "u1") -> Array:
        # One opaque field, so that NumPy gathers it with one move instead of a loop over its bytes.
        size = BLOCK_BYTES[self.tensor.dtype]
        layout = np.dtype({"names": ["field"], "formats": [f"V{stop - start}"], "offsets": [start], "itemsize": size})
        return self._data.view(layout)["field"].copy().view(dtype)

    def fields(self, start: int, stop: int, bits: int, run: int) -> NDArray[np.uint8]:
        return split(self.take(start, stop), bits, run)

    def scales(self, start: int, what: str = "scales", dtype: Float = "f16") -> Array:
        stored = self.take(start, start + STORAGE[dtype].itemsize).view(STORAGE[dtype])
        self.tensor.require_finite(stored, dtype, what)
        return stored


def split(packed: NDArray[np.uint8], bits: int, run: int) -> NDArray[np.uint8]:
    """A byte for each field of `bits`. Each `run` bytes give their lowest fields, then their next ones, and so on."""
    count, (rows, width) = 8 // bits, packed.shape
    if bits == 1 and run == 1:
        return np.unpackbits(packed, axis=1, bitorder="little")
    if run == 1:
        words = packed.astype(f"<u{count}")
        words |= words << 4 * count - 4
        if bits == 2:
            words |= words << 6
        fields = words.view(np.uint8)
    else:
        words = packed.view(f"<u{min(run, 8)}")  # bits that cross into a neighbouring byte are masked below
        runs = np.empty((rows, width // run, count), f"V{run}")
        for index in range(count):
            runs[..., index] = (words >> index * bits if index else words).view(runs.dtype)
        fields = runs.view(np.uint8).reshape(rows, width * count)
    fields &= (1 << bits) - 1
    return fields


def stacked(low: NDArray[np.uint8], high: NDArray[np.uint8], low_bits: int) -> NDArray[np.uint8]:
    """Codes from their low and high bits. Both arrays are overwritten."""
    high *= 1 << low_bits  # NumPy multiplies bytes faster than it shifts them
    low |= high
    return low


def negated(halves: Array) -> Array:
    return np.asarray(halves.view("<u2") ^ 0x8000).view("<f2")
