"""A plain float32 evaluation of the graph, streaming the source weights. It shares no code with any kernel.

Every tensor is [pass, token, width]. Pass 0 is exact. Each further pass rounds where a target does, so its distance
from pass 0 shows how far correct kernels may stray on this very model. All passes share one read of the weights.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qcompile._dtypes import Peaks, Rounding
from qcompile._errors import CompileError
from qcompile._graph import Add, Attention, Embed, Gate, Graph, Linear, Norm, Operation, Rope, Value, Vector
from qcompile._matrix import Matrix
from qcompile._threads import thread_pool
from qcompile_kernels.encoding import Encoding

_INT8_BLOCK = 32
_SIGNIFICANT_BITS = {"bf16": 8, "f16": 11, "f32": 24}
_ACTIVATIONS = {"silu": torch.nn.functional.silu}


@dataclass(frozen=True)
class Reference:
    tokens: Sequence[int]
    logits: NDArray[np.float32]  # [tokens, vocabulary]
    rounded: dict[Rounding, NDArray[np.float32]]  # the same, from each rounded pass
    peaks: Peaks
    loss: float  # mean, in nats, of each token given those before it


def evaluate(
    graph: Graph,
    tokens: Sequence[int],
    roundings: Sequence[Rounding] = (),
    advance: Callable[[int], None] = lambda weights: None,
) -> Reference:
    """`advance` is told how many weights each step has read."""
    last_reader = {source: operation for operation in graph.operations for source in _sources(operation)}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # blocks run in parallel instead, and the result does not depend on the core count
    try:
        with thread_pool() as pool:
            evaluator = _Evaluator(tokens, roundings, pool, advance)
            for operation in graph.operations:
                evaluator.run(operation)
                for source in _sources(operation):
                    if last_reader[source] is operation:
                        del evaluator.values[source]
        exact, *rounded = evaluator.values[graph.operations[-1].output]
        loss = torch.nn.functional.cross_entropy(exact[:-1], torch.tensor(tokens[1:], dtype=torch.int64))
    finally:
        torch.set_num_threads(threads)
    by_rounding = {rounding: logits.numpy() for rounding, logits in zip(roundings, rounded, strict=True)}
    return Reference(tokens, exact.numpy(), by_rounding, evaluator.peaks, float(loss))


def _sources(operation: Operation) -> set[Value]:
    members = (getattr(operation, field.name) for field in fields(operation) if field.name != "output")
    return {member for member in members if isinstance(member, Value)}


class _Evaluator:
    def __init__(
        self,
        tokens: Sequence[int],
        roundings: Sequence[Rounding],
        pool: ThreadPoolExecutor,
        advance: Callable[[int], None],
    ) -> None:
        self.tokens, self.roundings, self.pool, self.advance = tokens, roundings, pool, advance
        self.values: dict[Value, Tensor] = {}
        self.peaks: dict[Value | Matrix, float] = {}

    def run(self, operation: Operation) -> None:
        result = self.values[operation.output] = self.compute(operation)
        peak = self.peaks[operation.output] = _peak(result[0])
        if not math.isfinite(peak):
            culprit = f" from {operation.weight.name}" if isinstance(operation, Linear) else ""
            raise CompileError(
                f"The model gives NaN or infinity in float32, first at {operation.output.name} "
                f"({type(operation).__name__}{culprit}). Its weights are damaged: download or quantize it again."
            )

    def compute(self, operation: Operation) -> Tensor:
        values = self.values
        match operation:
            case Embed():
                rows = np.concatenate([operation.table.read(token, token + 1).weights() for token in self.tokens])
                return _tensor(rows).expand(1 + len(self.roundings), -1, -1)
            case Norm():
                slices = _slices(values[operation.source], len(operation.weight))
                scale = torch.rsqrt(slices.square().mean(-1, keepdim=True) + operation.epsilon)
                return (slices * scale * _tensor(operation.weight)).flatten(-2)
            case Linear():
                return self.linear(operation)
            case Rope():
                return _rotate(values[operation.source], operation.head_size, operation.frequencies)
            case Attention():
                return self.attention(operation)
            case Gate():
                return _ACTIVATIONS[operation.activation](values[operation.gate]) * values[operation.up]
            case Add():
                return values[operation.residual] + values[operation.update]

    def linear(self, linear: Linear) -> Tensor:
        matrix, source = linear.weight, self.values[linear.source]
        exact, *others = source if matrix.order is None else source[..., torch.tensor(matrix.order, dtype=torch.int64)]
        rounded = [_round_input(x, rounding, matrix) for x, rounding in zip(others, self.roundings, strict=True)]
        inputs = torch.stack([exact, *rounded])
        outputs = torch.empty(*inputs.shape[:2], matrix.rows, dtype=torch.float32)
        passes: dict[Encoding, list[int]] = {matrix.encoding: [0]}
        for index, rounding in enumerate(self.roundings, 1):
            passes.setdefault(_round_table(matrix.encoding, rounding), []).append(index)
        batches = [(encoding, indices, inputs[indices]) for encoding, indices in passes.items()]

        def multiply(span: tuple[int, int]) -> float:
            torch.get_num_threads()  # a new thread takes up torch's limit only when asked for it
            with np.errstate(all="ignore"):  # a damaged weight is reported by name, below
                block = matrix.read(*span)
                for encoding, indices, batch in reversed(batches):  # ending with the exact weights
                    weights = _tensor(replace(block, encoding=encoding).weights())
                    outputs[indices, :, slice(*span)] = batch @ weights.T
            return _peak(weights)

        self.peaks[matrix] = max(self.pool.map(multiply, matrix.spans()))
        self.advance(matrix.rows * matrix.columns)
        if linear.bias is not None:
            outputs += _tensor(linear.bias)
        return outputs

    def attention(self, attention: Attention) -> Tensor:
        def cached(passes: Tensor) -> Tensor:
            exact, *others = passes
            bits = (_SIGNIFICANT_BITS[rounding.cache] for rounding in self.roundings)
            return torch.stack([exact, *map(_round_float, others, bits)])

        query, key, value = (
            _slices(cached(self.values[source]), attention.head_size).transpose(1, 2)
            for source in (attention.query, attention.key, attention.value)
        )
        key, value = (shared.repeat_interleave(query.shape[1] // shared.shape[1], dim=1) for shared in (key, value))
        scores = query @ key.transpose(2, 3) * attention.scale
        future = torch.ones(scores.shape[2:], dtype=torch.bool).triu(1)
        return (cached(scores.masked_fill(future, -math.inf).softmax(-1)) @ value).transpose(1, 2).flatten(-2)


def _tensor(array: NDArray[np.float32]) -> Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["ALIGNED", "WRITEABLE"]))


def _slices(tensor: Tensor, width: int) -> Tensor:
    return torch.unflatten(tensor, -1, (-1, width))


def _peak(tensor: Tensor) -> float:
    low, high = torch.aminmax(tensor)
    return float(torch.maximum(-low, high))


def _rotate(source: Tensor, head_size: int, frequencies: Vector) -> Tensor:
    half = len(frequencies)
    first, second, rest = torch.tensor_split(_slices(source, head_size), [half, 2 * half], dim=-1)
    angles = torch.arange(source.shape[1], dtype=torch.float32)[:, None, None] * _tensor(frequencies)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).flatten(-2)


def _round_input(source: Tensor, rounding: Rounding, matrix: Matrix) -> Tensor:
    if rounding.inputs == "int8":
        return _round_int8(source) if _takes_int8(matrix.encoding) else source
    # A GPU also rounds weights of any other type to the input's. One bit fewer stands in for that.
    return _round_float(source, _SIGNIFICANT_BITS[rounding.inputs] - (matrix.encoding.values != rounding.inputs))


def _takes_int8(encoding: Encoding) -> bool:
    """The cpu target multiplies in integers where the levels are small whole numbers, or halves of them."""
    if encoding.values == "table":
        return all(level in range(-128, 128) for level in encoding.table)
    return encoding.values in ("int", "e2m1")


def _round_table(encoding: Encoding, rounding: Rounding) -> Encoding:
    """A GPU holds a table in its operands' type. Every weight of one level is then off in the same way."""
    if encoding.values != "table" or rounding.inputs == "int8":
        return encoding
    levels = _round_float(torch.tensor(encoding.table, dtype=torch.float32), _SIGNIFICANT_BITS[rounding.inputs])
    return replace(encoding, table=tuple(levels.tolist()))


def _round_float(source: Tensor, bits: int) -> Tensor:
    """Keep `bits` significant bits. Range is no concern: a type is chosen only where the values fit it."""
    dropped = 24 - bits
    if not dropped:
        return source
    return ((source.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


def _round_int8(source: Tensor) -> Tensor:
    width = source.shape[-1]
    blocks = _slices(torch.nn.functional.pad(source, (0, -width % _INT8_BLOCK)), _INT8_BLOCK)
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return ((blocks / step).round() * step).flatten(-2)[..., :width]
