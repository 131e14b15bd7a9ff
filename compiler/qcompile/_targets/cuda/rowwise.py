"""Launches of the stages that work on one row at a time."""

import numpy as np

from qcompile._stages import (
    CapStage,
    CopyStage,
    EmbedStage,
    GateStage,
    NormAddStage,
    NormStage,
    PermuteStage,
)
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cuda import rowwise
from qrun._plan import Argument, Condition, Extent


def embed(program: Program, stage: EmbedStage) -> None:
    arguments = [
        program.matrix(stage.table),
        step_input("tokens"),
        Argument("buffer", "sampled"),
        program.edge(stage.output),
    ]
    if stage.first is not None:
        arguments += [Argument("int", value=stage.first), Argument("int", value=stage.table.rows)]
    kernel = rowwise.embed(stage.table.encoding, stage.output.width, stage.scale, partial=stage.first is not None)
    program.launch(kernel, arguments, [Extent(by="tokens")])


def norm(program: Program, stage: NormStage) -> None:
    output = stage.output
    if stage.picks:  # only the kernel that adds has a float32 output
        copy(program, CopyStage(output, None))
        norm_add(program, NormAddStage(output, stage.source, stage.scaling), step_input(stage.picks))
        return
    rows = NULL if output.rows == stage.source.rows else step_input("output_rows")
    arguments = [*program.scaling(stage.scaling), rows, program.edge(stage.source)]
    kernel = rowwise.norm(output.width, output.dtype)
    for to in program.operands(output):
        program.launch(kernel, [*arguments, to.buffer, to.lane_order], [Extent(by=output.rows)], to.when)


def norm_add(program: Program, stage: NormAddStage, picks: Argument = NULL) -> None:
    output = stage.output
    rows = picks if output.rows == stage.source.rows else step_input("output_rows")
    arguments = [*program.scaling(stage.scaling), rows, program.edge(stage.source), program.edge(output)]
    program.launch(rowwise.norm_add(output.width), arguments, [Extent(by=output.rows)], Condition(output.rows, 1))


def permute(program: Program, stage: PermuteStage) -> None:
    output, order = stage.output, program.weights.table("order", stage.order.astype(np.int32))
    for read, to in zip(program.operands(stage.source), program.operands(output), strict=True):
        kernel, blocks = rowwise.permute(output.width, to.lane_order.value == 1, stage.source.width)
        grid = [Extent(by=output.rows), Extent(blocks)]
        program.launch(kernel, [order, read.buffer, to.buffer, to.lane_order], grid, to.when)


def gate(program: Program, stage: GateStage) -> None:
    output = stage.output
    kernel = rowwise.gate(output.width, output.dtype, stage.activation, stage.gain)
    grid = [Extent(by=output.rows), Extent(-(-output.width // kernel.threads))]
    for to in program.operands(output):
        program.launch(kernel, [program.edge(stage.source), to.buffer, to.lane_order], grid, to.when)


def cap(program: Program, stage: CapStage) -> None:
    output = stage.output
    kernel, blocks = rowwise.cap(output.width)
    arguments = [Argument("float", value=stage.cap), program.edge(output)]
    program.launch(kernel, arguments, [Extent(by=output.rows), Extent(blocks)], Condition(output.rows, 1))


def copy(program: Program, stage: CopyStage) -> None:
    output, source = stage.output, stage.source or stage.output
    kernel, blocks = rowwise.copy(source.width, output.width)
    arguments = [program.edge(source) if stage.source else NULL, program.edge(output)._replace(value=4 * stage.column)]
    program.launch(kernel, arguments, [Extent(by=output.rows), Extent(blocks)], Condition(output.rows, 1))
