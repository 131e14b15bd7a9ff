"""Evaluates one operation after another, for all passes at once."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from qcompile import _fp8_cache, _graph
from qcompile._dtypes import Rounding
from qcompile._errors import CompileError
from qcompile._graph import Affine, Experts, Linear, Operation, Value
from qcompile._matrix import Matrix
from qcompile._reference import attention, delta, routing, vision
from qcompile._reference.rounding import SIGNIFICANT_BITS, round_e4m3, round_float, round_input, round_table
from qcompile._reference.tensors import activate, peak, rms_norm, tensor
from qcompile_kernels.encoding import Encoding


class Routed(NamedTuple):
    """What one router did in each pass."""

    choices: NDArray[np.int32]  # [pass, token, chosen]: its own, although every pass goes on with those of pass 0
    logits: NDArray[np.float32]  # [pass, token, experts]
    routing: _graph.Routing


class Inputs(NamedTuple):
    """A text's, or else an image's."""

    tokens: Sequence[int] = ()
    long_rope: bool = False
    pixels: Tensor = torch.empty(0)
    places: Tensor = torch.empty(0)


class Evaluator:
    def __init__(
        self, inputs: Inputs, roundings: Sequence[Rounding], pool: ThreadPoolExecutor, advance: Callable[[int], None]
    ) -> None:
        self.tokens, self.long_rope, self.pixels, self.places = inputs
        self.roundings = roundings
        self.pool, self.advance = pool, advance
        self.values: dict[Value, Tensor] = {}
        self.peaks: dict[Value | Matrix, float] = {}
        self.routed: list[Routed] = []

    def run(self, operation: Operation) -> None:
        result = self.values[operation.output] = self.compute(operation)
        self.peaks[operation.output] = peak(result[0])
        if not math.isfinite(self.peaks[operation.output]):
            culprit = f" from {operation.weight.name}" if isinstance(operation, Linear) else ""
            raise CompileError(
                f"The model gives NaN or infinity in float32, first at {operation.output.name} "
                f"({type(operation).__name__}{culprit}). Its weights are damaged: download or quantize it again."
            )
        if not isinstance(operation, _graph.Embed):
            self.advance(sum(matrix.rows * matrix.columns for matrix in _graph.matrices_of(operation)))

    def compute(self, operation: Operation) -> Tensor:
        values = self.values
        match operation:
            case _graph.Embed():
                rows = np.concatenate([operation.table.read(token, token + 1).weights() for token in self.tokens])
                return (tensor(rows) * operation.scale).expand(1 + len(self.roundings), -1, -1)
            case _graph.Norm():
                return rms_norm(values[operation.source], operation.weight, operation.epsilon)
            case _graph.Linear():
                return self.project(Affine(operation.weight, operation.bias), values[operation.source], dense=True)
            case _graph.Rope():
                long = operation.long_frequencies if self.long_rope else None
                frequencies = operation.frequencies if long is None else long
                return attention.rotate(values[operation.source], operation.head_size, frequencies, operation.gain)
            case _graph.Attention():
                query, key, value = values[operation.query], values[operation.key], values[operation.value]
                result = attention.attend(operation, query, key, value, self.cached, self.stored)
                return result if operation.gate is None else result * values[operation.gate].sigmoid()
            case _graph.LatentAttention():
                query, compressed = values[operation.query], values[operation.compressed]
                result, *peaks = attention.attend_latent(operation, query, compressed, self.cached, self.stored)
                self.peaks[operation.inner], self.peaks[operation.cached] = peaks
                return result
            case _graph.DeltaNet():
                gate, beta, decay = values[operation.gate], values[operation.beta], values[operation.decay]
                return delta.recur(operation.rule, values[operation.mixed], gate, beta, decay, self.cached)
            case _graph.Gate():
                return activate(operation.activation, values[operation.gate], values[operation.up])
            case _graph.Experts():
                return self.mix(operation)
            case _graph.Add():
                return values[operation.residual] + values[operation.update]
            case _graph.Pixels():
                return self.pixels.expand(1 + len(self.roundings), -1, -1)
            case _graph.Place():
                return values[operation.source] + vision.positions(operation.table, self.places)
            case _graph.LayerNorm():
                weight, bias = tensor(operation.weight), tensor(operation.bias)
                return functional.layer_norm(values[operation.source], weight.shape, weight, bias, operation.epsilon)
            case _graph.PatchAttention():
                query, key, value = values[operation.query], values[operation.key], values[operation.value]
                return vision.attend(operation, query, key, value, self.places, self.cached)
            case _graph.Activate():
                approximate = "none" if operation.kind == "gelu" else "tanh"
                return functional.gelu(values[operation.source], approximate=approximate)
            case _graph.Merge():
                return values[operation.source].reshape(1 + len(self.roundings), -1, operation.output.width)
            case _graph.Pool():
                return torch.unflatten(values[operation.source], 1, (-1, operation.count)).mean(2)
            case _graph.Carried() | _graph.Join():
                raise AssertionError("a draft has no reference: a bad one is only rejected")

    def cached(self, passes: Tensor) -> Tensor:
        exact, *others = passes
        bits = (SIGNIFICANT_BITS[rounding.cache] for rounding in self.roundings)
        return torch.stack([exact, *map(round_float, others, bits)])

    def stored(self, passes: Tensor, given: float | None) -> Tensor:
        rounded, reached = self.cached(passes), peak(passes[0])
        for index, rounding in enumerate(self.roundings, 1):
            if rounding.fp8_cache:
                rounded[index] = round_e4m3(passes[index], _fp8_cache.scale_for(reached, given))
        return rounded

    def project(self, affine: Affine, source: Tensor, dense: bool = False) -> Tensor:
        """Experts run in parallel with each other, and a dense matrix's blocks of rows do. Only those may take FP8."""
        matrix, each = affine.weight, self.pool.map if dense else map
        roundings = [rounding._replace(fp8=rounding.fp8 and dense) for rounding in self.roundings]
        exact, *others = source if matrix.order is None else source[..., torch.tensor(matrix.order, dtype=torch.int64)]
        rounded = [round_input(x, rounding, matrix) for x, rounding in zip(others, roundings, strict=True)]
        inputs = torch.stack([exact, *rounded])
        outputs = torch.empty(*inputs.shape[:2], matrix.rows, dtype=torch.float32)
        passes: dict[Encoding, list[int]] = {matrix.encoding: [0]}
        for index, rounding in enumerate(self.roundings, 1):
            passes.setdefault(round_table(matrix.encoding, rounding), []).append(index)
        batches = [(encoding, indices, inputs[indices]) for encoding, indices in passes.items()]

        def multiply(span: tuple[int, int]) -> float:
            torch.get_num_threads()  # a new thread takes up torch's limit only when asked for it
            with np.errstate(all="ignore"):  # a damaged weight is reported by name, in `run`
                block = matrix.read(*span)
                for encoding, indices, batch in reversed(batches):  # ending with the exact weights
                    weights = tensor(replace(block, encoding=encoding).weights())
                    outputs[indices, :, slice(*span)] = batch @ weights.T
            return peak(weights)

        self.peaks[matrix] = max(each(multiply, matrix.spans()))
        return outputs if affine.bias is None else outputs.add_(tensor(affine.bias))

    def mix(self, experts: Experts) -> Tensor:
        """Only the experts that some token chose are read."""
        source, logits = self.values[experts.source], self.values[experts.logits]
        choices, weights = routing.route(experts.routing, logits)
        self.routed.append(Routed(choices.numpy().astype(np.int32), logits.numpy(), experts.routing))

        def apply(index: int) -> tuple[Tensor, Tensor, float]:
            torch.get_num_threads()
            tokens, places = torch.where(choices[0] == index)
            gate, up, down = experts.experts[index]
            inputs = source[:, tokens]
            inner = activate(experts.activation, self.project(gate, inputs), self.project(up, inputs))
            return tokens, self.project(down, inner) * weights[:, tokens, places, None], peak(inner[0])

        result, inner_peak = torch.zeros(*source.shape[:2], experts.output.width), 0.0
        for tokens, weighted, reached in self.pool.map(apply, sorted(set(choices[0].flatten().tolist()))):
            result[:, tokens] += weighted
            inner_peak = max(inner_peak, reached)
        self.peaks[experts.inner] = inner_peak
        if experts.shared is not None:
            share = 1 if experts.shared_gate is None else self.values[experts.shared_gate].sigmoid()
            result += self.values[experts.shared] * share
        return result
