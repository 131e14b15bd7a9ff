"""A projection's launches: one for each size of step."""

from qcompile._stages import (
    ProjectStage,
)
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import NULL
from qcompile_kernels.cuda import projection
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.cuda.projection import GemvTile, Projection
from qrun._plan import Argument, Condition, Extent


def project(program: Program, stage: ProjectStage) -> None:
    weight, source, output = stage.weight, stage.source, stage.output
    shape = Projection(
        rows=weight.rows,
        columns=weight.columns,
        encoding=weight.encoding,
        operand=source.dtype,
        biased=stage.bias is not None,
        epilogue=stage.epilogue,
        activation=stage.activation,
        output_pitch=pitch(output.width),
        output_dtype=output.dtype,
    )
    constants = [program.matrix(weight), NULL if stage.bias is None else program.vector("bias", stage.bias)]
    fewest = 1
    for most, tile in projection.tiles(shape):
        if isinstance(tile, GemvTile):
            read, grid = program.edge(source, decode=True), [Extent(shape.strips)]
        else:
            read = Argument("tensor_map", program.edge(source).name, tile.tokens)
            grid = [Extent(by=source.rows, per=tile.tokens), Extent(-(-shape.strips // tile.strips))]
        written = program.edge(output, decode=isinstance(tile, GemvTile))._replace(value=stage.column * 4)
        arguments = [*constants, read, written, Argument("count", source.rows)]
        program.launch(projection.kernel(shape, tile), arguments, grid, Condition(source.rows, fewest, most))
        fewest = (most or 0) + 1
