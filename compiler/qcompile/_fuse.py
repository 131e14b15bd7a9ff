"""Fold a graph's operations into the few stages that targets have kernels for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from qcompile import _banks, _graph, _stages
from qcompile._columns import columns_of
from qcompile._dtypes import Dtypes, absorbed_type
from qcompile._errors import CompileError
from qcompile._graph import Affine, Graph, Linear, Norm, Operation, Rope, Value, Vector
from qcompile._matrix import Matrix, narrowed, stack
from qcompile._stages import Edge, ProjectStage, Scaling, Stage
from qcompile_kernels.cuda.projection import takes_fp8
from qcompile_kernels.gains import Gains
from qrun._plan import DRAFT, EMBEDDINGS, TEXT, VISION, Rows

_Kind = TypeVar("_Kind", bound=Operation)


def fuse(graph: Graph, dtypes: Dtypes | None = None, program: str = TEXT) -> list[Stage]:
    """Reads no matrix. Without `dtypes`, edges are f32 and the cache is f16."""
    fuser = _Fuser(graph, (dtypes or Dtypes({}, "f16", ())).of(program), program)
    # Carried reads the residual that the last program left, before an embedding overwrites it.
    for operation in sorted(graph.programs[program], key=lambda each: not isinstance(each, _graph.Carried)):
        fuser.visit(operation)
    for left_over in fuser.waiting:
        raise _unsupported(left_over, "no stage uses it")
    if graph.logit_cap and program != VISION:
        fuser.stages.append(_stages.CapStage(fuser.stages[-1].output, graph.logit_cap))
    return [_in_fp8(stage) for stage in fuser.stages] if fuser.dtypes.fp8 else fuser.stages


def _in_fp8(stage: Stage) -> Stage:
    if isinstance(stage, ProjectStage) and stage.source.rows == "tokens" and takes_fp8(stage.weight.encoding):
        return replace(stage, fp8=True)
    return stage


def _unsupported(value: Value, why: str) -> CompileError:
    return CompileError(f"No kernel computes {value.name}: {why}. This arrangement of layers is not supported.")


class _Fuser:
    """Projections, ropes, their norms and experts wait until the operation that ends their stage claims them."""

    def __init__(self, graph: Graph, dtypes: Dtypes, program: str) -> None:
        operations = graph.programs[program]
        self.dtypes, self.program, self.images = dtypes, program, graph.tower is not None
        self.head = operations[-1]
        self.rows: Rows = "patches" if program == VISION else "tokens"  # of the edges that are written from here on
        self.merges = {each.source: each.output for each in operations if isinstance(each, _graph.Merge)}
        joins = (each for each in operations if isinstance(each, _graph.Join))
        self.halves = {half for each in joins for half in (each.first, each.second)}
        self.stages: list[Stage] = []
        self.waiting: dict[Value, Operation] = {}
        self.held: dict[Edge, Value] = {}  # equal edges share storage, so each holds only its latest value
        self.permuted: dict[Edge, tuple[Value, bytes]] = {}  # likewise, with the order that the value is in

    def visit(self, operation: Operation) -> None:
        match operation:
            case _graph.Embed():
                if operation.table.order is not None:
                    raise _unsupported(operation.output, "an embedding cannot have act-order")
                output = self.write(operation.output, "residual")
                self.stages.append(_stages.EmbedStage(output, operation.table, operation.scale))
                if self.images and self.program == TEXT:
                    self.stages.append(_stages.SpliceStage(output))
            case Norm() if operation.source not in self.waiting and operation.output not in self.halves:
                source = self.read(operation.source)
                self.stages.append(_stages.NormStage(self.write(operation.output, "normed"), source, _whole(operation)))
            case _graph.Attention():
                self.attention(operation)
            case _graph.LatentAttention():
                self.latent_attention(operation)
            case _graph.DeltaNet():
                self.delta_net(operation)
            case _graph.Gate():
                self.gate(operation)
            case _graph.Add():
                self.add(operation)
            case _graph.Carried():
                self.carried(operation)
            case Linear() if isinstance(self.waiting.get(operation.source), _graph.Join):
                self.joined(operation)
            case Linear() if operation is self.head and self.program == VISION:
                self.store([operation], Edge(EMBEDDINGS, operation.output.width, rows="image_tokens"))
            case Linear() if operation is self.head:
                source = self.read(operation.source)
                if source.rows != "outputs":
                    raise _unsupported(operation.output, "the head must follow a norm")
                self.store([operation], Edge("logits", operation.output.width, rows="outputs"))
            case _:
                self.visit_patches(operation)

    def visit_patches(self, operation: Operation) -> None:
        match operation:
            case _graph.Pixels():
                self.stages.append(_stages.PixelsStage(self.write(operation.output, "patch")))
            case _graph.Place():
                residual = self.gather("residual", operation.source)
                self.held[residual] = operation.output
                self.stages.append(_stages.PlaceStage(residual, operation.table))
            case _graph.LayerNorm():
                source, scaling = self.read(operation.source), Scaling(operation.weight, operation.epsilon)
                if merged := self.merges.get(operation.output):
                    self.rows = "image_tokens"
                output = self.write(merged or operation.output, "normed")
                self.stages.append(_stages.LayerNormStage(output, source, scaling, operation.bias))
            case _graph.Merge() if operation.output in self.held.values():
                pass  # its norm has written it
            case _graph.PatchAttention():
                source = self.gather("qkv", operation.query, operation.key, operation.value)
                output, size = self.write(operation.output, "attended"), operation.head_size
                options = operation.scale, operation.frequencies
                self.stages.append(_stages.PatchAttendStage(output, source, output.width // size, size, *options))
            case _graph.Activate():
                source, output = self.gather("raised", operation.source), self.write(operation.output, "hidden")
                self.stages.append(_stages.ActivateStage(output, source, operation.kind, operation.gain))
            case _graph.Pool():
                source, self.rows = self.read(operation.source), "image_tokens"
                self.stages.append(_stages.PoolStage(self.write(operation.output, "pooled"), source, operation.count))
            case _:
                self.waiting[operation.output] = operation

    def write(self, value: Value, role: str) -> Edge:
        for_head = role == "normed" and isinstance(self.head, Linear) and value == self.head.source
        rows: Rows = "outputs" if for_head and self.rows == "tokens" else self.rows
        edge = Edge(role, value.width, self.dtypes.edges.get(value, "f32"), rows)
        self.held[edge] = value
        return edge

    def read(self, value: Value) -> Edge:
        if isinstance(self.waiting.get(value), Norm):  # between the two halves of a low-rank projection
            norm = self.claim(value, Norm)
            source = self.gather("reduced", norm.source)
            self.stages.append(_stages.NormStage(self.write(value, "renormed"), source, _whole(norm)))
        for edge, held in self.held.items():
            if held == value:
                return edge
        raise _unsupported(value, "it is not in a buffer when a later stage needs it")

    def operand(self, value: Value, weight: Matrix) -> Edge:
        """The value with its columns in the order that the matrix stores them in."""
        source = self.read(value)
        if weight.order is None:
            return source
        edge, contents = replace(source, role="permuted", width=weight.columns), (value, weight.order.tobytes())
        if self.permuted.get(edge) != contents:
            self.permuted[edge] = contents
            self.stages.append(_stages.PermuteStage(edge, source, weight.order))
        return edge

    def claim(self, value: Value, kind: type[_Kind]) -> _Kind:
        operation = self.waiting.pop(value, None)
        if not isinstance(operation, kind):
            raise _unsupported(value, f"it must come from a {kind.__name__} that feeds nothing else")
        return operation

    def gather(self, role: str, *values: Value) -> Edge:
        """Project these values, side by side."""
        edge = Edge(role, sum(value.width for value in values), rows=self.rows)
        self.store([self.claim(value, Linear) for value in values], edge)
        return edge

    def store(self, linears: Sequence[Linear], output: Edge) -> None:
        """Side by side in `output`. Neighbours that can share a kernel become one matrix."""
        column = 0
        for (source, _, gains), neighbours in groupby(linears, _kind):
            run = list(neighbours)
            weight, biases = stack([linear.weight for linear in run]), _biases(run)
            bias = np.concatenate(biases) if biases else None
            stage = ProjectStage(output, self.operand(source, weight), weight, bias, "store", column, gains=gains)
            self.stages.append(replace(stage, partial=run[0].partial))
            column += weight.rows

    def rotated(self, value: Value, head_size: int) -> tuple[Value, Scaling | None, Rope]:
        """What makes a query or a key: a projection, perhaps a norm of each head, and a rope."""
        rope, scaling = self.claim(value, Rope), None
        if rope.head_size != head_size:
            raise _unsupported(value, "its rope and its attention disagree on the head size")
        value = rope.source
        if isinstance(self.waiting.get(value), Norm):
            norm = self.claim(value, Norm)
            if len(norm.weight) != head_size:
                raise _unsupported(value, "its norm is not one head wide")
            value, scaling = norm.source, Scaling(norm.weight, norm.epsilon)
        return value, scaling, rope

    def attention(self, attention: _graph.Attention) -> None:
        size = attention.head_size
        query, query_scaling, rope = self.rotated(attention.query, size)
        key, key_scaling, key_rope = self.rotated(attention.key, size)
        if _turning(rope) != _turning(key_rope):
            raise _unsupported(attention.output, "its queries and keys have different ropes")
        source = self.gather("qkv", query, key, attention.value, *filter(None, [attention.gate]))
        scales = self.dtypes.cache_scales.get(attention.output)
        self.stages.append(
            _stages.AttendStage(
                output=self.write(attention.output, "attended"),
                source=source,
                heads=query.width // size,
                kv_heads=key.width // size,
                head_size=size,
                scale=attention.scale,
                frequencies=rope.frequencies,
                query_scaling=query_scaling,
                key_scaling=key_scaling,
                cache_dtype=self.dtypes.cache,
                gain=rope.gain,
                long_frequencies=rope.long_frequencies,
                window=attention.window,
                cap=attention.cap,
                sinks=attention.sinks,
                gated=attention.gate is not None,
                axes=rope.axes if self.images else None,
                mutual=attention.mutual and self.images,
                fp8_scales=(scales[0], scales[1]) if scales else None,
            )
        )

    def latent_attention(self, attention: _graph.LatentAttention) -> None:
        source, cache = self.gather("qkv", attention.query, attention.compressed), self.dtypes.cache
        key_up, value_up = (narrowed(up, absorbed_type(cache)) for up in _graph.matrices_of(attention))
        latent = replace(attention.latent, key_up=key_up, value_up=value_up)
        (scale,) = self.dtypes.cache_scales.get(attention.output, [None])
        self.stages.append(_stages.LatentStage(self.write(attention.output, "attended"), source, latent, cache, scale))

    def delta_net(self, net: _graph.DeltaNet) -> None:
        source = self.gather("mixed", net.mixed, net.gate, net.beta, net.decay)
        self.stages.append(_stages.DeltaStage(self.write(net.output, "attended"), source, net.rule))

    def gate(self, operation: _graph.Gate) -> None:
        gate, up = self.claim(operation.gate, Linear), self.claim(operation.up, Linear)
        if _kind(gate) != _kind(up):
            both = Edge("gate_up", 2 * operation.output.width)
            self.store([gate, up], both)
            output = self.write(operation.output, "hidden")
            self.stages.append(_stages.GateStage(output, both, operation.activation, operation.gain))
            return
        weight, bias = _banks.gated(Affine(gate.weight, gate.bias), Affine(up.weight, up.bias))
        source, output = self.operand(gate.source, weight), self.write(operation.output, "hidden")
        gains = gate.gains._replace(gated=operation.gain)
        self.stages.append(ProjectStage(output, source, weight, bias, "gate", 0, operation.activation, gains=gains))

    def add(self, add: _graph.Add) -> None:
        residual = self.read(add.residual)
        if residual.role != "residual":
            raise _unsupported(add.output, "only the residual stream can be added to")
        match self.waiting.get(add.update):
            case Norm():
                norm = self.claim(add.update, Norm)
                self.stages.append(_stages.NormAddStage(residual, self.gather("update", norm.source), _whole(norm)))
            case _graph.Experts():
                self.experts(self.claim(add.update, _graph.Experts), residual)
            case _:
                self.accumulate(self.claim(add.update, Linear), residual)
        self.held[residual] = add.output

    def accumulate(self, update: Linear, residual: Edge) -> None:
        stage = ProjectStage(residual, self.operand(update.source, update.weight), update.weight, update.bias, "add")
        self.stages.append(replace(stage, gains=update.gains, partial=update.partial))

    def carried(self, carried: _graph.Carried) -> None:
        scaling = Scaling(carried.weight if self.program == DRAFT else carried.own_weight, carried.epsilon)
        output, residual = self.write(carried.output, "carried"), Edge("residual", carried.output.width)
        self.stages.append(_stages.NormStage(output, residual, scaling, picks="carried_rows"))

    def joined(self, linear: Linear) -> None:
        """It starts a residual stream. The matrix is cut between the two rows, so that they need not be joined."""
        join, parts, start = self.claim(linear.source, _graph.Join), list[Linear](), 0
        for role, half in (("normed", join.first), ("joined", join.second)):
            norm = self.claim(half, Norm)
            self.stages.append(_stages.NormStage(self.write(half, role), self.read(norm.source), _whole(norm)))
            weight = columns_of(linear.weight, range(start, start + half.width))
            parts.append(replace(linear, source=half, weight=replace(weight, name=f"{weight.name}#{len(parts)}")))
            start += half.width
        residual = self.write(linear.output, "residual")
        self.store(parts[:1], residual)
        self.accumulate(replace(parts[1], bias=None), residual)

    def experts(self, layer: _graph.Experts, residual: Edge) -> None:
        shared = self.gather("update", layer.shared) if layer.shared else None
        logits = self.gather("routing", layer.logits, *filter(None, [layer.shared_gate]))
        self.stages.append(
            _stages.ExpertsStage(
                output=residual,
                source=self.read(layer.source),
                logits=logits,
                routing=layer.routing,
                first=tuple(replace(bank, gains=layer.first_gains) for bank in _banks.first_banks(layer)),
                inner=Edge("inner", layer.inner.width, self.dtypes.edges.get(layer.inner, "f32")),
                down=tuple(replace(bank, gains=layer.down_gains) for bank in _banks.down_banks(layer)),
                activation=layer.activation,
                shared=shared,
                shared_gated=layer.shared_gate is not None,
            )
        )


def _kind(linear: Linear) -> tuple[Value, object, Gains]:
    return linear.source, linear.weight.kind, linear.gains


def _whole(norm: Norm) -> Scaling:
    if len(norm.weight) != norm.source.width:
        raise _unsupported(norm.output, "only queries and keys are normed by head")
    return Scaling(norm.weight, norm.epsilon)


def _turning(rope: Rope) -> tuple[object, ...]:
    tables = rope.frequencies, rope.long_frequencies, rope.axes
    return rope.gain, *(None if each is None else each.tolist() for each in tables)


def _biases(linears: Sequence[Linear]) -> list[Vector]:
    """A bias for each, with zeros for those that lack one; or nothing if all do."""
    if all(linear.bias is None for linear in linears):
        return []
    return [np.zeros(each.weight.rows, np.float32) if each.bias is None else each.bias for each in linears]
