"""Tensors that are not stored as such: parts of stored ones, transposes, and vectors that a container worked out."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.tensor import File, Tensor

_TILE = 128  # stored rows to transpose at a time, so that they stay in the cache


@dataclass(frozen=True, eq=False, kw_only=True)
class Transposed(Tensor):
    """Its rows are the columns of `stored`, from `first` on."""

    stored: Tensor
    first: int = 0

    def rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        item = np.dtype(f"<u{self.size // math.prod(self.shape)}")
        columns = self.stored.columns(self.first + start, self.first + stop, item)
        rows = np.empty(columns.shape[::-1], item)
        for top in range(0, len(columns), _TILE):
            rows[:, top : top + _TILE] = columns[top : top + _TILE].copy().T
        return rows.view(np.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Computed(Tensor):
    values: NDArray[np.float32]

    def rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.values[start:stop, None].copy().view(np.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Gathered(Tensor):
    """Its columns are picked from the flattened rows of `parts`, side by side."""

    parts: tuple[Tensor, ...]
    picks: NDArray[np.intp]

    def rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        item = np.dtype(f"<u{self.size // math.prod(self.shape)}")
        joined = np.concatenate([part.rows(start, stop).view(item) for part in self.parts], axis=1)
        return joined.take(self.picks, axis=1).view(np.uint8)


def gathered(parts: tuple[Tensor, ...], picks: NDArray[np.intp]) -> Tensor:
    """The parts have one float type and one shape. A row of the result has the shape of `picks`."""
    first = parts[0]
    shape, size = (first.shape[0], *picks.shape), first.size * len(parts)
    return Gathered(first.name, first.dtype, shape, first.file, first.start, size, parts=parts, picks=picks.ravel())


def transposed(matrix: Tensor) -> Tensor:
    shape = matrix.matrix_shape()[::-1]
    return Transposed(matrix.name, matrix.dtype, shape, matrix.file, matrix.start, matrix.size, stored=matrix)


def computed(name: str, file: File, values: NDArray[np.float32]) -> Tensor:
    return Computed(name, "F32", values.shape, file, 0, values.nbytes, values=values)


def cut(tensor: Tensor, start: int, stop: int) -> Tensor:
    """Rows start:stop."""
    assert tensor.order is None
    width = tensor.size // tensor.shape[0]
    shape, size = (stop - start, *tensor.shape[1:]), (stop - start) * width
    if isinstance(tensor, Transposed):
        return replace(tensor, shape=shape, size=size, first=tensor.first + start)
    return replace(tensor, shape=shape, size=size, start=tensor.start + start * width)


def member(stack: Tensor, index: int) -> Tensor:
    """One of the tensors that are stacked along the first axis."""
    assert stack.order is None
    size = stack.size // stack.shape[0]
    return Tensor(f"{stack.name}[{index}]", stack.dtype, stack.shape[1:], stack.file, stack.start + index * size, size)
