"""report.json: what the compiler found and decided, for people and for benchmarks."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from qcompile import _fp8_cache, _names
from qcompile._checkpoint import Checkpoint
from qcompile._graph import Graph, LatentAttention, Operation, matrices_of
from qcompile._matrix import Matrix
from qcompile._program import Program, Rank
from qcompile._stages import EmbedStage, ExpertsStage, ProjectStage, Stage, by_program
from qcompile._targets import packed_size
from qcompile_kernels.encoding import Encoding
from qrun._plan import DRAFT, DRAFT_NEXT, TEXT, VISION, Plan
from qrun._self_test import Answers

if TYPE_CHECKING:
    from qcompile._reference import Reference

WIDENED = 1.15  # a format that grows by more than this is pointed out
MAX_IGNORED = 2000  # entries, which is enough to name each tensor of a vision tower or a drafting layer
_NEAR_CHANCE = 0.8  # of log(vocabulary); trained models score under half of it
_BLUNT_TOLERANCE = 0.5  # unrelated logits are about 1.4 apart


def report(
    checkpoint: Checkpoint, reference: "Reference", answers: Answers, programs: Sequence[Program]
) -> dict[str, Any]:
    targets = {}
    for program in programs:
        limits = answers.limits(program.target)
        tolerances = {"median_limit": round(limits.median, 4), "position_limit": round(limits.position, 4)}
        targets[program.target] = target(program) | {"self_test": tolerances}
    return model(checkpoint, list(targets)) | {
        "warnings": _warnings(reference, answers, programs) + _fp8_cache.warnings(checkpoint.graph, reference.peaks),
        "reference": {
            "tokens": len(reference.tokens),
            "loss": round(reference.loss, 3) if math.isfinite(reference.loss) else None,
            "chance_loss": round(math.log(reference.logits.shape[1]), 3),
        },
        "targets": targets,
    }


def model(checkpoint: Checkpoint, targets: Sequence[str]) -> dict[str, Any]:
    """The part that needs only shapes."""
    graph = checkpoint.graph
    listed = matrices(graph)
    encodings: Counter[str] = Counter()
    for matrix in listed:
        encodings[str(matrix.encoding)] += matrix.rows * matrix.columns
    return {
        "name": checkpoint.name,
        "architecture": graph.architecture,
        "context": graph.context,
        "vocabulary": graph.operations[-1].output.width,
        "parameters": encodings.total(),
        "encodings": dict(encodings.most_common()),
        "tower": _tower(graph),
        "draft": {"parameters": _parameters(graph.draft, graph.operations)} if graph.draft else None,
        "formats": _formats(checkpoint, listed, targets),
        "declared_dtype": checkpoint.dtype,
        "ignored_count": len(checkpoint.ignored),
        "ignored_tensors": _ignored(checkpoint.ignored),
        "notes": checkpoint.notes,
    }


def _tower(graph: Graph) -> dict[str, int] | None:
    if not graph.tower:
        return None
    operations, settings = graph.tower.operations, graph.tower.settings
    side = settings.patch * settings.merge
    return {
        "parameters": _parameters(operations, graph.operations),
        "token_pixels": side,
        "most_image_tokens": (settings.side**2 or settings.most_pixels) // side**2,
    }


def _parameters(operations: Sequence[Operation], text: Sequence[Operation]) -> int:
    """Those that are not the text's too."""
    shared = _stored(text)
    return sum(matrix.rows * matrix.columns for name, matrix in _stored(operations).items() if name not in shared)


def _formats(checkpoint: Checkpoint, listed: Sequence[Matrix], targets: Sequence[str]) -> list[dict[str, Any]]:
    """What each stored format becomes, and how much it grows. Each matrix is padded as if it were not fused."""
    groups: dict[tuple[str, str], list[Matrix]] = defaultdict(list)
    for matrix in listed:
        if stored := checkpoint.stored.get(matrix.name):
            groups[stored.format, str(matrix.encoding)].append(matrix)
    rows = []
    for (name, encoding), group in groups.items():
        size = sum(checkpoint.stored[matrix.name].size for matrix in group)
        ratios = {each: round(_packed_bytes(group, each) / size, 3) for each in targets}
        rows.append(
            {"format": name, "encoding": encoding, "matrices": len(group), "source_bytes": size, "packed_ratio": ratios}
        )
    return rows


def _packed_bytes(group: Sequence[Matrix], target: str) -> int:
    """Thousands of experts have the same size, which is worked out once."""
    alike: dict[tuple[Encoding, int, int], list[Matrix]] = defaultdict(list)
    for matrix in group:
        alike[matrix.encoding, matrix.rows, matrix.columns].append(matrix)
    return sum(len(same) * packed_size(same[0], target) for same in alike.values())


def _ignored(reasons: Mapping[str, str]) -> dict[str, str]:
    """A mixture of experts may leave out a scale for each of 70,000 modules."""
    if len(reasons) <= MAX_IGNORED:
        return dict(reasons)
    rows = _names.folded([name, reason] for name, reason in reasons.items())
    return {name: reason for name, reason in rows[:MAX_IGNORED]}


