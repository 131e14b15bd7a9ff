"""Launches of a vision tower's own stages."""

import math
from typing import assert_never

import numpy as np

from qcompile import _stages
from qcompile._stages import Edge, VisionStage
from qcompile._targets.cuda.program import Program
from qcompile._targets.draft import NULL, step_input
from qcompile_kernels.cuda import vision
from qcompile_kernels.cuda.kernel import Unbuilt
from qcompile_kernels.cuda.layout import pitch
from qrun._plan import PIXELS, SPLICED, Argument, Buffer, Condition, Extent

_PLACES = step_input("patch_places")


def add(program: Program, stage: VisionStage) -> None:
    """A tower's edges are never in lane order, however few their rows."""
    output, width, written = stage.output, stage.output.width, program.edge(stage.output)
    match stage:
        case _stages.SpliceStage():
            arguments = [step_input("splices"), program.edge(Edge(SPLICED, width)), written]
            program.launch(vision.splice(width), arguments, [Extent(by=output.rows)], Condition("spliced", 1))
        case _stages.PixelsStage():
            pixels = program.edge(Edge(PIXELS, width, rows="patches"))
            _by_rows(program, vision.map_rows(width, output.dtype), output, Argument("float", value=1), pixels, written)
        case _stages.PlaceStage():
            padded = np.pad(stage.table.astype(np.float32), ((0, 0), (0, 0), (0, pitch(width) - width)))
            table = program.weights.table("places", padded)
            _by_rows(program, vision.add_places(width, len(padded)), output, table, _PLACES, written)
        case _stages.LayerNormStage(source=source):
            kernel = vision.layer_norm(source.width, output.dtype, width // source.width)
            constants = [*program.scaling(stage.scaling), program.vector("bias", stage.bias)]
            _by_rows(program, kernel, source, *constants, program.edge(source), written)
        case _stages.PatchAttendStage():
            _attend(program, stage)
        case _stages.ActivateStage():
            kernel, gain = vision.map_rows(width, output.dtype, stage.kind), Argument("float", value=stage.gain)
            _by_rows(program, kernel, output, gain, program.edge(stage.source), written)
        case _stages.PoolStage():
            _by_rows(program, vision.pool(width, stage.count), output, program.edge(stage.source), written)
        case _:
            assert_never(stage)


def _by_rows(program: Program, kernel: Unbuilt, edge: Edge, *arguments: Argument) -> None:
    """A block for each of the edge's rows."""
    program.launch(kernel, list(arguments), [Extent(by=edge.rows)], Condition(edge.rows, 1))


def _attend(program: Program, stage: _stages.PatchAttendStage) -> None:
    output, source = stage.output, stage.source
    program.require("A vision tower's heads of size {}", stage.head_size, vision.LARGEST_HEAD)
    assert output.dtype != "f32" and stage.scale > 0
    h = vision.PatchHeads(stage.heads, stage.head_size, output.dtype, program.chip)
    narrowed = program.buffer(f"patch_heads.{h.patch_bytes}", Buffer(h.patch_bytes, "patches"))
    patches = Argument("count", "patches")
    turning = [NULL, NULL] if stage.frequencies is None else [program.vector("frequencies", stage.frequencies), _PLACES]
    rope = vision.rope(h, stage.frequencies is not None)
    _by_rows(program, rope, source, *turning, program.edge(source), narrowed, patches)
    arguments = [narrowed, patches, Argument("float", value=stage.scale * math.log2(math.e)), program.edge(output)]
    grid = [Extent(by="patches", per=h.block_queries), Extent(h.heads * h.parts)]
    program.launch(vision.flash(h), arguments, grid, Condition("patches", 1))
