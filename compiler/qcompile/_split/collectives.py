"""Add to a rank's stages the traffic that makes the ranks compute the whole model."""

from collections.abc import Iterator, Mapping, Sequence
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
from qrun._plan import DRAFT, EMBEDDINGS, TEXT, VISION
from qrun._split import Split


def connect(
    programs: Mapping[str, Sequence[Stage]], rank: int, split: Split, residual: Edge, tokens: Sequence[range]
) -> dict[str, list[Stage]]:
    """`tokens` has the part of the vocabulary that each rank of a group holds."""
    group, last = split.group(rank), split.group(split.sampler)
    connected = {name: list(stages) for name, stages in programs.items()}
    if split.tp > 1:
        for name, stages in programs.items():
            connected[name] = [each for stage in stages for each in _in_group(stage, rank, group, tokens)]
    if group[0] > 0:
        connected[TEXT].insert(0, CollectiveStage(residual, "receive", (rank - split.tp,)))
    if group != last:
        connected[TEXT].append(CollectiveStage(residual, "send", (rank + split.tp,)))
    drafters = set(last) if DRAFT in programs else set()
    for name in connected.keys() - {VISION}:
        connected[name] += _sampled(rank, split.sampler, drafters | set(split.group(0) if name == TEXT else ()))
    return connected


def _sampled(rank: int, sampler: int, embedders: set[int]) -> list[Stage]:
    """The next step may be queued before the host has its tokens, so the ranks that embed them need their own copy."""
    if rank == sampler:
        return [CollectiveStage(SAMPLED, "send", (each,)) for each in sorted(embedders - {sampler})]
    return [CollectiveStage(SAMPLED, "receive", (sampler,))] if rank in embedders else []


def _in_group(stage: Stage, rank: int, group: range, tokens: Sequence[range]) -> Iterator[Stage]:
    """Only the first rank adds its update to the residual. The others overwrite theirs, so a sum is the new one."""
    first, total = rank == group[0], CollectiveStage(stage.output, "sum", tuple(group))
    match stage:
        case EmbedStage():
            yield from (replace(stage, first=tokens[group.index(rank)].start), total)
        case ProjectStage(partial=True) if stage.epilogue == "add" or stage.output.role == EMBEDDINGS:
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