def matrices(graph: Graph) -> list[Matrix]:
    """As the checkpoint divides them, but in the encodings that they are packed from."""
    return list(_stored(operation for operations in graph.programs.values() for operation in operations).values())


def _stored(operations: Iterable[Operation]) -> dict[str, Matrix]:
    found: dict[str, Matrix] = {}
    for operation in operations:
        for matrix in matrices_of(operation):
            stored, encoding = matrix.parent or matrix, matrix.encoding
            if isinstance(operation, LatentAttention):
                encoding = Encoding.dense("f16")  # or bf16: each target's types say which
            found.setdefault(stored.name, stored if encoding == stored.encoding else replace(stored, encoding=encoding))
    return found


def _shares_read(stages: Sequence[Stage]) -> dict[str, float]:
    """For each matrix that one token does not read whole, how much of it that token reads."""
    shares = {stage.table.name: 0.0 for stage in stages if isinstance(stage, EmbedStage)}
    for stage in stages:
        if isinstance(stage, ProjectStage):
            shares.pop(stage.weight.name, None)
        elif isinstance(stage, ExpertsStage):
            shares |= {bank.weight.name: stage.routing.chosen / stage.count for bank in stage.first + stage.down}
    return shares


def target(program: Program) -> dict[str, Any]:
    """Bytes are those of all the ranks together. A split program also lists each one's."""
    plans = [rank.plan() for rank in program.ranks]
    ranks = [_bytes(rank, plan) for rank, plan in zip(program.ranks, plans, strict=True)]
    facts = {
        **{key: sum(rank[key] for rank in ranks) for key in ranks[0]},
        "window": max(group.window for plan in plans for group in plan.caches.values()),
        "kernels": len({name for plan in plans for name in plan.kernels}),
        "dtypes": [{"what": c.what, "dtype": c.dtype, "reason": c.reason} for c in program.dtypes.choices],
        "notes": list(dict.fromkeys(note for rank in program.ranks for note in rank.lowered.notes)),
        "tuning": program.tuner.report(),
    }
    return facts | ({"split": program.split._asdict(), "ranks": ranks} if ranks[1:] else {})


def _bytes(rank: Rank, plan: Plan) -> dict[str, int]:
    """What a token costs leaves out the tower and the draft."""
    weights, shares = rank.lowered.weights, _shares_read(by_program(rank.stages)[TEXT])

    def held_for(*programs: str) -> int:
        return sum(packed.size for packed in weights.values() if packed.program in programs)

    read = sum(packed.size * shares.get(name, 1) for name, packed in weights.items() if packed.program == TEXT)
    text, draft = _cache_bytes(plan)
    window = plan.caches.get("window")
    return {
        "weight_bytes": sum(packed.size for packed in weights.values()),
        "weight_bytes_per_token": round(read),
        "cache_bytes_per_token": text,
        "fp8_cache_bytes_per_token": _cache_bytes(rank.fp8.plan())[0] if rank.fp8 else 0,
        "window_bytes_per_token": sum(window.page_bytes) // window.page_tokens if window else 0,
        "state_bytes": sum(plan.state_bytes),
        "tower_weight_bytes": held_for(VISION),
        "draft_weight_bytes": held_for(DRAFT, DRAFT_NEXT),
        "draft_cache_bytes_per_token": draft,
    }


def _cache_bytes(plan: Plan) -> tuple[int, int]:
    """For each token: the text's, and the draft's."""
    group = plan.caches["kv"]
    draft = group.page_bytes[-1] if DRAFT in plan.programs else 0
    return (sum(group.page_bytes) - draft) // group.page_tokens, draft // group.page_tokens


def tuning_warnings(program: Program) -> list[str]:
    return [f"{program.target}: {warning}" for warning in program.tuner.warnings]


def _warnings(reference: "Reference", answers: Answers, programs: Sequence[Program]) -> list[str]:
    warnings = []
    chance = math.log(reference.logits.shape[1])
    if reference.loss > _NEAR_CHANCE * chance:
        warnings.append(
            f"The model's loss on plain English is {reference.loss:.1f}, and guessing scores {chance:.1f}. "
            "Unless it is untrained, its weights or tokenizer are damaged or misread: expect gibberish."
        )
    for program in programs:
        warnings += [
            f"{program.target}: {choice.what}: using {choice.dtype} despite "
            f"--dtype {'bf16' if choice.dtype == 'f16' else 'fp16'}, because {choice.reason}."
            for choice in program.dtypes.choices
            if choice.repaired
        ]
        warnings += tuning_warnings(program)
        if answers.limits(program.target).median > _BLUNT_TOLERANCE:
            warnings.append(
                f"{program.target}: rounding alone moves this model's logits a long way, "
                "so expect poor answers, and a self-test that catches only gross faults."
            )
    return warnings
