"""Stages to launches for the CPU. Each launch's arguments follow its struct in qcompile_templates/cpu."""

import platform
from collections.abc import Mapping, Sequence
from typing import assert_never

import numpy as np

from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile._stages import (
    GATE_RUN,
    AttendStage,
    Edge,
    EmbedStage,
    GateStage,
    NormStage,
    PermuteStage,
    ProjectStage,
    Scaling,
    Stage,
)
from qcompile._targets.lowered import Lowered, Weights
from qcompile_kernels.cpu.attention import LARGEST_HEAD, PAGE_TOKENS, AttentionShape
from qcompile_kernels.cpu.layout import NAME, PANEL, Layout, round_up
from qcompile_kernels.cpu.library import EPILOGUES, MACHINES, POOL_FILE, PROJECT_RUN, ROW_RUN, Library, rounded_bytes
from qcompile_kernels.source import Binary
from qrun._plan import Argument, Buffer, CacheGroup, Extent, Kernel, Launch, Plan

_NULL = Argument("null")


def lower(stages: Sequence[Stage], machine: str | None = None) -> Lowered:
    """`machine` is the architecture to build for; the default is this one's."""
    machine = machine or platform.machine()
    if machine not in MACHINES:
        raise CompileError(f"The cpu target needs Linux on {' or '.join(MACHINES)}, and this machine is {machine}.")
    builder = _Builder()
    for stage in stages:
        builder.add(stage)
    logits = next(stage.output for stage in reversed(stages) if stage.output.role == "logits")
    builder.sample(logits)

    # A launch's kernel is listed once for each instruction set, as name@set. The device picks a set.
    kernels = {"pool": Kernel(POOL_FILE, "pool_run")}
    for name in sorted({launch.kernel for launch in builder.launches}):
        kernels |= {f"{name}@{each.name}": Kernel(each.file, name) for each in MACHINES[machine]}
    attentions = builder.attentions
    cache_dtype = "+".join(sorted({shape.cache_dtype for shape in attentions}))
    caches = {"kv": CacheGroup(PAGE_TOKENS, tuple(shape.page_bytes for shape in attentions), cache_dtype)}

    def plan(_: Mapping[str, Binary]) -> Plan:
        programs = {"text": tuple(builder.launches)}
        return Plan("cpu", logits.width, _pitch(logits), kernels, builder.buffers, caches, programs)

    notes = [f"Kernels are built for Linux on {machine}: {', '.join(each.name for each in MACHINES[machine])}."]
    if builder.unrounded:
        kinds = " or ".join(sorted(builder.unrounded))
        notes.append(f"Matrices of {kinds} stay packed, and multiply float32 activations.")
    if builder.rounded_blocks:
        sizes = " or ".join(map(str, sorted(builder.rounded_blocks, reverse=True)))
        which = "Other quantized" if builder.unrounded else "Quantized"
        notes.append(f"{which} matrices multiply activations rounded to int8, with a scale for each {sizes}.")
    return Lowered(NAME, builder.weights.packed, builder.library.sources(machine), plan, notes)


def _pitch(edge: Edge) -> int:
    """Floats from one row to the next. The padding stays zero, so kernels read whole blocks."""
    return round_up(edge.width, 32)


def _count(edge: Edge) -> Argument:
    return Argument("count", edge.rows)


def _input(name: str) -> Argument:
    return Argument("input", name)


def _row_runs(edge: Edge) -> Extent:
    return Extent(by=edge.rows, per=ROW_RUN)


