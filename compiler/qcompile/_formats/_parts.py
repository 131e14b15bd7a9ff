"""What safetensors schemes have in common: codes, tables with a number for each group, and their assembly."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _bits, unsupported
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding, Scale, widen

Rows = Callable[[int, int], Array]  # rows start:stop of a matrix or table
Values = Literal["int", "e2m1", "e4m3", "table"]
Order = NDArray[np.int32]

WORD = np.dtype("<u4")
EXPONENTS = ("U8", "F8_E8M0")
SCALES: dict[str, Scale] = {**FLOATS, "F8_E4M3": "e4m3", **dict.fromkeys(EXPONENTS, "e8m0")}
WHOLE_ROW = 1 << 30  # as a group size
ROW_MULTIPLE = 128  # a whole row's group is rounded up to this, so that no target has to split it into narrow ones

_shared_encoding = lru_cache(maxsize=64)(Encoding)


@dataclass(frozen=True)
class Codes:
    tensor: Tensor
    values: Values
    bits: int
    rows: int
    columns: int
    read: Rows  # one unsigned code to a byte
    table: tuple[float, ...] = ()


@dataclass(frozen=True)
class Scales:
    dtype: Scale
    group: int  # columns to a scale
    read: Rows


def assemble(
    module: Module,
    codes: Codes,
    scales: Scales,
    *,
    zeros: Rows | None = None,
    minimums: Rows | None = None,
    factor: Callable[[], float] | None = None,
    order: Order | None = None,
) -> Matrix:
    """`factor` reads what multiplies the whole matrix. Each row holds it, so that matrices fuse even if theirs differ.

    With `order`, the codes are read in that order of columns, and the groups are runs of it.
    """
    group = scales.group
    if group > codes.columns or (group == codes.columns and group % 32):
        group = row_group(codes.columns)
    if group % 16:
        raise unsupported(f"{codes.tensor} has a group size of {group}, not a multiple of 16, which")
    offset: Literal["none", "zero", "min"] = "zero" if zeros else "min" if minimums else "none"
    outer_group = 0 if factor is None else row_group(codes.columns, group)
    encoding = _shared_encoding(codes.values, codes.bits, group, scales.dtype, offset, outer_group, "f32", codes.table)
    offsets = zeros or minimums

    def read_rows(start: int, stop: int) -> Block:
        fields = codes.read(start, stop)
        fields = np.ascontiguousarray(fields) if order is None else fields.take(order, axis=1, mode="clip")
        outer = None if factor is None else np.full((stop - start, 1), factor(), np.float32)
        return Block(encoding, fields, scales.read(start, stop), offsets(start, stop) if offsets else None, outer)

    return Matrix(module.name, codes.rows, codes.columns, encoding, read_rows, order)


def row_group(columns: int, inner: int = 1) -> int:
    """A group that spans the row, and holds whole groups of `inner` columns."""
    return columns + -columns % math.lcm(inner, ROW_MULTIPLE)


def row_codes(tensor: Tensor, values: Values, bits: int, columns: int | None = None) -> Codes:
    """Each row is a bit stream. Without `columns`, it has no padding."""
    rows, _ = tensor.matrix_shape()
    width = columns or tensor.size // rows * 8 // bits

    def read(start: int, stop: int) -> Array:
        codes = _bits.unpack(tensor.rows(start, stop), bits, width)
        if values == "e4m3":
            require_finite(tensor, codes, "e4m3", "weights")
        if tensor.dtype == "I8":
            codes ^= 0x80
        return codes

    return Codes(tensor, values, bits, rows, width, read)


def byte_codes(tensor: Tensor) -> Codes:
    tensor.expect(("F8_E4M3", "I8"), tensor.shape)
    return row_codes(tensor, "int" if tensor.dtype == "I8" else "e4m3", 8)


def fp4_codes(tensor: Tensor) -> Codes:
    tensor.expect(("U8",), tensor.shape)
    return row_codes(tensor, "e2m1", 4)


def group_scales(tensor: Tensor, codes: Codes, group: int, dtypes: Collection[str], what: str = "scales") -> Scales:
    """[rows, groups], for groups of a known size."""
    tensor.expect(tuple(dtypes), (codes.rows, -(-codes.columns // group)))
    return _scales(tensor, 1, group, what)


def any_scales(tensor: Tensor, codes: Codes, group: int = 0, block: tuple[int, int] | None = None) -> Scales:
    """One for the matrix, or for each row, group or block. `group` and `block` are what the config states."""
    rows, columns, shape = codes.rows, codes.columns, tensor.shape
    tensor.expect((*FLOATS, *EXPONENTS), shape)
    if block and shape == (-(-rows // block[0]), -(-columns // block[1])):
        return _scales(tensor, *block)
    if shape in ((), (1,)) or (shape == (1, 1) and not block):
        return _scales(replace(tensor, shape=(1, 1)), rows, WHOLE_ROW)
    if shape in ((rows,), (rows, 1)):
        return _scales(replace(tensor, shape=(rows, 1)), 1, WHOLE_ROW)
    if len(shape) == 2 and shape[0] == rows and shape[1]:
        return _scales(tensor, 1, group_size(tensor, columns, shape[1], group))
    blocks = f", and not for each block of {block[0]} x {block[1]}" if block else ""
    raise CompileError(
        f"{tensor} has the shape {list(shape)}. For a matrix of {rows} x {columns} that is not a scale for each row "
        f"or group{blocks}. Check that the weights and the config come from the same model."
    )


def _scales(tensor: Tensor, height: int, group: int, what: str = "scales") -> Scales:
    """Each row of the tensor serves `height` rows of the matrix."""
    dtype = SCALES[tensor.dtype]

    def read(start: int, stop: int) -> Array:
        stored = tensor.rows(start // height, -(-stop // height)).view(STORAGE[dtype])
        require_finite(tensor, stored, dtype, what)
        return stored if height == 1 else stored[np.arange(start, stop) // height - start // height]

    return Scales(dtype, group, read)


def column_scales(tensor: Tensor, codes: Codes, group: int) -> Scales:
    """[groups, rows], as GPTQ and AWQ store them."""
    tensor.expect(tuple(FLOATS), (-(-codes.columns // group), codes.rows))
    dtype = FLOATS[tensor.dtype]

    def read(start: int, stop: int) -> Array:
        stored = _bits.transposed(tensor.columns(start, stop, STORAGE[dtype]))
        tensor.require_finite(stored, dtype, "scales")
        return stored

    return Scales(dtype, group, read)


def group_size(tensor: Tensor, columns: int, groups: int, stated: int) -> int:
    """The last group may be short, so the count alone does not always give the size."""
    if groups == 1:
        return WHOLE_ROW
    if stated > 0 and -(-columns // stated) == groups:
        return stated
    usual = {1 << power for power in range(4, 13)} | ({columns // groups} if columns % groups == 0 else set())
    sizes = [size for size in usual if -(-columns // size) == groups]
    if len(sizes) != 1:
        claim = f"the config's group_size of {stated}" if stated else "a config without a group_size"
        raise CompileError(
            f"{tensor} has {groups} groups for {columns} columns, which {claim} does not explain. "
            "Correct group_size, or check that the weights and the config come from the same model."
        )
    return sizes[0]


def block_size(settings: Settings, key: str, default: list[int]) -> tuple[int, int]:
    sides = settings.items(key, int, default)
    if len(sides) != 2 or not all(0 < side <= 1 << 24 for side in sides):
        raise settings.invalid(key, "two positive whole numbers")
    return sides[0], sides[1]


def remote(tensor: Tensor) -> bool:
    """In a dry run of a hub model each read is a request, and only shapes and encodings matter."""
    return bool(tensor.file.fetch)


def integers(tensor: Tensor, length: int) -> NDArray[np.int64]:
    tensor.expect(("I32", "I64"), (length,))
    return tensor.whole(np.dtype("<i4" if tensor.dtype == "I32" else "<i8")).astype(np.int64)


def act_order(index: Tensor, columns: int, groups: int, stated: int = 0) -> tuple[int, Order | None]:
    """From each column's group: the group size, and the order of columns that makes every group a run."""
    if remote(index):
        return group_size(index, columns, groups, stated), None
    fits = (index.dtype, index.shape) == ("I32", (columns,)) and stated > 0 and 1 < groups == -(-columns // stated)
    if fits and index.rows(0, columns).tobytes() == _runs(columns, stated):  # as in most checkpoints
        return stated, None
    members = integers(index, columns)
    if members.min() < 0 or members.max() >= groups:
        stray = members.min() if members.min() < 0 else members.max()
        raise CompileError(f"{index} names the group {stray}, but there are only {groups}. Download the model again.")
    size = max(int(np.count_nonzero(members == 0)), 1)
    order, runs = np.argsort(members, kind="stable"), np.arange(columns) // size
    if not np.array_equal(members[order], runs):
        raise unsupported(f"{index} makes groups of unequal sizes, which")
    return WHOLE_ROW if groups == 1 else size, None if np.array_equal(members, runs) else order.astype(np.int32)


@lru_cache(maxsize=8)
def _runs(columns: int, size: int) -> bytes:
    return (np.arange(columns) // size).astype("<i4").tobytes()


def scalar(tensor: Tensor) -> Callable[[], float]:
    """It is read with the rows, since a mixture of experts may have 70,000 of these."""
    tensor.expect(tuple(FLOATS), tensor.shape if math.prod(tensor.shape) == 1 else (1,))
    return lambda: float(floats(tensor, 1)[0])


def floats(tensor: Tensor, length: int, what: str = "scales") -> NDArray[np.float32]:
    """A small vector. One number may have any rank."""
    tensor.expect(tuple(FLOATS), tensor.shape if length == math.prod(tensor.shape) == 1 else (length,))
    if remote(tensor):
        return np.ones(length, np.float32)
    dtype = FLOATS[tensor.dtype]
    stored = replace(tensor, shape=(length,)).whole(STORAGE[dtype])
    tensor.require_finite(stored, dtype, what)
    return widen(stored, dtype)


def require_finite(tensor: Tensor, stored: Array, dtype: Scale, what: str) -> None:
    if dtype in ("f16", "bf16", "f32"):
        tensor.require_finite(stored, dtype, what)
    elif stored.max(initial=0) == 255 or (dtype == "e4m3" and stored.view(np.int8).max(initial=0) == 127):
        raise CompileError(f"{tensor} has NaN {what}. Download it again, or use another checkpoint.")
