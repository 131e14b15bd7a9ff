"""A mixture of experts: route, sort the choices by expert, project twice, and add up each token's results."""

from typing import NamedTuple

import numpy as np

from qcompile._stages import Bank, Edge, ExpertsStage
from qcompile._targets.cpu.program import Program, count, pitch, row_runs
from qcompile._targets.cpu.projection import Project, operand
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cpu.layout import PANEL, Layout
from qcompile_kernels.cpu.library import EPILOGUES
from qrun._plan import REPLAY_ROWS, Argument, Buffer, Extent, Router

_CHOICE_BYTES, _RUN_BYTES = 12, 12  # of the structs in route.h and experts.h


class _Sorted(NamedTuple):
    choices: Argument
    runs: Argument
    tokens: Argument


class _Rows(NamedTuple):
    """Activations with a row for each token, or for each of the sorted choices."""

    edge: Edge
    width: int
    times: int  # rows in each of the edge's own
    by_token: bool = False


def mix(program: Program, stage: ExpertsStage) -> None:
    output, chosen, width = stage.output, stage.routing.chosen, stage.inner.width
    order = _sort(program, stage, _route(program, stage))
    source = _Rows(stage.source, stage.source.width, 1, by_token=True)
    inner, results = _choice_rows(stage, "inner", width), _choice_rows(stage, "results", output.width)
    fused = stage.first[0].epilogue == "gate"
    projected = inner if fused else _choice_rows(stage, "gate_up", 2 * width)
    for bank in stage.first:
        _project(program, stage, order, bank, projected, source)
    if not fused:
        program.launch(
            program.library.use("gate"),
            [row_runs(output)],
            *(program.edge(inner.edge), program.edge(projected.edge), program.activation(stage.activation)),
            *(count(output), chosen, width, pitch(width), pitch(projected.width)),
        )
    program.forget_rounding(inner.edge)
    for bank in stage.down:
        _project(program, stage, order, bank, results, inner)
    program.launch(
        program.library.use("combine"),
        [row_runs(output)],
        *(program.edge(output), program.edge(results.edge)),
        NULL if stage.shared is None else program.edge(stage.shared),
        program.edge(stage.logits, stage.count) if stage.shared_gated else NULL,
        *(order.choices, count(output), chosen, output.width, pitch(output.width), pitch(stage.logits.width)),
    )


def _choice_rows(stage: ExpertsStage, role: str, width: int) -> _Rows:
    """To kernels that know nothing of experts, these look like one long row for each token."""
    chosen = stage.routing.chosen
    return _Rows(Edge(f"experts.{role}.{chosen}x{width}", chosen * pitch(width)), width, chosen)


def _route(program: Program, stage: ExpertsStage) -> Argument:
    routing, logits, logits_pitch = stage.routing, stage.logits, pitch(stage.logits.width)
    assert 0 < routing.chosen <= stage.count // routing.groups * routing.kept_groups
    choices = program.buffer(f"experts.choices.{routing.chosen}", Buffer(_CHOICE_BYTES * routing.chosen, "tokens"))
    replaying, replay = program.router(Router(stage.count, routing.chosen))
    program.launch(
        program.library.use("route"),
        [row_runs(logits)],
        *(choices, program.buffer(f"experts.scores.{logits_pitch}", Buffer(3 * 4 * logits_pitch, "tokens"))),
        *(program.edge(logits), program.vector("bias", routing.bias)),
        *(replaying, step_input("positions"), replay),
        *(count(logits), stage.count, routing.chosen, logits_pitch, routing.score == "softmax", routing.normalize),
        *(routing.groups, routing.kept_groups, routing.group_best, REPLAY_ROWS, program.replay_pitch),
        float(routing.scale),
    )
    return choices


def _sort(program: Program, stage: ExpertsStage, choices: Argument) -> _Sorted:
    chosen, experts = stage.routing.chosen, stage.count
    runs = program.buffer(f"experts.runs.{experts}", Buffer(_RUN_BYTES, experts + 1))
    tokens = program.buffer(f"experts.tokens.{chosen}", Buffer(4 * chosen, "tokens"))
    next_rows = program.buffer(f"experts.next_rows.{experts}", Buffer(4, pitch(experts)))
    arguments = (runs, tokens, next_rows, choices, count(stage.output), chosen, experts)
    program.launch(program.library.use("sort_choices"), [], *arguments)
    return _Sorted(choices, runs, tokens)


def _project(program: Program, stage: ExpertsStage, order: _Sorted, bank: Bank, output: _Rows, source: _Rows) -> None:
    weight, layout, chosen = bank.weight, Layout(bank.weight.encoding), stage.routing.chosen
    in_bank = np.full(stage.count, -1, "<i4")
    in_bank[list(bank.experts)] = range(len(bank.experts))
    places = program.weights.table("places", in_bank)
    if bank.orders is not None:
        permuted = _choice_rows(stage, "permuted" if source.by_token else "permuted_inner", source.width)
        program.launch(
            program.library.use("permute_choices"),
            [row_runs(permuted.edge), Extent(chosen)],
            *(program.edge(permuted.edge), program.edge(source.edge), order.choices, places),
            program.weights.table("order", bank.orders.astype("<i4").ravel()),
            *(count(permuted.edge), chosen, source.width, pitch(source.width), source.by_token),
        )
        program.forget_rounding(permuted.edge)
        source = permuted
    rows, row_bytes = operand(program, source.edge, layout)
    gated = bank.epilogue == "gate"
    first = Project(
        output=program.edge(output.edge, bank.column),
        source=rows,
        picked=order.tokens if source.by_token else NULL,
        weight=program.matrix(weight),
        bias=program.vector("bias", bank.bias),
        activation=program.activation(stage.activation) if gated else NULL,
        rows=NULL,  # each expert has its own
        epilogue=EPILOGUES.index(bank.epilogue),
        output_width=output.width if gated else bank.rows,
        output_pitch=pitch(output.width),
        source_bytes=row_bytes // source.times,
        blocks=layout.blocks(weight.columns),
        panel_bytes=layout.panel_bytes(weight.columns),
    )
    panels = -(-bank.rows // PANEL)
    tasks = chosen * panels  # with one token, a task is one panel
    kernel = program.library.project(layout, "project_experts")
    program.launch(kernel, [Extent(tasks)], *first, order.runs, places, panels, bank.stride // PANEL, tasks)
