"""Latent attention in its absorbed form: queries go through key_up, and results through value_up."""

from typing import NamedTuple

from qcompile._errors import CompileError
from qcompile._matrix import Matrix, pick, spaced
from qcompile._stages import Edge, LatentStage, Scaling
from qcompile._targets.cpu.attention import Attend, add_cache, read_cache, turns
from qcompile._targets.cpu.program import Program, count, pitch, row_runs
from qcompile._targets.cpu.projection import Project
from qcompile._targets.draft import NULL
from qcompile_kernels.cpu.attention import LARGEST_HEAD, LatentShape
from qcompile_kernels.cpu.layout import PANEL, Layout, round_up
from qcompile_kernels.cpu.library import EPILOGUES
from qrun._plan import Extent


class _Heads(NamedTuple):
    edge: Edge
    step: int  # columns from one head to the next


def attend(program: Program, stage: LatentStage) -> None:
    latent, source = stage.latent, stage.source
    if (size := latent.rank + latent.turned) > LARGEST_HEAD:
        raise CompileError(f"The cpu target takes a latent and turned key of up to {LARGEST_HEAD} in all, not {size}.")
    shape = LatentShape(latent.heads, latent.rank, latent.plain, latent.turned, stage.cache_dtype)
    absorbed = _Heads(Edge("absorbed", latent.heads * shape.padded_rank), shape.padded_rank)
    arguments = Attend(
        output=program.edge(absorbed.edge),
        source=program.edge(source),
        turns=turns(program, latent.frequencies, latent.gain),
        cache=add_cache(program, shape, stage.cache_dtype, stage.fp8_scale is not None),
        output_pitch=pitch(absorbed.edge.width),
        source_pitch=pitch(source.width),
        scale=float(latent.scale),
        key_scale=float(stage.fp8_scale or 0),
        value_scale=float(stage.fp8_scale or 0),
    )
    norm = Scaling(latent.norm, latent.epsilon)
    program.launch(program.library.cache(shape), [row_runs(source)], *arguments.norming(program, norm))
    _project(program, absorbed, _Heads(source, latent.plain + latent.turned), latent.key_up, latent.heads)
    read_cache(program, shape, arguments)
    _project(program, _Heads(stage.output, latent.value_size), absorbed, latent.value_up, latent.heads)


def _project(program: Program, output: _Heads, source: _Heads, weight: Matrix, heads: int) -> None:
    """Each head has its own rows of `weight`."""
    assert not weight.encoding.quantized
    rows, layout = weight.rows // heads, Layout(weight.encoding)
    if rows % PANEL:
        parts = [pick(weight, weight.name, range(head * rows, (head + 1) * rows)) for head in range(heads)]
        weight = spaced(parts, weight.name, round_up(rows, PANEL))
    first = Project(
        output=program.edge(output.edge),
        source=program.edge(source.edge),
        picked=NULL,
        weight=program.matrix(weight),
        bias=NULL,
        activation=NULL,
        rows=count(output.edge),
        epilogue=EPILOGUES.index("store"),
        output_width=rows,
        output_pitch=pitch(output.edge.width),
        source_bytes=4 * pitch(source.edge.width),
        blocks=layout.blocks(weight.columns),
        panel_bytes=layout.panel_bytes(weight.columns),
    )
    panels = weight.rows // PANEL
    grid = [Extent(panels), Extent(by="tokens", per=first.run)]
    kernel = program.library.project(layout, "project_heads")
    program.launch(kernel, grid, *first, panels // heads, source.step, output.step)
