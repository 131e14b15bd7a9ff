"""--dry-run: what a compile would read, decide and need, worked out from shapes alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from qcompile import _fitting, _names, _pipeline, _report, _staging, _targets
from qcompile._checkpoint import Checkpoint, collector_paused
from qcompile._errors import CompileError
from qcompile._matrix import Matrix
from qcompile._progress import size_text
from qcompile._stages import EmbedStage, ExpertsStage, Opening, ProjectStage, Stage
from qcompile._weights import Stored
from qrun._split import Split

UNCHECKED = "Weights were not read. A build checks them for NaN, and widens any f16 that their ranges do not fit."
UNFETCHED = "Zero points, code tables and input orders were not fetched, so a build's kernels may differ a little."


@collector_paused()
def survey(model: str | PathLike[str], options: _pipeline.Options, context: int | None = None) -> dict[str, Any]:
    checkpoint = _pipeline.read(model, options, dry_run=True)
    graph = checkpoint.graph
    if context and context > graph.context:
        raise CompileError(
            f"--max-model-len {context} is more than the context of {checkpoint.name}. "
            f"Use {graph.context} or less, or stretch the rope with --hf-overrides."
        )
    output = options.output or _pipeline.default_output(checkpoint.name, options.targets)
    _staging.check_output(output)
    facts = _report.model(checkpoint, options.targets)
    return facts | {
        "notes": [*facts["notes"], UNCHECKED, *[UNFETCHED] * any(map(_tables_unread, checkpoint.stored.values()))],
        "output": str(output),
        "tensors": _tensors(checkpoint),
        "targets": {each: _target(checkpoint, each, options, context or graph.context) for each in options.targets},
    }


def _tensors(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        matrix.name: {
            "shape": [matrix.rows, matrix.columns],
            "format": checkpoint.stored[matrix.name].format,
            "encoding": str(matrix.encoding),
            "act_order": None if _order_unread(checkpoint.stored[matrix.name]) else matrix.order is not None,
            "source_bytes": checkpoint.stored[matrix.name].size,
            "stored_as": {t.name: {"dtype": t.dtype, "shape": t.shape} for t in checkpoint.stored[matrix.name].tensors},
        }
        for matrix in _report.matrices(checkpoint.graph)
    }


def _tables_unread(stored: Stored) -> bool:
    return len(stored.tensors) > 1 and any(tensor.file.fetch for tensor in stored.tensors)


def _order_unread(stored: Stored) -> bool:
    return any(tensor.file.fetch and tensor.name.endswith("g_idx") for tensor in stored.tensors)


def _target(checkpoint: Checkpoint, target: str, options: _pipeline.Options, context: int) -> dict[str, Any]:
    vision = checkpoint.graph.tower.settings if checkpoint.graph.tower else None

    def divided(split: Split) -> list[dict[str, int]]:
        return _fitting.memory(
            _pipeline.program_for(checkpoint, target, replace(options, split=split)), context, vision
        )

    program = _pipeline.program_for(checkpoint, target, options)
    facts, ranks = _report.target(program), _fitting.memory(program, context, vision)
    padding = {}
    for stage in program.ranks[0].stages:
        for matrix in _tiled(stage):
            shape, padded = (matrix.rows, matrix.columns), _targets.padded_shape(matrix, program.target)
            if padded != shape:
                padding[_short(matrix.name)] = {"shape": shape, "padded": padded}
    fullest = max(ranks, key=lambda sizes: sizes["total_bytes"])
    memory = {"context": context, **fullest, "ranks": ranks}
    return facts | {"padding": padding, "memory": memory, "cards": _fitting.by_card(target, ranks, divided)}


def _tiled(stage: Stage | Opening) -> list[Matrix]:
    """The matrices that a stage cuts into tiles. One expert stands for its bank."""
    match stage:
        case EmbedStage():
            return [stage.table]
        case ProjectStage():
            return [stage.weight]
        case ExpertsStage():
            return [replace(bank.weight, rows=bank.rows) for bank in stage.first + stage.down]
    return []


def _short(name: str) -> str:
    """A fused matrix's name, with the path that its parts share given once."""
    return re.sub(r"(?<=[+*])[^+*]*\.", "", name)


def describe(facts: dict[str, Any]) -> str:
    return "\n".join(_lines(facts))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{facts['name']}: {facts['architecture']}, {facts['parameters']:,} parameters, "
        f"a context of {facts['context']:,} tokens"
    )
    yield "\nMatrices"
    yield from _table(
        [name, _shape(t["shape"]), t["format"], t["encoding"] + ", act-order" * bool(t["act_order"])]
        for name, t in facts["tensors"].items()
    )
    if facts["ignored_tensors"]:
        yield "\nIgnored tensors"
        yield from _table([name, reason] for name, reason in facts["ignored_tensors"].items())
    for name, target in facts["targets"].items():
        yield f"\nTypes on {name}"
        yield from _table([each["what"], each["dtype"], each["reason"]] for each in target["dtypes"])
        yield f"\nPadding on {name}" + ("" if target["padding"] else ": none")
        yield from _table(
            [key, f"{_shape(p['shape'])} to {_shape(p['padded'])}"] for key, p in target["padding"].items()
        )
        yield from _memory_lines(facts, name)
    yield ""
    yield from (f"Note: {note}" for note in facts["notes"])
    yield from (f"Note: {name}: {note}" for name, target in facts["targets"].items() for note in target["notes"])
    yield f"Nothing was written. Without --dry-run, the artifact goes to {facts['output']}."


def _memory_lines(facts: dict[str, Any], name: str) -> Iterator[str]:
    target = facts["targets"][name]
    memory, ranks = target["memory"], target["memory"]["ranks"]
    whose = f" on the fullest of {len(ranks)} ranks" if ranks[1:] else ""
    total = size_text(memory["total_bytes"])
    yield f"\nMemory on {name}, for one sequence of {memory['context']:,} tokens: {total}{whose}"
    ratio = target["weight_bytes"] / sum(each["source_bytes"] for each in facts["formats"])
    together = "; all ranks together have" if ranks[1:] else ","
    yield f"  weights  {size_text(memory['weight_bytes'])}{together} {ratio:.2f}x the checkpoint's matrices"
    for each in facts["formats"]:
        if each["packed_ratio"][name] > _report.WIDENED:
            yield f"           {each['format']} as {each['encoding']} takes {each['packed_ratio'][name]:.2f}x its bytes"
    if tower := target["tower_weight_bytes"]:
        yield f"           {size_text(tower)} is the vision tower's, which --text-only leaves out with its buffers"
    if draft := target["draft_weight_bytes"]:
        yield f"           qrun --speculate mtp adds {size_text(draft)} for the multi-token head"
    yield f"  buffers  {size_text(memory['buffer_bytes'])}"
    yield f"  cache    {size_text(memory['cache_bytes'])}, and as much for each further sequence"
    if ranks[1:]:
        yield f"  ranks    {', '.join(size_text(rank['total_bytes']) for rank in ranks)}"
    yield from (f"  {_fitting.describe(card)}" for card in target["cards"])


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _table(rows: Iterator[list[str]]) -> Iterator[str]:
    merged = _names.folded(rows)
    widths = [min(max(map(len, column)), 56) for column in zip(*merged, strict=True)]
    for row in merged:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
