"""A projection's launches: one for each range of step sizes that has its own tile."""

from dataclasses import replace

from qcompile._stages import Edge, ProjectStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import NULL, Question, ranges
from qcompile_kernels.cuda import projection
from qcompile_kernels.cuda.layout import STRIP_ROWS, pitch
from qcompile_kernels.cuda.projection import FP8_TOKENS, GemvTile, MmaTile, PairedTile, Projection, RingTile
from qcompile_kernels.cuda.tiles import BUCKETS, Tiling
from qrun._plan import Argument, Buffer, Condition, Extent

_USUAL_OUTPUTS = 256
_BUCKETS = {
    "tokens": BUCKETS,
    "outputs": BUCKETS[: BUCKETS.index(_USUAL_OUTPUTS) + 1],
    "patches": (512, BUCKETS[-1]),  # each tile is a kernel to build, and few images are smaller
    "image_tokens": (512,),
}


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
        gains=stage.gains,
    )
    last, choices = _BUCKETS[source.rows][-1], []
    for tokens in _BUCKETS[source.rows]:
        p = replace(shape, fp8=True) if stage.fp8 and tokens >= FP8_TOKENS else shape
        choices.append((tokens, (p, program.choose(Question(Tiling(p, last), tokens), stage))))
    if stage.fp8:
        _to_fp8(program, source)
    constants = [program.matrix(weight), NULL if stage.bias is None else program.vector("bias", stage.bias)]
    for when, (p, tile) in ranges(source.rows, choices):
        written = program.edge(output, decode=isinstance(tile, GemvTile))._replace(value=stage.column * 4)
        if isinstance(tile, GemvTile):
            arguments = [*constants, program.edge(source, decode=True), written, Argument("count", source.rows)]
            program.launch(projection.kernel(p, tile), arguments, [Extent(p.strips)], when)
        else:
            _gemm(program, p, tile, constants, source, written, when)


def _gemm(
    program: Program,
    p: Projection,
    tile: RingTile | MmaTile,
    constants: list[Argument],
    source: Edge,
    written: Argument,
    when: Condition,
) -> None:
    read, *factors = _fp8_copy(program, source) if p.fp8 else [program.edge(source)]
    tokens, sums = Argument("count", source.rows), written
    if tile.splits > 1:
        assert when.high
        size = when.high * tile.splits * p.strips * STRIP_ROWS * 4
        sums = program.buffer("shares", max(Buffer(size, 1), program.buffers.get("shares", Buffer(0, 1))))
    read = read if isinstance(tile, MmaTile) else Argument("tensor_map", read.name, tile.tokens)
    arguments = [*constants, read, sums, tokens, *factors]
    grid = [Extent(by=source.rows, per=tile.tokens), Extent(-(-p.strips // tile.strips)), Extent(tile.splits)]
    if isinstance(tile, PairedTile):
        grid = [Extent(2, by="processors", per=2)]
    program.launch(projection.kernel(p, tile), arguments, grid, when)
    if tile.splits > 1:
        kernel, blocks = projection.join(p, tile.splits)
        grid = [Extent(by=source.rows, per=8), Extent(blocks)]
        program.launch(kernel, [constants[1], sums, written, tokens], grid, when)


def _fp8_copy(program: Program, edge: Edge) -> list[Argument]:
    """Its codes, and a factor for each token."""
    name = program.edge(edge).name
    codes = program.buffer(f"{name}.fp8", Buffer(pitch(edge.width), edge.rows))
    return [codes, program.buffer(f"{name}.factors", Buffer(4, edge.rows))]


def _to_fp8(program: Program, edge: Edge) -> None:
    if edge not in program.fresh_in_fp8:
        program.fresh_in_fp8.add(edge)
        kernel, arguments = projection.to_fp8(edge.width, edge.dtype), [program.edge(edge), *_fp8_copy(program, edge)]
        program.launch(kernel, arguments, [Extent(by=edge.rows)], Condition(edge.rows, FP8_TOKENS))
