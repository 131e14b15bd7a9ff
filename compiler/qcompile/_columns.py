"""Some columns of a matrix. No weight changes: a group that is cut has its scale repeated."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Block, Encoding

Indices = range | NDArray[np.int64]  # rising
_SMALLEST_GROUP = 16
_PADDED_WIDTHS = 128  # layers that agree in their width share kernels


class _Columns(NamedTuple):
    """A new matrix's columns, groups and outer groups, by their numbers in the stored one."""

    encoding: Encoding
    columns: slice | NDArray[np.int64]
    groups: NDArray[np.int64] | None = None
    outer_groups: NDArray[np.int64] | None = None
    real: NDArray[np.bool_] | None = None  # if some columns are only there to complete a group

    def of(self, block: Block) -> Block:
        def taken(table: Array | None, places: Array | slice | None) -> Array | None:
            return None if table is None else np.array(table[:, places])  # a copy, so that the whole rows can go

        return Block(
            self.encoding,
            np.array(block.codes[:, self.columns]),
            *(taken(table, self.groups) for table in (block.scales, block.offsets)),
            *(taken(table, self.outer_groups) for table in (block.outer_scales, block.outer_offsets)),
        )


def inputs_of(matrix: Matrix, stored: range) -> Indices:
    """The inputs that a run of stored columns multiplies."""
    return stored if matrix.order is None else np.sort(matrix.order[stored.start : stored.stop]).astype(np.int64)


def columns_of(matrix: Matrix, inputs: Indices) -> Matrix:
    """The matrix that multiplies only these inputs, side by side.

    If they leave groups that 16 does not divide, each is completed with columns whose `order` is -1.
    """
    order = None
    if matrix.order is None and isinstance(inputs, range):
        chosen, width = _run(matrix.encoding, inputs), len(inputs)
        if chosen.real is not None:
            order = np.arange(width)
    else:
        place = np.full(matrix.columns, -1)
        place[inputs] = np.arange(len(inputs))
        order = place if matrix.order is None else place[matrix.order]
        stored = np.flatnonzero(order >= 0)
        chosen, order, width = _regrouped(matrix.encoding, stored), order[stored], len(stored)
    if chosen.real is not None:
        padded = np.full(width := len(chosen.real), -1)
        padded[chosen.real] = order
        order = padded
    elif matrix.order is None:
        order = None

    def read(start: int, stop: int) -> Block:
        cuts = [*range(start, stop, matrix.block_rows), stop]  # a block of these rows is several of the whole ones
        return Block.join([chosen.of(matrix.read(*span)) for span in pairwise(cuts)])

    permutation = None if order is None else order.astype(np.int32)
    return Matrix(matrix.name, matrix.rows, width, chosen.encoding, read, permutation, matrix.parent or matrix)


def zeroed(matrix: Matrix) -> Matrix:
    def read(start: int, stop: int) -> Block:
        return matrix.read(0, 1).padded(1 + stop - start, matrix.columns)[1:]

    return replace(matrix, read=read)


@lru_cache(256)  # thousands of experts are cut alike
def _run(encoding: Encoding, columns: range) -> _Columns:
    return _regrouped(encoding, np.arange(columns.start, columns.stop))


def _regrouped(encoding: Encoding, columns: NDArray[np.int64]) -> _Columns:
    real = None
    if encoding.quantized and _largest_group(encoding.group, columns) % _SMALLEST_GROUP:
        columns, real = _completed(encoding.group, columns)
    is_run = real is None and columns[-1] - columns[0] + 1 == len(columns)
    places = slice(int(columns[0]), int(columns[-1]) + 1) if is_run else columns
    if not encoding.quantized:
        return _Columns(encoding, places)
    group = _largest_group(encoding.group, columns) if real is None else _SMALLEST_GROUP
    groups, outer, outer_groups = columns[::group] // encoding.group, 0, None
    if encoding.outer_group:
        outer = _largest_group(encoding.outer_group, columns)
        if real is not None:  # its boundaries differ from layer to layer, and a single one may have grown
            is_single = columns[0] // encoding.outer_group == columns[-1] // encoding.outer_group
            outer = len(columns) if is_single else group
        outer_groups = columns[::outer] // encoding.outer_group
    return _Columns(replace(encoding, group=group, outer_group=outer), places, groups, outer_groups, real)


def _group_starts(group: int, columns: NDArray[np.int64]) -> Iterable[int]:
    starts: list[int] = (np.flatnonzero(np.diff(columns // group)) + 1).tolist()
    return starts


def _largest_group(group: int, columns: NDArray[np.int64]) -> int:
    """Such that none holds columns of two stored groups."""
    return math.gcd(group, *_group_starts(group, columns))


def _completed(group: int, columns: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """With each group's last column repeated as often as it takes, and which columns are not repeats."""
    sizes = np.diff([0, *_group_starts(group, columns), len(columns)])
    repeats = np.ones(len(columns), np.int64)
    repeats[np.cumsum(sizes) - 1] += -sizes % _SMALLEST_GROUP
    repeats[-1] += -repeats.sum() % _PADDED_WIDTHS
    completed = np.repeat(columns, repeats)
    return completed, np.diff(completed, prepend=-1) > 0
