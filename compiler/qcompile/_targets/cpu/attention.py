"""Attention: the rope's angles, a launch that fills the cache, and those that read it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._stages import AttendStage, Scaling
from qcompile._targets.cpu.program import Program, pitch, row_runs
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cpu.attention import LARGEST_HEAD, SEGMENT, AttentionShape, Shape
from qcompile_kernels.cpu.library import ROW_RUN
from qcompile_kernels.encoding import STORAGE, Float, Scale
from qrun._plan import Argument, Buffer, Extent


class Attend(NamedTuple):
    """The struct of attend.h."""

    output: Argument
    source: Argument
    turns: Argument
    cache: Argument
    output_pitch: int
    source_pitch: int
    scale: float
    head_weight: Argument = NULL
    epsilon: float = 0.0
    sinks: Argument = NULL
    window: int = 0
    gated: bool = False
    cap: float = 0.0
    slots: Argument = step_input("slots")
    page_starts: Argument = step_input("page_starts")
    pages: Argument = step_input("pages")
    lengths: Argument = step_input("lengths")
    starts: Argument = step_input("starts")
    tokens: Argument = Argument("count", "tokens")
    sequences: Argument = Argument("count", "sequences")
    partials: Argument = NULL
    partial_bytes: int = 0
    sights: Argument = NULL
    spliced: Argument | int = 0
    key_scale: float = 0.0
    value_scale: float = 0.0

    def norming(self, program: Program, scaling: Scaling | None) -> "Attend":
        if scaling is None:
            return self
        return self._replace(head_weight=program.vector("norm", scaling.weight), epsilon=float(scaling.epsilon))


def attend(program: Program, stage: AttendStage) -> None:
    output, source = stage.output, stage.source
    if stage.head_size > LARGEST_HEAD:
        raise CompileError(f"The cpu target takes head sizes up to {LARGEST_HEAD}, not {stage.head_size}.")
    shape = AttentionShape(stage.heads, stage.kv_heads, stage.head_size, len(stage.frequencies), stage.cache_dtype)
    prefix = "window_" if stage.window else ""
    arguments = Attend(
        output=program.edge(output),
        source=program.edge(source),
        turns=turns(program, stage.frequencies, stage.gain, stage.long_frequencies, stage.axes),
        cache=add_cache(program, shape, stage.cache_dtype, stage.fp8_scales is not None, stage.window),
        output_pitch=pitch(output.width),
        source_pitch=pitch(source.width),
        scale=float(stage.scale),
        sinks=program.vector("sinks", stage.sinks),
        window=stage.window,
        gated=stage.gated,
        cap=float(stage.cap),
        slots=step_input(f"{prefix}slots"),
        page_starts=step_input(f"{prefix}page_starts"),
        pages=step_input(f"{prefix}pages"),
    )
    if stage.mutual:
        arguments = arguments._replace(sights=step_input("sights"), spliced=Argument("count", "spliced"))
    if stage.fp8_scales:
        arguments = arguments._replace(key_scale=float(stage.fp8_scales[0]), value_scale=float(stage.fp8_scales[1]))
    if stage.cap:
        program.library.use("score_cap")
    program.launch(program.library.cache(shape), [row_runs(output)], *arguments.norming(program, stage.key_scaling))
    read_cache(program, shape, arguments.norming(program, stage.query_scaling))


def add_cache(program: Program, shape: Shape, dtype: Float, fp8: bool, window: int = 0) -> Argument:
    stored: Scale = "e4m3" if fp8 else dtype
    if fp8:
        program.library.use("fp8_cache")
    return program.cache(shape.page_elements * STORAGE[stored].itemsize, stored, window)


def read_cache(program: Program, shape: Shape, arguments: Attend) -> None:
    """The first launch spreads the keys of long sequences that bring a few tokens over the threads."""
    if shape.streams > 1 and not 0 < arguments.window <= SEGMENT:
        partials = program.buffer(f"partials.{shape.partial_bytes}", Buffer(shape.partial_bytes, "tokens"))
        arguments = arguments._replace(partials=partials, partial_bytes=shape.partial_bytes)
        grid = [Extent(shape.streams), Extent(shape.groups, by="sequences")]
        program.launch(program.library.split(shape), grid, *arguments)
    program.launch(program.library.attend(shape), [Extent(by="tokens"), Extent(shape.groups)], *arguments)


def turns(
    program: Program,
    frequencies: Vector,
    gain: float,
    long_frequencies: Vector | None = None,
    axes: NDArray[np.int32] | None = None,
) -> Argument:
    """The rope's cosines and sines, computed once a step for all the layers with this rope."""
    short, long = program.vector("rope", frequencies), program.vector("rope", long_frequencies)
    axis_table = NULL if axes is None else program.vector("axes", axes.astype(np.float32))
    name = ".".join(filter(None, (short.name, long.name, axis_table.name, str(len(frequencies)), f"x{gain}")))
    if name not in program.computed:
        program.computed.add(name)
        program.launch(
            "angles",
            [Extent(by="tokens", per=ROW_RUN)],
            *(program.buffer(name, Buffer(8 * len(frequencies), "tokens")), short, long, step_input("positions")),
            NULL if long_frequencies is None else step_input("long_ropes"),
            *(Argument("count", "tokens"), len(frequencies), float(gain), axis_table),
            *((NULL, 0) if axes is None else (step_input("places"), Argument("count", "spliced"))),
        )
    return Argument("buffer", name)
