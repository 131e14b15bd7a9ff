"""What an E4M3 cache divides its keys and values by, and the stages of the plans with and without one."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from qcompile._graph import Attention, Graph, LatentAttention, Value
from qcompile._rescale import HEADROOM, Peaks, Scales
from qcompile._stages import AttendStage, LatentStage, Listing, Opening, Stage

E4M3_MAX = 448.0
_SMALLEST_PEAK = 0.5  # digits are lost below 2^-6, and most of a tensor lies several octaves under its peak
_LARGEST_EXPONENT = 48
_TOLERATED_EXCESS = 2  # a calibrated scale clips a little on any other text

CacheScales = Mapping[Value, tuple[float, ...]]  # by an attention's output: of its keys and values, or of its latents


class _Cached(NamedTuple):
    layer: Value
    value: Value
    given: float | None  # by the checkpoint


def scale_for(peak: float, given: float | None) -> float:
    """A float's precision is the same across its range, so the scale is 1 wherever that range will do."""
    if given is not None:
        return given
    if not 0 < peak < math.inf or _SMALLEST_PEAK <= peak <= E4M3_MAX / HEADROOM:
        return 1.0
    exponent = math.ceil(math.log2(peak * HEADROOM / E4M3_MAX))
    return 2.0 ** min(max(exponent, -_LARGEST_EXPONENT), _LARGEST_EXPONENT)


def choose(graph: Graph, peaks: Peaks, rescales: Scales) -> CacheScales:
    """A layer that is held times one of `rescales` divides that out too."""
    scales: dict[Value, tuple[float, ...]] = {}
    for layer, value, given in _cached(graph):
        scales[layer] = (*scales.get(layer, ()), scale_for(peaks.get(value, 0), given) * rescales.get(layer, 1.0))
    return scales


def explain(graph: Graph, peaks: Peaks) -> str:
    every = list(_cached(graph))
    given = sum(each.given is not None for each in every)
    if given == len(every):
        return "with the checkpoint's scales"
    reason = f"with the checkpoint's scales for {given} of {len(every)} tensors, and 1" if given else "with scales of 1"
    moved = [value for _, value, scale in every if scale is None and scale_for(peaks.get(value, 0), None) != 1]
    large, small = ([value for value in moved if (peaks[value] > 1) == high] for high in (True, False))
    for values, furthest, danger in ((large, max, "saturate"), (small, min, "underflow")):
        if values:
            value = furthest(values, key=peaks.__getitem__)
            exponent = math.log2(scale_for(peaks[value], None))
            reason += f"; {value.name} reaches {peaks[value]:.4g} and could {danger}, so its scale is 2^{exponent:.0f}"
            reason += f", and {len(values) - 1} more are moved likewise" if values[1:] else ""
    return reason


def warnings(graph: Graph, peaks: Peaks) -> list[str]:
    """The self-test would not show clipping, since its rounded pass clips too."""
    limits = {value: given * E4M3_MAX for _, value, given in _cached(graph) if given and value in peaks}
    worst = max(limits, key=lambda value: peaks[value] / limits[value], default=None)
    if worst is None or peaks[worst] <= _TOLERATED_EXCESS * limits[worst]:
        return []
    return [
        f"{worst.name} reaches {peaks[worst]:.4g}, and the checkpoint's scale for an FP8 cache clips it at "
        f"{limits[worst]:.4g}. Expect poor answers with qrun --kv-cache-dtype fp8."
    ]


def is_in(stages: Listing) -> bool:
    return any(_plain(stage) is not stage for stage in stages)


def without(stages: Listing) -> Listing:
    return [_plain(stage) for stage in stages]


def _plain(stage: Stage | Opening) -> Stage | Opening:
    if isinstance(stage, AttendStage) and stage.fp8_scales:
        return replace(stage, fp8_scales=None)
    if isinstance(stage, LatentStage) and stage.fp8_scale:
        return replace(stage, fp8_scale=None)
    return stage


def _cached(graph: Graph) -> Iterator[_Cached]:
    for operation in (*graph.operations, *graph.draft):
        if isinstance(operation, Attention):
            for value, given in zip((operation.key, operation.value), operation.given_scales, strict=True):
                yield _Cached(operation.output, value, given)
        elif isinstance(operation, LatentAttention):
            yield _Cached(operation.output, operation.cached, operation.cache_scale)
