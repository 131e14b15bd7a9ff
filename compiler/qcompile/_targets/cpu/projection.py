"""Projections, and the rounding of their activations."""

from typing import NamedTuple

from qcompile._stages import TOWER_ROWS, Edge, ProjectStage
from qcompile._targets.cpu.program import Program, count, pitch, row_runs
from qcompile._targets.draft import NULL, Question
from qcompile_kernels.cpu.layout import PANEL, Layout
from qcompile_kernels.cpu.library import EPILOGUES, rounded_bytes
from qcompile_kernels.cpu.schedule import DECODE_TOKENS, PREFILL_TOKENS, Reading, Run, Scheduling
from qrun._plan import Argument, Buffer, Extent


class Project(NamedTuple):
    """The struct of project.h."""

    output: Argument
    source: Argument
    picked: Argument
    weight: Argument
    bias: Argument
    activation: Argument
    rows: Argument
    epilogue: int
    output_width: int
    output_pitch: int
    source_bytes: int
    blocks: int
    panel_bytes: int
    prefetch: int = Reading().prefetch
    abreast: int = 1
    run: int = Run().tokens
    panels: int = 0
    threads: Argument = Argument("count", "processors")


def project(program: Program, stage: ProjectStage) -> None:
    output, weight, layout = stage.output, stage.weight, Layout(stage.weight.encoding)
    source, source_bytes = operand(program, stage.source, layout)
    gated = stage.epilogue == "gate"
    reading, run = _schedule(program, stage)
    arguments = Project(
        output=program.edge(output, stage.column),
        source=source,
        picked=NULL,
        weight=program.matrix(weight),
        bias=program.vector("bias", stage.bias),
        activation=program.activation(stage.activation) if gated else NULL,
        rows=count(output),
        epilogue=EPILOGUES.index(stage.epilogue),
        output_width=output.width if gated else weight.rows,
        output_pitch=pitch(output.width),
        source_bytes=source_bytes,
        blocks=layout.blocks(weight.columns),
        panel_bytes=layout.panel_bytes(weight.columns),
        prefetch=reading.prefetch,
        abreast=reading.abreast,
        run=run.tokens,
        panels=-(-weight.rows // PANEL),
    )
    grid = [Extent(arguments.panels), Extent(by=output.rows, per=run.tokens)]
    program.launch(program.library.project(layout), grid, *arguments)


def _schedule(program: Program, stage: ProjectStage) -> tuple[Reading, Run]:
    """One launch serves steps of every size, so it takes both answers. The head seldom has a run's worth of rows."""
    problem = Scheduling(stage.weight.rows, stage.weight.columns, stage.weight.encoding)
    reading = Reading() if stage.output.rows in TOWER_ROWS else program.choose(Question(problem, DECODE_TOKENS), stage)
    if stage.output.rows == "outputs":
        return reading, Run()
    return reading, program.choose(Question(problem, PREFILL_TOKENS), stage)


def operand(program: Program, edge: Edge, layout: Layout) -> tuple[Argument, int]:
    """The edge in the form that this layout multiplies, and the bytes from one row to the next."""
    if layout.rounds:
        return _round(program, edge, layout), rounded_bytes(layout, edge.width)
    if layout.encoding.quantized:
        program.unrounded.add("FP8" if layout.encoding.values == "e4m3" else "a table of floats")
    return program.edge(edge), 4 * pitch(edge.width)


def _round(program: Program, edge: Edge, layout: Layout) -> Argument:
    """The edge as int8 blocks. Projections of the same values share one rounding if their codes allow."""
    row_bytes = rounded_bytes(layout, edge.width)
    rounded = program.buffer(f"{program.edge(edge).name}.int8x{layout.block}", Buffer(row_bytes, edge.rows))
    if program.roundings.get(edge) != (layout.block, layout.middle):
        program.roundings[edge] = (layout.block, layout.middle)
        program.rounded_blocks.add(layout.block)
        program.launch(
            program.library.round(layout),
            [row_runs(edge)],
            *(rounded, program.edge(edge), count(edge), layout.blocks(edge.width), row_bytes, pitch(edge.width)),
            layout.middle,
        )
    return rounded
