"""An ONNX graph keeps its rope only as tables of cosines and sines. The frequencies are worked out from those."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qcompile._containers import views
from qcompile._containers.onnx_file import REMEDY, Graph, Node
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile_kernels.encoding import STORAGE, widen

RUN = 128  # rows read at the start, at each power of two, and at the end
TOLERANCE = {"F32": 2.0**-18, "F16": 2.0**-10, "BF16": 2.0**-7}
ANGLE_TOLERANCE = 2.0**-22  # relative: the exporter multiplies position by frequency in float32


@dataclass(frozen=True)
class Tables:
    """Pairs of cosines and sines. With LongRoPE, a sequence of more than `switch` tokens uses the long pair."""

    names: tuple[str, str]
    short: tuple[Tensor, Tensor] = field(compare=False)
    long: tuple[Tensor, Tensor] | None = field(default=None, compare=False)
    switch: int = 0

    @property
    def length(self) -> int:
        return (self.long or self.short)[0].shape[0]


def tables(graph: Graph, node: Node, names: tuple[str, str], positions: str | None, inputs: tuple[str, str]) -> Tables:
    """What a node's rope reads. `inputs` are the graph's names for attention_mask and position_ids."""
    offset = 0 if positions is None else _offset(graph, node, positions, inputs[1])
    if choice := graph.maker(names[0], "If"):
        if offset or graph.maker(names[1]) is not choice:
            raise choice.unsupported("choosing only a part of the rope")
        short, long = (
            [graph.tensor(graph.branch(name, side)) for name in names] for side in ("else_branch", "then_branch")
        )
        switch = _switch(graph, choice, inputs[0])
    else:
        short = [graph.tensor(name) for name in names]
        if not offset:
            return Tables(names, (short[0], short[1]))
        if any(table.matrix_shape()[0] <= offset for table in short):
            raise node.unsupported(f"a rope table that ends before its long part starts, at {offset},")
        long = [views.cut(table, offset, table.shape[0]) for table in short]
        short, switch = [views.cut(table, 0, offset) for table in short], offset
    if short[0].shape[0] < switch:
        raise node.unsupported(f"a short rope table with fewer than {switch} rows")
    return Tables(names, (short[0], short[1]), (long[0], long[1]), switch)


def _switch(graph: Graph, choice: Node, mask: str) -> int:
    """The condition is: the mask's length > a number."""
    greater = graph.expect(choice.input(0), "Greater")
    length = graph.expect(greater.input(0), "Gather")
    shape, limit = graph.expect(length.input(0), "Shape"), _whole(graph, greater.input(1))
    length.allow(2, axis=(0,))
    shape.allow(1)
    if shape.input(0) != mask or _whole(graph, length.input(1)) != 1 or not limit:
        raise greater.unsupported("choosing the rope by anything but the sequence's length")
    return limit


def _offset(graph: Graph, node: Node, value: str, position_ids: str) -> int:
    """Where there is no If, the long table follows the short one, and is reached by p + n * (max(p) >= n)."""

    def bare(value: str) -> str:
        while step := graph.maker(value, "Reshape", "Cast"):
            value = step.input(0)
        return value

    if (value := bare(value)) == position_ids:
        return 0
    if add := graph.maker(value, "Add"):
        shift, own = sorted((bare(add.input(0)), bare(add.input(1))), key=position_ids.__eq__)
        product = graph.expect(shift, "Mul")
        test = graph.expect(bare(product.input(0)), "GreaterOrEqual")
        last, offset = graph.expect(test.input(0), "ReduceMax"), _whole(graph, product.input(1))
        last.allow(1, "keepdims")
        if own == bare(last.input(0)) == position_ids and offset and offset == _whole(graph, test.input(1)):
            return offset
    raise (graph.maker(value) or node).unsupported("a rope at positions other than position_ids")


def _whole(graph: Graph, value: str) -> int:
    """A constant of one positive integer, or else 0."""
    found = graph.integers(value)
    number = found[0] if isinstance(found, list) and len(found) == 1 else found
    return number if isinstance(number, int) and number > 0 else 0


def precision(cos: Tensor, sin: Tensor) -> float:
    return max(TOLERANCE[cos.dtype], TOLERANCE[sin.dtype])


def fit(cos: Tensor, sin: Tensor, head_size: int) -> tuple[NDArray[np.float64], float]:
    """The frequencies, and the attention factor that multiplies both tables.

    Row p holds the angles p * frequency. Row 1 alone is too coarse in 16 bits, and later rows have wrapped around, so
    each row in a doubling series settles the whole turns of the next. A fit to many rows then finishes.
    """
    length, pairs = cos.matrix_shape()
    if 2 * pairs > head_size or length < 2:
        raise _unsupported(cos, f"rotates {2 * pairs} of a head's {head_size} values at {length} positions")
    doubling = 1 << np.arange((length - 1).bit_length())
    starts = sorted({0, max(length - RUN, 0), *doubling[doubling >= RUN].tolist()})
    runs = [(start, min(start + RUN, length)) for start in starts]
    positions = np.concatenate([np.arange(*run) for run in runs])
    turns = _rows(cos, runs, (length, pairs)) + 1j * _rows(sin, runs, (length, pairs))
    tolerance, sizes = precision(cos, sin), np.abs(turns)
    gain = 1.0 if np.abs(sizes - 1).max() <= tolerance else float(sizes.min() + sizes.max()) / 2
    if not gain or np.abs(sizes - gain).max() > tolerance * gain:
        raise _unsupported(cos, "is not scaled by one factor throughout")
    turns /= gain

    found = np.zeros(pairs)
    for position in doubling:
        turn = turns[np.argmax(positions == position)]
        found += np.angle(turn * np.exp(-1j * position * found)) / position
    column = positions[:, None].astype(np.float64)
    found += (column * np.angle(turns * np.exp(-1j * column * found))).sum(0) / (column**2).sum()
    found = np.maximum(found, 1e-20)
    if (np.abs(turns - np.exp(1j * column * found)) > tolerance + ANGLE_TOLERANCE * column * found).any():
        raise _unsupported(cos, "does not turn each pair forwards at one steady rate")
    return found, gain


def _rows(table: Tensor, runs: list[tuple[int, int]], shape: tuple[int, int]) -> NDArray[np.float64]:
    table.expect(tuple(FLOATS), shape)
    dtype = FLOATS[table.dtype]
    stored = np.concatenate([table.rows(*run) for run in runs]).view(STORAGE[dtype])
    table.require_finite(stored, dtype, "values")
    return widen(stored, dtype).astype(np.float64)


def _unsupported(table: Tensor, what: str) -> CompileError:
    return CompileError(f"The rope table {table} {what}, which is not supported. {REMEDY}")
