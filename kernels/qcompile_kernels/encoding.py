"""The neutral form of a weight matrix. Every format is read into it, and every target packs from it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Float = Literal["f16", "bf16", "f32"]
Array = NDArray[Any]

# NumPy has no bfloat16, so those values travel as their bits.
STORAGE: dict[Float, np.dtype[Any]] = {"f16": np.dtype("<f2"), "bf16": np.dtype("<u2"), "f32": np.dtype("<f4")}


def widen(stored: Array, dtype: Float) -> NDArray[np.float32]:
    """The exact float32 values of an array held as STORAGE[dtype]."""
    if dtype == "bf16":
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    return stored.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Encoding:
    """How codes become weights. Two matrices can share a kernel exactly when their encodings are equal.

    With `values="int"`, codes are unsigned and each run of `group` columns in a row has one scale:

        offset "none":  (code - 2 ** (bits - 1)) * scale
        offset "zero":  (code - zero) * scale       an integer zero point for each group
        offset "min":   code * scale + minimum      a minimum for each group, of the scale's type

    Otherwise the codes are the weights themselves, in that float type.
    """

    values: Literal["int"] | Float
    bits: int
    group: int = 0  # a multiple of 16; a row's last group may be short
    scale: Float = "f32"
    offset: Literal["none", "zero", "min"] = "none"

    @staticmethod
    def dense(dtype: Float) -> "Encoding":
        return Encoding(dtype, STORAGE[dtype].itemsize * 8)

    @property
    def quantized(self) -> bool:
        return self.values == "int"

    def __str__(self) -> str:
        if not self.quantized:
            return self.values
        return f"int{self.bits}_g{self.group}_{self.scale}" + ("" if self.offset == "none" else f"_{self.offset}")


@dataclass(frozen=True)
class Block:
    """Some whole rows of a matrix. The arrays may be strided, read-only views."""

    encoding: Encoding
    codes: Array  # [rows, columns]: uint8, or STORAGE[values]
    scales: Array | None = None  # [rows, groups]: STORAGE[scale]
    offsets: Array | None = None  # [rows, groups]: uint8 zero points, or minimums as STORAGE[scale]

    def __getitem__(self, rows: slice | Array) -> "Block":
        return Block(self.encoding, *(a if a is None else a[rows] for a in self._arrays))  # type: ignore[arg-type]

    @property
    def _arrays(self) -> tuple[Array, Array | None, Array | None]:
        return self.codes, self.scales, self.offsets

    @staticmethod
    def join(blocks: "list[Block]") -> "Block":
        """The rows of all the blocks, in order."""
        if len(blocks) == 1:
            return blocks[0]
        fields = zip(*(block._arrays for block in blocks), strict=True)
        joined = (None if arrays[0] is None else np.concatenate(arrays) for arrays in fields)
        return Block(blocks[0].encoding, *joined)  # type: ignore[arg-type]

    def padded(self, rows: int, columns: int) -> "Block":
        """Grow to this size. New rows are zero. New columns are zero too, except where they complete a group
        that has an offset: there they are merely finite, so kernels pair them with zero activations."""
        encoding = self.encoding
        if self.codes.shape == (rows, columns):
            return self
        groups = -(-columns // encoding.group) if encoding.quantized else 0
        zero_code = 1 << (encoding.bits - 1) if encoding.quantized and encoding.offset == "none" else 0

        def grow(array: Array, width: int, fill: int = 0) -> Array:
            return np.pad(array, ((0, rows - array.shape[0]), (0, width - array.shape[1])), constant_values=fill)

        extras = (a if a is None else grow(a, groups) for a in (self.scales, self.offsets))
        return Block(encoding, grow(self.codes, columns, zero_code), *extras)

    def weights(self) -> NDArray[np.float32]:
        """The values that these rows stand for."""
        encoding = self.encoding
        if encoding.values != "int":
            return widen(self.codes, encoding.values)
        assert self.scales is not None
        (rows, columns), groups = self.codes.shape, self.scales.shape[1]
        whole = self.padded(rows, groups * encoding.group)
        values = whole.codes.astype(np.float32, order="C").reshape(rows, groups, encoding.group)
        if self.offsets is None:
            values -= 1 << (encoding.bits - 1)
        elif encoding.offset == "zero":
            values -= self.offsets[..., None]
        values *= widen(self.scales, encoding.scale)[..., None]
        if self.offsets is not None and encoding.offset == "min":
            values += widen(self.offsets, encoding.scale)[..., None]
        return values.reshape(rows, -1)[:, :columns]
