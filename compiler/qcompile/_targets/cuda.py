"""Stages to CUDA launches."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._matrix import Matrix
from qcompile._stages import (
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
from qcompile_kernels.cuda import attention, projection, rowwise
from qcompile_kernels.cuda.kernel import Unbuilt
from qcompile_kernels.cuda.layout import STRIP_ROWS, Layout, pitch
from qcompile_kernels.cuda.projection import DECODE_TOKENS, GemvTile, Projection
from qcompile_kernels.encoding import STORAGE
from qcompile_kernels.source import Binary
from qrun._plan import Argument, Buffer, CacheGroup, Condition, Extent, Kernel, Launch, Plan

_NULL = Argument("null")
_NOTES = (
    f"Steps of up to {DECODE_TOKENS} tokens multiply the exact integer codes and scale each group's sum in float32.",
    "Larger steps, and unquantized matrices of another type, round each weight to the activations' type in registers.",
)


def lower(stages: Sequence[Stage], target: str = "sm90") -> Lowered:
    program = _Program(target)
    for stage in stages:
        match stage:
            case EmbedStage():
                program.embed(stage)
            case NormStage():
                program.norm(stage)
            case PermuteStage():
                program.permute(stage)
            case ProjectStage():
                program.project(stage)
            case GateStage():
                program.gate(stage)
            case AttendStage():
                program.attend(stage)
    program.sample(stages[-1].output)
    sources = [kernel.source for kernel in program.kernels.values()]
    return Lowered("cuda", program.weights.packed, sources, program.plan, _NOTES)


@dataclass(frozen=True)
class _Operand:
    """Where a 16-bit edge lives in steps of some size, and in which order its columns are."""

    buffer: Argument
    lane_order: Argument
    when: Condition


class _Program:
    def __init__(self, target: str) -> None:
        self.target = target
        self.weights = Weights()
        self.kernels: dict[str, Unbuilt] = {}
        self.buffers = {"sampled": Buffer(4, "outputs")}
        self.launches: list[Launch] = []
        self.layers: list[attention.Heads] = []
        self.vocabulary = 0

    def embed(self, stage: EmbedStage) -> None:
        arguments = [
            self._matrix(stage.table),
            _input("tokens"),
            Argument("buffer", "sampled"),
            self._edge(stage.output),
        ]
        self._launch(rowwise.embed(stage.table.encoding, stage.output.width), arguments, [Extent(by="tokens")])

    def norm(self, stage: NormStage) -> None:
        output = stage.output
        rows = _NULL if output.rows == stage.source.rows else _input("output_rows")
        arguments = [*self._scaling(stage.scaling), rows, self._edge(stage.source)]
        kernel = rowwise.norm(output.width, output.dtype)
        for to in self._operands(output):
            self._launch(kernel, [*arguments, to.buffer, to.lane_order], [Extent(by=output.rows)], to.when)

    def permute(self, stage: PermuteStage) -> None:
        output, order = stage.output, self.weights.table("order", stage.order.astype(np.int32))
        for read, to in zip(self._operands(stage.source), self._operands(output), strict=True):
            kernel, blocks = rowwise.permute(output.width, decode=to.lane_order.value == 1)
            grid = [Extent(by=output.rows), Extent(blocks)]
            self._launch(kernel, [order, read.buffer, to.buffer, to.lane_order], grid, to.when)

    def project(self, stage: ProjectStage) -> None:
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
        constants = [self._matrix(weight), _NULL if stage.bias is None else self._vector("bias", stage.bias)]
        fewest = 1
        for most, tile in projection.tiles(shape):
            if isinstance(tile, GemvTile):
                read, grid = self._edge(source, decode=True), [Extent(shape.strips)]
            else:
                read = Argument("tensor_map", self._edge(source).name, tile.tokens)
                grid = [Extent(by=source.rows, per=tile.tokens), Extent(-(-shape.strips // tile.strips))]
            written = self._edge(output, decode=isinstance(tile, GemvTile))._replace(value=stage.column * 4)
            arguments = [*constants, read, written, Argument("count", source.rows)]
            self._launch(projection.kernel(shape, tile), arguments, grid, Condition(source.rows, fewest, most))
            fewest = (most or 0) + 1

    def gate(self, stage: GateStage) -> None:
        output = stage.output
        kernel = rowwise.gate(output.width, output.dtype, stage.activation)
        grid = [Extent(by=output.rows), Extent(-(-output.width // kernel.threads))]
        for to in self._operands(output):
            self._launch(kernel, [self._edge(stage.source), to.buffer, to.lane_order], grid, to.when)

    def attend(self, stage: AttendStage) -> None:
        if stage.head_size > attention.LARGEST_HEAD:
            raise CompileError(
                f"Attention heads of size {stage.head_size} are too large for {self.target}, whose limit is "
                f"{attention.LARGEST_HEAD}. Compile with --target cpu."
            )
        h = attention.Heads(stage.heads, stage.kv_heads, stage.head_size, stage.cache_dtype, stage.output.dtype)
        cache = Argument("cache", "kv", len(self.layers))
        self.layers.append(h)
        queries = self._buffer(f"queries.{h.heads}x{h.padded}", Buffer(h.heads * h.padded * 2, "tokens"))
        partials = self._buffer(f"partials.{h.shares}x{h.partial_bytes}", Buffer(h.partial_bytes, h.shares))

        constants = [self._vector("frequencies", stage.frequencies)]
        constants += [*self._scaling(stage.query_scaling), *self._scaling(stage.key_scaling)]
        self._launch(
            attention.rope(h, len(stage.frequencies)),
            [*constants, _input("positions"), _input("slots"), self._edge(stage.source), queries, cache],
            [Extent(by="tokens"), Extent(-(-(h.heads + 2 * h.kv_heads) // attention.ROPE_WARPS))],
        )

        scale = Argument("float", value=stage.scale * math.log2(math.e))
        context = [_input("lengths"), _input("page_starts"), _input("pages"), queries, cache, scale]
        short = [_input("short_rows"), Argument("count", "short_tokens")]
        each_token, heads = Extent(by="short_tokens"), [Extent(h.kv_heads), Extent(h.batches)]
        split, whole = Condition("short_tokens", 1, h.shares // 2), Condition("short_tokens", h.shares // 2 + 1)
        for to in self._operands(stage.output):
            results = [partials, to.buffer, to.lane_order]
            self._launch(attention.attend(h), [*short, *context, *results], [each_token, *heads], to.when, whole)
            self._launch(attention.attend(h), [*short, *context, *results], [Extent(h.shares), *heads], to.when, split)
            arguments = [*short, _input("lengths"), *results]
            self._launch(attention.merge(h), arguments, [each_token, Extent(h.heads)], to.when, split)
        arguments = [_input("tiles"), *context, self._edge(stage.output)]
        self._launch(attention.flash(h), arguments, [Extent(h.heads), Extent(by="tiles")], Condition("tiles", 1))

    def sample(self, logits: Edge) -> None:
        self.vocabulary = logits.width
        arguments = [_input("sampling"), self._edge(logits), Argument("buffer", "sampled")]
        self._launch(rowwise.sample(logits.width), arguments, [Extent(by="outputs")], Condition("outputs", 1))

    def plan(self, binaries: Mapping[str, Binary]) -> Plan:
        facts = {name: binaries[kernel.source.file].facts for name, kernel in self.kernels.items()}
        kernels = {
            name: Kernel(
                file=kernel.source.file,
                symbol=kernel.symbol,
                threads=kernel.threads,
                shared_bytes=facts[name].get("shared_bytes", kernel.shared_bytes),
                overlaps=kernel.source.toolchain == "nvrtc",
            )
            for name, kernel in self.kernels.items()
        }
        launches = tuple(
            launch._replace(arguments=launch.arguments + (_NULL,) * facts[launch.kernel].get("added_parameters", 0))
            for launch in self.launches
        )
        dtypes = "+".join(sorted({layer.dtype for layer in self.layers}))
        return Plan(
            target=self.target,
            vocabulary=self.vocabulary,
            logits_pitch=pitch(self.vocabulary),
            kernels=kernels,
            buffers=self.buffers,
            caches={"kv": CacheGroup(attention.PAGE_TOKENS, tuple(layer.page_bytes for layer in self.layers), dtypes)},
            programs={"text": launches},
            capabilities=(90,),
            short_limit=DECODE_TOKENS,  # so that flash attention never has to write in lane order
            tile_tokens=attention.TILE_TOKENS,
        )

    def _launch(self, kernel: Unbuilt, arguments: list[Argument], grid: list[Extent], *when: Condition) -> None:
        name = kernel.source.file.removesuffix(".cubin")
        self.kernels[name] = kernel
        self.launches.append(Launch(name, tuple(arguments), tuple(grid), when))

    def _buffer(self, name: str, buffer: Buffer) -> Argument:
        self.buffers[name] = buffer
        return Argument("buffer", name)

    def _edge(self, edge: Edge, decode: bool = False) -> Argument:
        """Each column order has its own buffer, so that padding is never written and stays zero."""
        name = "logits" if edge.role == "logits" else f"{edge.role}.{edge.rows}.{edge.width}.{edge.dtype}"
        row_bytes = pitch(edge.width) * STORAGE[edge.dtype].itemsize
        if decode and edge.dtype != "f32":
            return self._buffer(f"{name}.decode", Buffer(row_bytes, DECODE_TOKENS))
        return self._buffer(name, Buffer(row_bytes, edge.rows))

    def _operands(self, edge: Edge) -> Iterator[_Operand]:
        yield _Operand(self._edge(edge, decode=True), Argument("int", value=1), Condition(edge.rows, 1, DECODE_TOKENS))
        yield _Operand(self._edge(edge), Argument("int", value=0), Condition(edge.rows, DECODE_TOKENS + 1))

    def _matrix(self, matrix: Matrix) -> Argument:
        layout = Layout(matrix.encoding)
        return self.weights.matrix(matrix, layout.size(matrix.rows, matrix.columns), STRIP_ROWS, layout.pack)

    def _vector(self, kind: str, values: Vector) -> Argument:
        return self.weights.table(kind, np.pad(values.astype(np.float32), (0, pitch(len(values)) - len(values))))

    def _scaling(self, scaling: Scaling | None) -> list[Argument]:
        if scaling is None:
            return [_NULL, Argument("float")]
        return [self._vector("norm", scaling.weight), Argument("float", value=scaling.epsilon)]


def _input(name: str) -> Argument:
    return Argument("input", name)
