"""The neutral form of a weight matrix. Every format is read into it, and every target packs from it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Float = Literal["f16", "bf16", "f32"]
Scale = Float | Literal["e4m3", "e8m0", "i8", "u4"]
Array = NDArray[Any]

# Types that NumPy lacks travel as their bits, and a u4 takes a byte.
STORAGE: dict[Scale, np.dtype[Any]] = {
    "f16": np.dtype("<f2"),
    "bf16": np.dtype("<u2"),
    "f32": np.dtype("<f4"),
    "e4m3": np.dtype("u1"),
    "e8m0": np.dtype("u1"),
    "i8": np.dtype("i1"),
    "u4": np.dtype("u1"),
}


def _minifloat(exponent_bits: int, mantissa_bits: int) -> NDArray[np.float32]:
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = (1 << exponent_bits - 1) - 1
    sizes = np.ldexp(mantissa + (exponent > 0) * (1 << mantissa_bits), np.maximum(exponent, 1) - bias - mantissa_bits)
    return np.concatenate([sizes.astype(np.float32), -sizes.astype(np.float32)])


# The value of each code. Readers refuse the NaN codes, so kernels need not know them.
E2M1 = _minifloat(2, 1)
E4M3 = np.where(np.arange(256) % 128 == 127, np.float32("nan"), _minifloat(4, 3))
E8M0 = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def widen(stored: Array, dtype: Scale) -> NDArray[np.float32]:
    """The exact float32 values of an array held as STORAGE[dtype]."""
    if dtype == "bf16":
        return np.left_shift(stored, 16, dtype=np.uint32).view(np.float32)
    if dtype in ("e4m3", "e8m0"):
        return np.asarray((E4M3 if dtype == "e4m3" else E8M0).take(stored))
    return stored.astype(np.float32, copy=False)


@dataclass(frozen=True)
class Encoding:
    """How codes become weights. Two matrices can share a kernel exactly when their encodings are equal.

    If `values` is a float type, the codes are the weights. Otherwise they are unsigned, each run of `group`
    columns in a row has a scale, and a weight is `level * scale`. The level of a code is:

        "int", offset "none":  code - 2 ** (bits - 1)
        "int", offset "zero":  code - zero, with an integer zero point for each group
        "int", offset "min":   code; each group also adds a minimum, stored like its scale
        "e2m1", "e4m3":        the 4-bit or 8-bit float
        "table":               table[code], for 4 bits

    With an `outer_group`, each run of that many columns has a second factor for its scales, and another
    for its minimums. A scale for a whole row or matrix is a group at least as wide as the row.
    """

    values: Literal["int", "e2m1", "e4m3", "table"] | Float
    bits: int
    group: int = 0  # a multiple of 16; a row's last group may be short
    scale: Scale = "f32"
    offset: Literal["none", "zero", "min"] = "none"
    outer_group: int = 0  # a multiple of `group`
    outer: Float = "f32"
    table: tuple[float, ...] = ()  # 16 finite float32 values

    @staticmethod
    def dense(dtype: Float) -> "Encoding":
        return Encoding(dtype, STORAGE[dtype].itemsize * 8)

    @property
    def dense_type(self) -> Float | None:
        return self.values if self.values in ("f16", "bf16", "f32") else None

    @property
    def quantized(self) -> bool:
        return self.dense_type is None

    @property
    def levels(self) -> NDArray[np.float32]:
        """By code, before any zero point that a group has."""
        if self.values == "int":
            return np.arange(1 << self.bits, dtype=np.float32) - (1 << self.bits - 1 if self.offset == "none" else 0)
        return {"e2m1": E2M1, "e4m3": E4M3}.get(self.values, np.array(self.table, np.float32))

    def __str__(self) -> str:
        if not self.quantized:
            return self.values
        kind = f"{self.values}{self.bits}" if self.values in ("int", "table") else self.values
        offset = "" if self.offset == "none" else f"_{self.offset}"
        outer = f"_g{self.outer_group}_{self.outer}" if self.outer_group else ""
        return f"{kind}_g{self.group}_{self.scale}{offset}{outer}"


@dataclass(frozen=True)
class Block:
    """Some whole rows of a matrix. The arrays may be strided, read-only views."""

    encoding: Encoding
    codes: Array  # [rows, columns]: uint8, or STORAGE[values]
    scales: Array | None = None  # [rows, groups]: STORAGE[scale]
    offsets: Array | None = None  # [rows, groups]: uint8 zero points, or minimums as STORAGE[scale]
    outer_scales: Array | None = None  # [rows, outer groups]: STORAGE[outer]
    outer_offsets: Array | None = None  # the same, for minimums

    def __getitem__(self, rows: slice | Array) -> "Block":
        return Block(self.encoding, self.codes[rows], *(a if a is None else a[rows] for a in self._tables))

    @property
    def _tables(self) -> tuple[Array | None, ...]:
        return self.scales, self.offsets, self.outer_scales, self.outer_offsets

    @staticmethod
    def join(blocks: "list[Block]") -> "Block":
        """The rows of all the blocks, in order."""
        if len(blocks) == 1:
            return blocks[0]
        fields = zip(*(block._tables for block in blocks), strict=True)
        tables = (None if arrays[0] is None else np.concatenate(arrays) for arrays in fields)
        return Block(blocks[0].encoding, np.concatenate([block.codes for block in blocks]), *tables)

    def padded(self, rows: int, columns: int) -> "Block":
        """Grow to this size. New rows are zero. New columns are zero too, except where they complete a group
        that has an offset or a table: there they are merely finite, so kernels pair them with zero activations."""
        encoding = self.encoding
        if self.codes.shape == (rows, columns):
            return self
        zero_code = int(np.nanargmin(np.abs(encoding.levels))) if encoding.quantized else 0

        def grow(array: Array, group: int, fill: int = 0) -> Array:
            more = ((0, rows - array.shape[0]), (0, -(-columns // group) - array.shape[1]))
            return np.pad(array, more, constant_values=fill)

        groups = (encoding.group, encoding.group, encoding.outer_group, encoding.outer_group)
        tables = (a if a is None else grow(a, group) for a, group in zip(self._tables, groups, strict=True))
        return Block(encoding, grow(self.codes, 1, zero_code), *tables)

    def weights(self) -> NDArray[np.float32]:
        """The values that these rows stand for."""
        encoding = self.encoding
        if encoding.dense_type:
            return widen(self.codes, encoding.dense_type)
        assert self.scales is not None
        (rows, columns), groups = self.codes.shape, self.scales.shape[1]
        codes = self.padded(rows, groups * encoding.group).codes.reshape(rows, groups, encoding.group)
        values = codes.astype(np.float32, order="C") if encoding.values == "int" else encoding.levels.take(codes)
        if encoding.values == "int" and self.offsets is None:
            values -= 1 << (encoding.bits - 1)
        elif self.offsets is not None and encoding.offset == "zero":
            values -= self.offsets[..., None]
        values *= self._factors(self.scales, self.outer_scales)[..., None]
        if self.offsets is not None and encoding.offset == "min":
            values += self._factors(self.offsets, self.outer_offsets)[..., None]
        return values.reshape(rows, -1)[:, :columns]

    def _factors(self, inner: Array, outer: Array | None) -> NDArray[np.float32]:
        encoding, factors = self.encoding, widen(inner, self.encoding.scale)
        if outer is None:
            return factors
        of_group = np.arange(inner.shape[1]) * encoding.group // encoding.outer_group
        return np.asarray(factors * widen(outer, encoding.outer)[:, of_group])
