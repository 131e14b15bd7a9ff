"""Fold a graph's operations into the few stages that targets have kernels for."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

import numpy as np

from qcompile._dtypes import Dtypes
from qcompile._errors import CompileError
from qcompile._graph import Add, Attention, Embed, Gate, Graph, Linear, Norm, Operation, Rope, Value, Vector
from qcompile._matrix import Matrix, interleave, stack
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

_Kind = TypeVar("_Kind", bound=Operation)


def fuse(graph: Graph, dtypes: Dtypes | None = None) -> list[Stage]:
    """Reads no matrix. Without `dtypes`, edges are f32 and the cache is f16."""
    fuser = _Fuser(graph, dtypes or Dtypes({}, "f16", ()))
    for operation in graph.operations:
        fuser.visit(operation)
    for left_over in fuser.waiting:
        raise _unsupported(left_over, "no stage uses it")
    return fuser.stages


def _unsupported(value: Value, why: str) -> CompileError:
    return CompileError(f"No kernel computes {value.name}: {why}. This arrangement of layers is not supported.")


class _Fuser:
    """Projections, ropes and head norms wait until the operation that ends their stage claims them."""

    def __init__(self, graph: Graph, dtypes: Dtypes) -> None:
        self.dtypes = dtypes
        self.head = graph.operations[-1]
        self.stages: list[Stage] = []
        self.waiting: dict[Value, Operation] = {}
        self.held: dict[Edge, Value] = {}  # equal edges share storage, so each holds only its latest value
        self.permuted: dict[Edge, tuple[Value, bytes]] = {}  # likewise, with the order that the value is in

    def visit(self, operation: Operation) -> None:
        match operation:
            case Embed():
                if operation.table.order is not None:
                    raise _unsupported(operation.output, "an embedding cannot have act-order")
                self.stages.append(EmbedStage(self.write(operation.output, "residual"), operation.table))
            case Norm() if operation.source not in self.waiting:
                self.norm(operation)
            case Attention():
                self.attention(operation)
            case Gate():
                self.gate(operation)
            case Add():
                self.add(operation)
            case Linear() if operation is self.head:
                source = self.read(operation.source)
                if source.rows != "outputs":
                    raise _unsupported(operation.output, "the head must follow a norm")
                self.store([operation], Edge("logits", operation.output.width, rows="outputs"))
            case _:
                self.waiting[operation.output] = operation

    def write(self, value: Value, role: str) -> Edge:
        for_head = role == "normed" and isinstance(self.head, Linear) and value == self.head.source
        edge = Edge(role, value.width, self.dtypes.edges.get(value, "f32"), "outputs" if for_head else "tokens")
        self.held[edge] = value
        return edge

    def read(self, value: Value) -> Edge:
        for edge, held in self.held.items():
            if held == value:
                return edge
        raise _unsupported(value, "it is not in a buffer when a later stage needs it")

    def operand(self, value: Value, weight: Matrix) -> Edge:
        """The value with its columns in the order that the matrix stores them in."""
        source = self.read(value)
        if weight.order is None:
            return source
        edge, contents = replace(source, role="permuted"), (value, weight.order.tobytes())
        if self.permuted.get(edge) != contents:
            self.permuted[edge] = contents
            self.stages.append(PermuteStage(edge, source, weight.order))
        return edge

    def claim(self, value: Value, kind: type[_Kind]) -> _Kind:
        operation = self.waiting.pop(value, None)
        if not isinstance(operation, kind):
            raise _unsupported(value, f"it must come from a {kind.__name__} that feeds nothing else")
        return operation

    def norm(self, norm: Norm) -> None:
        if len(norm.weight) != norm.source.width:
            raise _unsupported(norm.output, "only queries and keys are normed by head")
        source = self.read(norm.source)
        self.stages.append(NormStage(self.write(norm.output, "normed"), source, Scaling(norm.weight, norm.epsilon)))

    def store(self, linears: Sequence[Linear], output: Edge) -> None:
        """Side by side in `output`. Neighbours that can share a kernel become one matrix."""
        column = 0
        for (source, _), neighbours in groupby(linears, lambda linear: (linear.source, linear.weight.kind)):
            run = list(neighbours)
            weight, biases = stack([linear.weight for linear in run]), _biases(run)
            bias = np.concatenate(biases) if biases else None
            self.stages.append(ProjectStage(output, self.operand(source, weight), weight, bias, "store", column))
            column += weight.rows

    def rotated(self, value: Value, head_size: int) -> tuple[Linear, Scaling | None, Vector]:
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
        return self.claim(value, Linear), scaling, rope.frequencies

    def attention(self, attention: Attention) -> None:
        size = attention.head_size
        query, query_scaling, frequencies = self.rotated(attention.query, size)
        key, key_scaling, key_frequencies = self.rotated(attention.key, size)
        if not np.array_equal(frequencies, key_frequencies):
            raise _unsupported(attention.output, "its queries and keys have different ropes")
        linears = [query, key, self.claim(attention.value, Linear)]
        source = Edge("qkv", sum(linear.output.width for linear in linears))
        self.store(linears, source)
        self.stages.append(
            AttendStage(
                output=self.write(attention.output, "attended"),
                source=source,
                heads=query.output.width // size,
                kv_heads=key.output.width // size,
                head_size=size,
                scale=attention.scale,
                frequencies=frequencies,
                query_scaling=query_scaling,
                key_scaling=key_scaling,
                cache_dtype=self.dtypes.cache,
            )
        )

    def gate(self, operation: Gate) -> None:
        gate, up = self.claim(operation.gate, Linear), self.claim(operation.up, Linear)
        if (gate.source, gate.weight.kind) != (up.source, up.weight.kind):
            both = Edge("gate_up", 2 * operation.output.width)
            self.store([gate, up], both)
            self.stages.append(GateStage(self.write(operation.output, "hidden"), both, operation.activation))
            return
        weight, bias = interleave(gate.weight, up.weight, GATE_RUN), None
        if biases := _biases([gate, up]):
            runs = [np.pad(half, (0, -len(half) % GATE_RUN)).reshape(-1, GATE_RUN) for half in biases]
            bias = np.stack(runs, axis=1).ravel()
        source, output = self.operand(gate.source, weight), self.write(operation.output, "hidden")
        self.stages.append(ProjectStage(output, source, weight, bias, "gate", activation=operation.activation))

    def add(self, add: Add) -> None:
        update, residual = self.claim(add.update, Linear), self.read(add.residual)
        if residual.role != "residual":
            raise _unsupported(add.output, "only the residual stream can be added to")
        source = self.operand(update.source, update.weight)
        self.stages.append(ProjectStage(residual, source, update.weight, update.bias, "add"))
        self.held[residual] = add.output


def _biases(linears: Sequence[Linear]) -> list[Vector]:
    """A bias for each, with zeros for those that lack one; or nothing if all do."""
    if all(linear.bias is None for linear in linears):
        return []
    return [np.zeros(each.weight.rows, np.float32) if each.bias is None else each.bias for each in linears]
