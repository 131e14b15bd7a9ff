"""Lazy weight matrices: their shape and encoding are known at once, and rows are read a block at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from qcompile_kernels.encoding import Block, Encoding, Float

BLOCK_WEIGHTS = 1 << 22  # 16 MB as float32, so that several threads together stay under 256 MB


@dataclass(frozen=True, eq=False)
class Matrix:
    """W[rows, columns], used as `y = W x`. A tied embedding and head are the same object."""

    name: str
    rows: int
    columns: int
    encoding: Encoding
    read: Callable[[int, int], Block]  # any rows start:stop; safe to call from several threads
    order: NDArray[np.int32] | None = None  # if set, column j of what `read` gives multiplies input order[j]; -1 is 0
    parent: "Matrix | None" = None  # the stored matrix that this one is made from, for the report

    @property
    def kind(self) -> tuple[Encoding, int, bytes | None]:
        """Matrices of one kind can be joined."""
        return self.encoding, self.columns, None if self.order is None else self.order.tobytes()

    @property
    def code_bytes(self) -> int:
        return self.rows * self.columns * self.encoding.bits // 8

    @property
    def block_rows(self) -> int:
        return max(BLOCK_WEIGHTS // self.columns, 1)

    def spans(self, multiple: int = 1) -> list[tuple[int, int]]:
        """Row ranges small enough to stream, each starting on a multiple of `multiple`."""
        step = max(self.block_rows // multiple, 1) * multiple
        return [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix above the next."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    assert all(m.kind == first.kind for m in matrices)

    def read(start: int, stop: int) -> Block:
        blocks, top = [], 0
        for matrix in matrices:
            if start < top + matrix.rows and stop > top:
                blocks.append(matrix.read(max(start - top, 0), min(stop - top, matrix.rows)))
            top += matrix.rows
        return Block.join(blocks)

    name = "+".join(m.name for m in matrices)
    return Matrix(name, sum(m.rows for m in matrices), first.columns, first.encoding, read, first.order)


def pick(matrix: Matrix, name: str, rows: range | NDArray[np.int64]) -> Matrix:
    """Some rows of a matrix, in this order. Reading is quick if neighbours in `rows` lie near each other."""

    def read(start: int, stop: int) -> Block:
        wanted = np.asarray(rows[start:stop])
        if isinstance(rows, range) and rows.step == 1:
            return matrix.read(int(wanted[0]), int(wanted[-1]) + 1)
        blocks = []  # scattered rows may span far more than one block of the whole matrix
        for run in np.split(wanted, np.flatnonzero(np.diff((wanted - wanted.min()) // matrix.block_rows)) + 1):
            low = int(run.min())
            blocks.append(matrix.read(low, int(run.max()) + 1)[run - low])
        return Block.join(blocks)

    return Matrix(name, len(rows), matrix.columns, matrix.encoding, read, matrix.order, matrix.parent or matrix)


def spaced(matrices: Sequence[Matrix], name: str, stride: int) -> Matrix:
    """Matrix i from row i * stride, with zero rows between. Their orders are left to the caller."""
    first = matrices[0]
    assert all((m.encoding, m.rows, m.columns) == (first.encoding, first.rows, first.columns) for m in matrices)

    def read(start: int, stop: int) -> Block:
        blocks = []
        for index in range(start // stride, -(-stop // stride)):
            low, high = max(start - index * stride, 0), min(stop - index * stride, stride)
            top = min(low, first.rows - 1)  # padding needs a real row to take its form from
            block = matrices[index].read(top, min(high, first.rows)).padded(high - top, first.columns)
            blocks.append(block[low - top :])
        return Block.join(blocks)

    return Matrix(name, len(matrices) * stride, first.columns, first.encoding, read)


def interleave(first: Matrix, second: Matrix, run: int) -> Matrix:
    """`run` rows of one, then `run` of the other, and so on. Zero rows complete the last runs."""
    assert (first.kind, first.rows) == (second.kind, second.rows)

    def read(start: int, stop: int) -> Block:
        low, high = start // (2 * run) * run, -(-stop // (2 * run)) * run
        halves = [m.read(low, min(high, m.rows)).padded(high - low, m.columns) for m in (first, second)]
        order = np.arange(2 * (high - low)).reshape(2, -1, run).transpose(1, 0, 2).ravel()
        return Block.join(halves)[order[start - 2 * low : stop - 2 * low]]

    rows = 2 * -(-first.rows // run) * run
    return Matrix(f"{first.name}*{second.name}", rows, first.columns, first.encoding, read, first.order)


def narrowed(matrix: Matrix, dtype: Float) -> Matrix:
    """Each weight rounded to the nearest f16 or bf16."""
    encoding = Encoding.dense(dtype)

    def read(start: int, stop: int) -> Block:
        weights = np.ascontiguousarray(matrix.read(start, stop).weights())
        if dtype == "f16":
            return Block(encoding, weights.astype(np.float16))
        bits = weights.view(np.uint32)
        return Block(encoding, ((bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16))

    return replace(matrix, encoding=encoding, read=read)
