"""The stages that work on one row at a time."""

from qcompile._errors import CompileError
from qcompile._stages import CapStage, CopyStage, EmbedStage, GateStage, NormAddStage, NormStage, PermuteStage
from qcompile._targets.cpu.program import Program, count, pitch, row_runs
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cpu.layout import Layout
from qrun._plan import Extent

_CAP_RUN = 8192  # logits in one task


def embed(program: Program, stage: EmbedStage) -> None:
    output, table, layout = stage.output, stage.table, Layout(stage.table.encoding)
    program.launch(
        program.library.embed(layout),
        [row_runs(output)],
        *(program.edge(output), program.matrix(table), step_input("tokens")),
        *(count(output), table.columns, pitch(output.width), layout.panel_bytes(table.columns)),
        *(stage.first or 0, table.rows, float(stage.scale)),
    )


def norm(program: Program, stage: NormStage) -> None:
    _norm(program, "norm", stage, stage.picks or "output_rows" * (stage.output.rows != stage.source.rows))


def norm_add(program: Program, stage: NormAddStage) -> None:
    assert stage.output.rows == stage.source.rows
    _norm(program, program.library.use("norm_add"), stage)


def _norm(program: Program, kernel: str, stage: NormStage | NormAddStage, picks: str = "") -> None:
    output, scaling = stage.output, stage.scaling
    if len(scaling.weight) != output.width:
        raise CompileError("The cpu target norms whole rows and attention heads, but not other slices.")
    picked = step_input(picks) if picks else NULL
    program.launch(
        kernel,
        [row_runs(output)],
        *(program.edge(output), program.edge(stage.source), program.vector("norm", scaling.weight), picked),
        *(count(output), output.width, pitch(output.width), float(scaling.epsilon)),
    )


def cap(program: Program, stage: CapStage) -> None:
    output = stage.output
    program.launch(
        program.library.use("cap"),
        [Extent(-(-output.width // _CAP_RUN)), Extent(by=output.rows)],
        *(program.edge(output), output.width, pitch(output.width), _CAP_RUN, float(stage.cap)),
    )


def permute(program: Program, stage: PermuteStage) -> None:
    output, order = stage.output, program.weights.table("order", stage.order.astype("<i4"))
    program.launch(
        program.library.use("permute"),
        [row_runs(output)],
        *(program.edge(output), program.edge(stage.source), order, count(output), output.width, pitch(output.width)),
        pitch(stage.source.width),
    )


def gate(program: Program, stage: GateStage) -> None:
    output, source = stage.output, stage.source
    program.launch(
        program.library.use("gate"),
        [row_runs(output)],
        *(program.edge(output), program.edge(source), program.activation(stage.activation)),
        *(count(output), 1, output.width, pitch(output.width), pitch(source.width)),
    )


def copy(program: Program, stage: CopyStage) -> None:
    output, source = stage.output, stage.source or stage.output
    program.launch(
        program.library.use("copy_columns"),
        [row_runs(output)],
        *(program.edge(output, stage.column), program.edge(source) if stage.source else NULL),
        *(count(output), source.width, pitch(output.width), pitch(source.width)),
    )
