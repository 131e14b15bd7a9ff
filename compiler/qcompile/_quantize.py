"""--quantize: round a graph's unquantized matrices, a block at a time as they are read."""

from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qcompile._errors import CompileError
from qcompile._graph import (
    Affine,
    DeltaNet,
    Embed,
    Expert,
    Experts,
    Graph,
    LatentAttention,
    Linear,
    Operation,
    Value,
    matrices_of,
)
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Block, Encoding

Mode = Literal["int8", "int4"]
Floats = NDArray[np.float32]
BITS = {"int8": 8, "int4": 4}
GROUP = 32
CHUNK_GROUPS = 4096  # 512 KB of float32, so that the many passes stay in the cache
# Where a group's extreme weight may land among the 4-bit levels -8 to 7. A negative entry flips the scale's sign.
LANDINGS = (8.0, 7.0, 7.5, 8.5, 9.0, -7.0)


def quantize(graph: Graph, mode: Mode) -> tuple[Graph, str]:
    """The new graph, and a note on what was done."""
    parts = graph.operations, graph.tower.operations if graph.tower else (), graph.draft
    everything = [operation for part in parts for operation in part]
    # What each part starts and ends with: embeddings and heads, and a tower's projections of pixels and into text.
    ends = {operation.table for operation in everything if isinstance(operation, Embed)}
    ends |= {end.weight for end in (*parts[1][1:2], *(part[-1] for part in parts if part)) if isinstance(end, Linear)}
    matrices = {matrix for operation in everything for matrix in matrices_of(operation)}
    kept = {matrix for matrix in _delicate(everything) if not matrix.encoding.quantized}
    new = {old: rounded(old, 8 if old in ends else BITS[mode]) for old in matrices - kept if not old.encoding.quantized}
    if not new:
        others = ", routers and the like aside" if kept else ""
        return graph, f"--quantize {mode} changed nothing: every matrix is already quantized{others}."
    note = f"--quantize {mode} rounded {len(new)} of {len(matrices)} matrices, in groups of {GROUP}"
    if mode == "int4" and ends & new.keys():
        note += ", keeping the embedding and head at int8" + ", like the tower's two ends" * bool(graph.tower)
    if kept:
        note += f"; {len(kept)} that steer experts, recurrent state or latent attention were left as they are"
    if len(new) + len(kept) < len(matrices):
        note += "; the others were already quantized"
    return graph.rewritten(lambda part: [_with_matrices(operation, new) for operation in part]), note + "."


def _delicate(operations: list[Operation]) -> set[Matrix]:
    """Small matrices whose errors do more harm than their bytes."""
    steering: set[Value | None] = set()
    absorbed: set[Matrix] = set()
    for operation in operations:
        match operation:
            case Experts():
                steering |= {operation.logits, operation.shared_gate}
            case DeltaNet():
                steering |= {operation.beta, operation.decay}
            case LatentAttention():
                absorbed.update(matrices_of(operation))
    return absorbed | {op.weight for op in operations if isinstance(op, Linear) and op.output in steering}


def _with_matrices(operation: Operation, new: dict[Matrix, Matrix]) -> Operation:
    match operation:
        case Embed():
            return replace(operation, table=new.get(operation.table, operation.table))
        case Linear():
            return replace(operation, weight=new.get(operation.weight, operation.weight))
        case Experts():
            experts = (Expert(*(Affine(new.get(old, old), bias) for old, bias in parts)) for parts in operation.experts)
            return replace(operation, experts=tuple(experts))
    return operation


def rounded(matrix: Matrix, bits: int) -> Matrix:
    encoding, groups = Encoding("int", bits, GROUP, "f16"), -(-matrix.columns // GROUP)
    half = 1 << (bits - 1)

    def read(start: int, stop: int) -> Block:
        source, rows = matrix.read(start, stop), stop - start
        codes, scales = np.empty((rows, groups * GROUP), np.uint8), np.empty((rows, groups), np.float16)
        step = max(CHUNK_GROUPS // groups, 1)
        for top in range(0, rows, step):
            chunk = source[top : top + step]
            values = chunk.padded(len(chunk.codes), groups * GROUP).weights().reshape(-1, GROUP)
            extremes = _extremes(values)
            if np.abs(extremes).max() > 60000 * (half - 2):  # its scale would not fit float16
                raise CompileError(f"{matrix.name} has weights too large for int{bits}. Leave out --quantize.")
            stored = _covering_scales(extremes) if bits == 8 else _searched_scales(values, extremes).astype(np.float16)
            levels = _levels(values, stored.astype(np.float32), half)
            levels += half
            codes[top : top + step] = levels.reshape(-1, groups * GROUP)
            scales[top : top + step] = stored.reshape(-1, groups)
        return Block(encoding, codes[:, : matrix.columns], scales)

    return replace(matrix, encoding=encoding, read=read)


def _levels(values: Floats, scales: Floats, half: int) -> Floats:
    levels: Floats = values * np.divide(1, scales, out=np.zeros_like(scales), where=np.abs(scales) > 1e-20)[:, None]
    np.rint(levels, out=levels)
    return np.clip(levels, -half, half - 1, out=levels)


def _extremes(values: Floats) -> Floats:
    """Each group's weight of the largest magnitude."""
    places = np.abs(values).view(np.int32).argmax(1)  # magnitudes sort as their bits do, and integers compare faster
    extremes: Floats = values.reshape(-1)[places + np.arange(0, values.size, GROUP)]
    return extremes


def _covering_scales(extremes: Floats) -> NDArray[np.float16]:
    """The extreme weight becomes level 127. A subnormal scale is coarse, and goes up a step rather than clip it."""
    scales = (np.abs(extremes) / 127).astype(np.float16)
    scales.view(np.uint16)[np.abs(extremes) > 127.5 * scales.astype(np.float32)] += 1
    return scales


def _searched_scales(values: Floats, extremes: Floats) -> Floats:
    """Try each landing, refit the scale to the levels that it gives, and keep the least squared error."""
    best, best_gain = np.zeros_like(extremes), np.zeros_like(extremes)
    for landing in LANDINGS:
        levels = _levels(values, extremes / -landing, 8)
        overlap = np.einsum("ij,ij->i", levels, values)
        scales = overlap / np.maximum(np.einsum("ij,ij->i", levels, levels), 1)
        gain = scales * overlap  # the squared error is the sum of squares less this
        best, best_gain = np.where(gain > best_gain, scales, best), np.maximum(gain, best_gain)
    return best
