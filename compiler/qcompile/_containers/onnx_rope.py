"""An ONNX graph keeps its rope only as tables of cosines and sines. The frequencies are worked out from those."""

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.onnx_file import REMEDY
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile_kernels.encoding import STORAGE, widen

RUN = 128  # rows read at the start, at each power of two, and at the end
TOLERANCE = {"F32": 2.0**-18, "F16": 2.0**-10, "BF16": 2.0**-7}
ANGLE_TOLERANCE = 2.0**-22  # relative: the exporter multiplies position by frequency in float32


def frequencies(cos: Tensor, sin: Tensor, head_size: int) -> NDArray[np.float64]:
    """Row p holds the angles p * frequency. Row 1 alone is too coarse in 16 bits, and later rows have wrapped
    around, so each row in a doubling series settles the whole turns of the next. A fit to many rows then finishes."""
    length, pairs = cos.matrix_shape()
    if 2 * pairs != head_size or length < 2:
        raise _unsupported(cos, f"rotates {2 * pairs} of a head's {head_size} values at {length} positions")
    doubling = 1 << np.arange((length - 1).bit_length())
    starts = sorted({0, max(length - RUN, 0), *doubling[doubling >= RUN].tolist()})
    runs = [(start, min(start + RUN, length)) for start in starts]
    positions = np.concatenate([np.arange(*run) for run in runs])
    turns = _rows(cos, runs, (length, pairs)) + 1j * _rows(sin, runs, (length, pairs))
    tolerance = max(TOLERANCE[cos.dtype], TOLERANCE[sin.dtype])
    if np.abs(np.abs(turns) - 1).max() > tolerance:
        raise _unsupported(cos, f"is scaled by {np.abs(turns).mean():.4g}, as by a YaRN or LongRoPE attention factor")

    found = np.zeros(pairs)
    for position in doubling:
        turn = turns[np.argmax(positions == position)]
        found += np.angle(turn * np.exp(-1j * position * found)) / position
    column = positions[:, None].astype(np.float64)
    found += (column * np.angle(turns * np.exp(-1j * column * found))).sum(0) / (column**2).sum()
    found = np.maximum(found, 1e-20)
    if (np.abs(turns - np.exp(1j * column * found)) > tolerance + ANGLE_TOLERANCE * column * found).any():
        raise _unsupported(cos, "does not turn each pair forwards at one steady rate")
    return found


def _rows(table: Tensor, runs: list[tuple[int, int]], shape: tuple[int, int]) -> NDArray[np.float64]:
    table.expect(tuple(FLOATS), shape)
    dtype = FLOATS[table.dtype]
    stored = np.concatenate([table.rows(*run) for run in runs]).view(STORAGE[dtype])
    table.require_finite(stored, dtype, "values")
    return widen(stored, dtype).astype(np.float64)


def _unsupported(table: Tensor, what: str) -> CompileError:
    return CompileError(f"The rope table {table} {what}, which is not supported. {REMEDY}")
