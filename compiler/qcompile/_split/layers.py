"""Where a model is cut into the stages of a pipeline. Here they are called parts, since a stage is a fused kernel."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from qcompile._errors import CompileError
from qcompile._stages import AttendStage, DeltaStage, LatentStage, Stage, matrices_in


def by_layer(stages: Sequence[Stage]) -> list[Sequence[Stage]]:
    """The embedding goes with the first layer, and the head with the last."""
    starts, block = [], 0
    for index, stage in enumerate(stages):
        if isinstance(stage, AttendStage | LatentStage | DeltaStage):
            starts.append(block)
        elif stage.output.role == "residual":
            block = index + 1
    return [stages[start:stop] for start, stop in pairwise([0, *starts[1:], len(stages)])]


def divide(layers: Sequence[Sequence[Stage]], parts: int) -> list[range]:
    """Runs of layers, of which the heaviest has as few bytes of weights as can be."""
    if parts > len(layers):
        raise CompileError(f"--pp {parts} needs a layer for each rank, and this model has {len(layers)}. Use --tp.")
    sizes = [sum(matrix.code_bytes for stage in layer for matrix in matrices_in(stage)) for layer in layers]

    def starts(limit: int) -> list[int]:
        found, held = [0], 0
        for layer, size in enumerate(sizes):
            if layer and (held + size > limit or len(sizes) - layer <= parts - len(found)):
                found.append(layer)
                held = 0
            held += size
        return found

    limit = bisect_left(range(sum(sizes)), True, lo=max(sizes), key=lambda limit: len(starts(limit)) <= parts)
    return [range(start, stop) for start, stop in pairwise([*starts(limit), len(sizes)])]
