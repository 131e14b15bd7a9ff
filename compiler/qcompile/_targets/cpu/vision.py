"""Launches of a vision tower's own stages."""

from typing import assert_never

import numpy as np

from qcompile import _stages
from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._stages import CopyStage, Edge, VisionStage
from qcompile._targets.cpu import rowwise
from qcompile._targets.cpu.program import Parameter, Program, count, pitch, row_runs
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cpu.library import LARGEST_PATCH_HEAD, PATCH_QUERIES, ROW_RUN
from qrun._plan import PIXELS, SPLICED, Argument, Buffer, Extent

_PLACES = step_input("patch_places")
_SPARE_ROWS = 8  # more than any tile reads past the last key


def add(program: Program, stage: VisionStage) -> None:
    program.library.use("vision")
    output = stage.output
    match stage:
        case _stages.SpliceStage():
            spliced = program.edge(Edge(SPLICED, output.width))
            _by_rows(program, "splice", output, spliced, step_input("splices"), Argument("count", "spliced"))
        case _stages.PixelsStage():
            rowwise.copy(program, CopyStage(output, Edge(PIXELS, output.width, rows="patches")))
        case _stages.PlaceStage():
            padded = np.pad(stage.table.astype("<f4"), ((0, 0), (0, 0), (0, pitch(output.width) - output.width)))
            _by_rows(program, "place", output, program.weights.table("places", padded), _PLACES, len(padded))
        case _stages.LayerNormStage():
            _layer_norm(program, stage)
        case _stages.PatchAttendStage():
            _attend(program, stage)
        case _stages.ActivateStage():
            activation = NULL if stage.kind == "gelu" else program.activation(stage.kind)
            _by_rows(program, "activate_rows", output, program.edge(stage.source), activation, float(stage.gain))
        case _stages.PoolStage():
            _by_rows(program, "pool_patches", output, program.edge(stage.source), stage.count)
        case _:
            assert_never(stage)


def _by_rows(program: Program, kernel: str, output: Edge, *others: Parameter) -> None:
    program.launch(kernel, [row_runs(output)], program.edge(output), count(output), pitch(output.width), *others)


def _layer_norm(program: Program, stage: _stages.LayerNormStage) -> None:
    output, source = stage.output, stage.source
    program.launch(
        "layer_norm",
        [row_runs(source)],
        *(program.edge(output), program.edge(source)),
        *(program.vector("norm", stage.scaling.weight), program.vector("bias", stage.bias)),
        *(count(source), source.width, pitch(output.width), pitch(source.width)),
        *(output.width // source.width, float(stage.scaling.epsilon)),
    )


def _attend(program: Program, stage: _stages.PatchAttendStage) -> None:
    output, source, size = stage.output, stage.source, stage.head_size
    if size > LARGEST_PATCH_HEAD:
        raise CompileError(
            f"The cpu target takes a vision tower's head sizes up to {LARGEST_PATCH_HEAD}, not {size}. "
            "Compile with --text-only."
        )
    row_bytes = 8 * stage.heads * size
    arguments = (
        *(program.edge(output), program.edge(source)),
        NULL if stage.frequencies is None else _turns(program, stage.frequencies),
        program.buffer(f"patch_keys.{row_bytes}", Buffer(row_bytes, "patches", plus=_SPARE_ROWS)),
        *(count(output), stage.heads, size, pitch(output.width), pitch(source.width), float(stage.scale)),
    )
    program.launch("patch_gather", [row_runs(output)], *arguments)
    program.launch("patch_attend", [Extent(by="patches", per=PATCH_QUERIES), Extent(stage.heads)], *arguments)


def _turns(program: Program, frequencies: Vector) -> Argument:
    """The cosines and sines, computed once an image for all the layers."""
    table = program.vector("rope", frequencies)
    turns = program.buffer(f"patch_turns.{table.name}.{len(frequencies)}", Buffer(16 * len(frequencies), "patches"))
    if turns.name not in program.computed:
        program.computed.add(turns.name)
        grid = [Extent(by="patches", per=ROW_RUN)]
        program.launch("patch_angles", grid, turns, table, _PLACES, Argument("count", "patches"), len(frequencies))
    return turns