class _Builder:
    def __init__(self) -> None:
        self.weights = Weights()
        self.library = Library(GATE_RUN)
        self.buffers: dict[str, Buffer] = {}
        self.launches: list[Launch] = []
        self.attentions: list[AttentionShape] = []
        self.rounded_blocks: set[int] = set()
        self.unrounded: set[str] = set()  # the kinds of quantized weights that have no integer dot product
        self._rounded: dict[Edge, tuple[int, int]] = {}  # the block and middle of an edge's fresh int8 copy

    def add(self, stage: Stage) -> None:
        match stage:
            case EmbedStage():
                self._embed(stage)
            case NormStage():
                self._norm(stage)
            case PermuteStage():
                self._permute(stage)
            case ProjectStage():
                self._project(stage)
            case GateStage():
                self._gate(stage)
            case AttendStage():
                self._attend(stage)
            case _:
                assert_never(stage)
        self._rounded.pop(stage.output, None)

    def sample(self, logits: Edge) -> None:
        sampled = self._buffer("sampled", Buffer(4, "outputs"))
        odds = self._buffer("odds", Buffer(4 * _pitch(logits), "outputs"))
        arguments = (sampled, self._edge(logits), odds, _input("sampling"), logits.width, _pitch(logits))
        self._launch("sample", [Extent(by="outputs")], *arguments)

    def _embed(self, stage: EmbedStage) -> None:
        output, table, layout = stage.output, stage.table, Layout(stage.table.encoding)
        self._launch(
            self.library.embed(layout),
            [_row_runs(output)],
            *(self._edge(output), self._matrix(table), _input("tokens")),
            *(_count(output), table.columns, _pitch(output), layout.panel_bytes(table.columns)),
        )

    def _norm(self, stage: NormStage) -> None:
        output, scaling = stage.output, stage.scaling
        if len(scaling.weight) != output.width:
            raise CompileError("The cpu target norms whole rows and attention heads, but not other slices.")
        picked = _NULL if output.rows == stage.source.rows else _input("output_rows")
        self._launch(
            "norm",
            [_row_runs(output)],
            *(self._edge(output), self._edge(stage.source), self._vector("norm", scaling.weight), picked),
            *(_count(output), output.width, _pitch(output), float(scaling.epsilon)),
        )

    def _permute(self, stage: PermuteStage) -> None:
        output, order = stage.output, self.weights.table("order", stage.order.astype("<i4"))
        self._launch(
            "permute",
            [_row_runs(output)],
            *(self._edge(output), self._edge(stage.source), order, _count(output), output.width, _pitch(output)),
        )

    def _gate(self, stage: GateStage) -> None:
        output, source = stage.output, stage.source
        self._launch(
            "gate",
            [_row_runs(output)],
            *(self._edge(output), self._edge(source), _count(output), output.width, _pitch(output), _pitch(source)),
        )

    def _project(self, stage: ProjectStage) -> None:
        output, weight, layout = stage.output, stage.weight, Layout(stage.weight.encoding)
        if layout.rounds:
            source, source_bytes = self._round(stage.source, layout), rounded_bytes(layout, weight.columns)
        else:
            source, source_bytes = self._edge(stage.source), 4 * _pitch(stage.source)
            if weight.encoding.quantized:
                self.unrounded.add("FP8" if weight.encoding.values == "e4m3" else "a table of floats")
        self._launch(
            self.library.project(layout),
            [Extent(-(-weight.rows // PANEL)), Extent(by=output.rows, per=PROJECT_RUN)],
            *(self._edge(output, stage.column), source, self._matrix(weight)),
            _NULL if stage.bias is None else self._vector("bias", stage.bias),
            *(_count(output), EPILOGUES.index(stage.epilogue)),
            *(output.width if stage.epilogue == "gate" else weight.rows, _pitch(output), source_bytes),
            *(layout.blocks(weight.columns), layout.panel_bytes(weight.columns)),
        )

    def _round(self, edge: Edge, layout: Layout) -> Argument:
        """The edge as int8 blocks. Projections of the same values share one rounding if their codes allow."""
        row_bytes = rounded_bytes(layout, edge.width)
        rounded = self._buffer(f"{self._edge(edge).name}.int8x{layout.block}", Buffer(row_bytes, edge.rows))
        if self._rounded.get(edge) != (layout.block, layout.middle):
            self._rounded[edge] = (layout.block, layout.middle)
            self.rounded_blocks.add(layout.block)
            self._launch(
                self.library.round(layout),
                [_row_runs(edge)],
                *(rounded, self._edge(edge), _count(edge), layout.blocks(edge.width), row_bytes, _pitch(edge)),
                layout.middle,
            )
        return rounded

    def _attend(self, stage: AttendStage) -> None:
        output, source = stage.output, stage.source
        if stage.head_size > LARGEST_HEAD:
            raise CompileError(f"The cpu target takes head sizes up to {LARGEST_HEAD}, not {stage.head_size}.")
        shape = AttentionShape(stage.heads, stage.kv_heads, stage.head_size, len(stage.frequencies), stage.cache_dtype)
        turns, cache = self._turns(stage), Argument("cache", "kv", len(self.attentions))
        self.attentions.append(shape)

        def launch(kernel: str, grid: list[Extent], scaling: Scaling | None) -> None:
            self._launch(
                kernel,
                grid,
                *(self._edge(output), self._edge(source), turns),
                _NULL if scaling is None else self._vector("norm", scaling.weight),
                *(cache, *map(_input, ("slots", "lengths", "page_starts", "pages"))),
                *(_count(output), _pitch(output), _pitch(source)),
                *(float(scaling.epsilon if scaling else 0), float(stage.scale)),
            )

        launch(self.library.cache(shape), [_row_runs(output)], stage.key_scaling)
        launch(self.library.attend(shape), [Extent(by="tokens"), Extent(stage.kv_heads)], stage.query_scaling)

    def _turns(self, stage: AttendStage) -> Argument:
        """The rope's cosines and sines, computed once a step for all the layers with these frequencies."""
        frequencies, count = self._vector("rope", stage.frequencies), len(stage.frequencies)
        name = f"{frequencies.name}.{count}"
        if name not in self.buffers:
            turns = self._buffer(name, Buffer(8 * count, "tokens"))
            arguments = (turns, frequencies, _input("positions"), _count(stage.output), count)
            self._launch("angles", [_row_runs(stage.output)], *arguments)
        return Argument("buffer", name)

    def _launch(self, kernel: str, grid: list[Extent], *values: Argument | int | float) -> None:
        arguments = (
            value
            if isinstance(value, Argument)
            else Argument("float" if isinstance(value, float) else "int", "", value)
            for value in values
        )
        self.launches.append(Launch(kernel, tuple(arguments), tuple(grid)))

    def _buffer(self, name: str, buffer: Buffer) -> Argument:
        self.buffers[name] = buffer
        return Argument("buffer", name)

    def _edge(self, edge: Edge, column: int = 0) -> Argument:
        assert edge.dtype == "f32"
        name = "logits" if edge.role == "logits" else f"{edge.role}.{edge.width}.{edge.rows}"
        return self._buffer(name, Buffer(4 * _pitch(edge), edge.rows))._replace(value=4 * column)

    def _matrix(self, matrix: Matrix) -> Argument:
        layout = Layout(matrix.encoding)
        return self.weights.matrix(matrix, layout.size(matrix.rows, matrix.columns), PANEL, layout.pack)

    def _vector(self, kind: str, values: Vector) -> Argument:
        padded = np.zeros(round_up(max(len(values), 1), PANEL), "<f4")
        padded[: len(values)] = values
        return self.weights.table(kind, padded)
