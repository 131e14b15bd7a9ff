"""report.json: what the compiler found and decided, for people and for benchmarks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qcompile._checkpoint import Checkpoint
from qcompile._graph import Embed, Graph, Linear
from qcompile._matrix import Matrix
from qcompile._program import Program
from qcompile._stages import EmbedStage, ProjectStage
from qrun._plan import Plan
from qrun._self_test import Answers

if TYPE_CHECKING:
    from qcompile._reference import Reference

_NEAR_CHANCE = 0.8  # of log(vocabulary); trained models score under half of it
_BLUNT_TOLERANCE = 0.5  # unrelated logits are about 1.4 apart


def report(
    checkpoint: Checkpoint,
    reference: "Reference",
    answers: Answers,
    programs: Sequence[Program],
    plans: Mapping[str, Plan],
) -> dict[str, Any]:
    graph, vocabulary = checkpoint.graph, reference.logits.shape[1]
    encodings: Counter[str] = Counter()
    for matrix in _matrices(graph):
        encodings[str(matrix.encoding)] += matrix.rows * matrix.columns
    return {
        "name": checkpoint.name,
        "architecture": graph.architecture,
        "context": graph.context,
        "vocabulary": vocabulary,
        "parameters": encodings.total(),
        "encodings": dict(encodings.most_common()),
        "declared_dtype": checkpoint.dtype,
        "ignored_tensors": checkpoint.ignored,
        "notes": checkpoint.notes,
        "warnings": _warnings(reference, answers, programs),
        "reference": {
            "tokens": len(reference.tokens),
            "loss": round(reference.loss, 3) if math.isfinite(reference.loss) else None,
            "chance_loss": round(math.log(vocabulary), 3),
        },
        "targets": {program.target: _target(program, plans[program.target], answers) for program in programs},
    }


def _matrices(graph: Graph) -> list[Matrix]:
    used = (
        op.table if isinstance(op, Embed) else op.weight for op in graph.operations if isinstance(op, Embed | Linear)
    )
    return list(dict.fromkeys(used))


def _target(program: Program, plan: Plan, answers: Answers) -> dict[str, Any]:
    sizes = {name: packed.size for name, packed in program.lowered.weights.items()}
    multiplied = {stage.weight.name for stage in program.stages if isinstance(stage, ProjectStage)}
    looked_up = {stage.table.name for stage in program.stages if isinstance(stage, EmbedStage)} - multiplied
    limits = answers.limits(program.target)
    return {
        "weight_bytes": sum(sizes.values()),
        "weight_bytes_per_token": sum(size for name, size in sizes.items() if name not in looked_up),
        "cache_bytes_per_token": sum(sum(group.page_bytes) // group.page_tokens for group in plan.caches.values()),
        "kernels": len(plan.kernels),
        "dtypes": [{"what": c.what, "dtype": c.dtype, "reason": c.reason} for c in program.dtypes.choices],
        "notes": list(program.lowered.notes),
        "self_test": {"median_limit": round(limits.median, 4), "position_limit": round(limits.position, 4)},
    }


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
            f"{program.target}: {choice.what}: using {choice.dtype} despite --dtype fp16, because {choice.reason}."
            for choice in program.dtypes.choices
            if choice.repaired
        ]
        if answers.limits(program.target).median > _BLUNT_TOLERANCE:
            warnings.append(
                f"{program.target}: rounding alone moves this model's logits a long way, "
                "so expect poor answers, and a self-test that catches only gross faults."
            )
    return warnings
