"""Add to a rank's stages the traffic that makes the ranks compute the whole model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from qcompile._stages import (
    SAMPLED,
    CapStage,
    CollectiveStage,
    CopyStage,
    Edge,
    EmbedStage,
    ExpertsStage,
    NormAddStage,
    ProjectStage,
    Stage,
)
from qrun._split import Split


def connect(stages: Sequence[Stage], rank: int, split: Split, residual: Edge, tokens: Sequence[range]) -> list[Stage]:
    """`tokens` has the part of the vocabulary that each rank of a group holds."""
    group, connected = split.group(rank), list[Stage]()
    if group[0] > 0:
        connected.append(CollectiveStage(residual, "receive", (rank - split.tp,)))
    for stage in stages:
        connected += _in_group(stage, rank, group, tokens) if split.tp > 1 else [stage]
    if split.sampler not in group:
        connected.append(CollectiveStage(residual, "send", (rank + split.tp,)))
    # The next step may be queued before the host has these tokens, so the ranks that embed them need their own copy.
    embedders = [each for each in split.group(0) if each != split.sampler]
    if rank == split.sampler:
        connected += [CollectiveStage(SAMPLED, "send", (each,)) for each in embedders]
    elif rank in embedders:
        connected.append(CollectiveStage(SAMPLED, "receive", (split.sampler,)))
    return connected


def _in_group(stage: Stage, rank: int, group: range, tokens: Sequence[range]) -> Iterator[Stage]:
    """Only the first rank adds its update to the residual. The others overwrite theirs, so a sum is the new one."""
    first, total = rank == group[0], CollectiveStage(stage.output, "sum", tuple(group))
    match stage:
        case EmbedStage():
            yield from (replace(stage, first=tokens[group.index(rank)].start), total)
        case ProjectStage(epilogue="add"):
            yield from (stage if first else replace(stage, epilogue="store"), total)
        case ExpertsStage():
            if not first:
                yield CopyStage(stage.output, None)
            yield from (stage, total)
        case NormAddStage():
            yield from (replace(total, output=stage.source), stage)
        case ProjectStage(output=Edge(role="logits")):
            yield from _head(stage, rank, group, tokens)
        case CapStage():
            if first:
                yield replace(stage, output=_logits(tokens))
        case _:
            yield stage


def _head(stage: ProjectStage, rank: int, group: range, tokens: Sequence[range]) -> Iterator[Stage]:
    if rank != group[0]:
        own = replace(stage.output, role="some_logits")
        yield from (replace(stage, output=own), CollectiveStage(own, "send", (group[0],)))
        return
    yield replace(stage, output=_logits(tokens))
    others = [Edge(f"logits_of_{index}", len(part), rows="outputs") for index, part in enumerate(tokens) if index]
    yield from (CollectiveStage(edge, "receive", (peer,)) for edge, peer in zip(others, group[1:], strict=True))
    yield from (CopyStage(_logits(tokens), edge, part.start) for edge, part in zip(others, tokens[1:], strict=True))


def _logits(tokens: Sequence[range]) -> Edge:
    return Edge("logits", tokens[-1].stop, rows="outputs")
