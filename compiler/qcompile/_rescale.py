"""Keep a model within f16, for cards that have no bf16 to fall back on.

A tensor that would overflow or vanish is held multiplied by a power of two, and whatever reads it divides that out in
float32. So no digit changes, and no packed weight does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompile._errors import CompileError
from qcompile._graph import (
    Activate,
    Attention,
    DeltaNet,
    Experts,
    Gate,
    Graph,
    LatentAttention,
    LayerNorm,
    Linear,
    Merge,
    Norm,
    Operation,
    PatchAttention,
    Pixels,
    Rope,
    Value,
)
from qcompile._matrix import Matrix
from qcompile_kernels.gains import Gains

F16_MAX = 65504.0
HEADROOM = 8  # the reference sees one short text, and others reach further
F16_SMALLEST_PEAK = 2.0**-10  # below this, most of a tensor's numbers are subnormal in f16 and lose their digits
_EXPONENT_STEP = 4  # layers that agree in their scales share kernels
_LARGEST_EXPONENT = 48  # so that the square of a scale is an ordinary float32

Tensor = Value | Matrix
Peaks = Mapping[Tensor, float]  # the largest magnitude that the reference met in each
Scales = Mapping[Tensor, float]  # those that are not 1


def choose(operations: Sequence[Operation], peaks: Peaks, target: str) -> Scales:
    scales: dict[Tensor, float] = {}
    for held, followers in _groups(operations, peaks):
        measured = [tensor for tensor in held if peaks.get(tensor)]
        if measured and (exponent := _exponent(measured, peaks, target)):
            scales |= dict.fromkeys([*held, *followers], 2.0**exponent)
    return scales


def explain(tensors: Sequence[Tensor], scales: Scales, peaks: Peaks) -> str:
    """The end of a sentence, for the report."""
    if not (scaled := [tensor for tensor in tensors if tensor in scales and peaks.get(tensor)]):
        return ""
    furthest = max(scaled, key=lambda tensor: abs(math.log2(peaks[tensor])))
    others = f", and {len(scaled) - 1} more are rescaled" if scaled[1:] else ""
    held = f"it is held times 2^{math.log2(scales[furthest]):.0f}"
    return f"; {furthest.name} reaches {peaks[furthest]:.4g}, so {held}{others}"


def rescaled(graph: Graph, scales: Scales) -> Graph:
    """The same function, with each value in `scales` that many times larger."""
    if not scales:
        return graph
    return graph.rewritten(lambda operations: [_rescaled(operation, scales) for operation in operations])


def _groups(operations: Sequence[Operation], peaks: Peaks) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
    """Tensors in f16 that must have one scale, and the others that then have it too."""
    makers = {operation.output: operation for operation in operations}

    def earlier(*values: Value) -> Iterator[Value]:
        for value in values:
            yield value
            if isinstance(maker := makers[value], Rope | Norm):
                yield from earlier(maker.source)

    for operation in operations:
        match operation:
            case Linear():
                yield [operation.weight], ()
                maker = makers[operation.source]
                if not isinstance(maker, Attention | LatentAttention | PatchAttention | Pixels):
                    yield [operation.source], [maker.source] if isinstance(maker, Merge) else ()
            case Experts():
                gates, ups, downs = ([part.weight for part in role] for role in zip(*operation.experts, strict=True))
                # A dead expert's tiny weights do not matter beside the others'.
                gate, up, down = (max(role, key=lambda each: peaks.get(each, 0)) for role in (gates, ups, downs))
                yield from (
                    ([gate, up], gates + ups),
                    ([down], downs),
                    ([operation.source], ()),
                    ([operation.inner], ()),
                )
            case Attention() | PatchAttention():
                # A result is a mean of values, so it fits where they do.
                cached = operation.query, operation.key, operation.value
                yield cached, [operation.output, *earlier(*cached)]
            case LatentAttention():
                yield [operation.query, operation.inner, operation.output], [operation.compressed]


def _exponent(tensors: Sequence[Tensor], peaks: Peaks, target: str) -> int:
    largest, smallest = max(tensors, key=peaks.__getitem__), min(tensors, key=peaks.__getitem__)
    highest = math.floor(math.log2(F16_MAX / HEADROOM / peaks[largest]))
    lowest = math.ceil(math.log2(F16_SMALLEST_PEAK / peaks[smallest]))
    if lowest <= 0 <= highest:
        return 0
    if lowest > highest or highest < -_LARGEST_EXPONENT:
        other = f", while {smallest.name} reaches {peaks[smallest]:.4g}" if lowest > highest else ""
        raise CompileError(
            f"{largest.name} reaches {peaks[largest]:.4g}{other}. No scale brings that within f16, and {target} has "
            "no bf16. Compile for sm80 or later, or for cpu."
        )
    return min(max(highest // _EXPONENT_STEP * _EXPONENT_STEP, lowest), _LARGEST_EXPONENT)


def _rescaled(operation: Operation, scales: Scales) -> Operation:
    def of(tensor: Tensor) -> float:
        return scales.get(tensor, 1.0)

    result = of(operation.output)
    match operation:
        case Norm():
            epsilon = operation.epsilon * of(operation.source) ** 2
            return replace(operation, weight=operation.weight * np.float32(result), epsilon=epsilon)
        case LayerNorm():
            factor = np.float32(result)
            return replace(operation, weight=operation.weight * factor, bias=operation.bias * factor)
        case Linear():
            bias = None if operation.bias is None else operation.bias * np.float32(result)
            return replace(operation, bias=bias, gains=Gains(of(operation.weight), result / of(operation.source)))
        case Attention() | PatchAttention():
            return replace(operation, scale=operation.scale / result**2)
        case LatentAttention():
            old = operation.latent
            norm, epsilon, scale = old.norm * np.float32(result), old.epsilon * result**2, old.scale / result**2
            return replace(operation, latent=replace(old, norm=norm, epsilon=epsilon, scale=scale))
        case DeltaNet():
            return replace(operation, rule=replace(operation.rule, norm=operation.rule.norm * np.float32(result)))
        case Gate() | Activate():
            return replace(operation, gain=result)
        case Experts():
            gate, _, down = operation.experts[0]
            first_gains = Gains(of(gate.weight), 1 / of(operation.source), of(operation.inner))
            return replace(
                operation, first_gains=first_gains, down_gains=Gains(of(down.weight), 1 / of(operation.inner))
            )
    return operation
