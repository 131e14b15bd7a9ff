"""One rank's part of a graph, for tensor parallelism. Its blocks give updates that the ranks must add up.

A rank has some heads of each mixer, some of each MLP's and each expert's width, and some of the vocabulary.
Norms, routers, the narrow projections of latent attention and the first projection of a tower or a draft are whole
on every rank.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qcompile._architectures.builder import part
from qcompile._columns import Indices, columns_of, inputs_of, zeroed
from qcompile._graph import (
    Activate,
    Affine,
    Attention,
    DeltaNet,
    Embed,
    Expert,
    Experts,
    Gate,
    Graph,
    LatentAttention,
    Linear,
    Norm,
    Operation,
    PatchAttention,
    Rope,
    Value,
)
from qcompile._matrix import Matrix, pick
from qcompile._split import shares


class Shard(NamedTuple):
    graph: Graph
    values: dict[Value, Value]  # its own, for each of the whole graph's


def vocabulary_shares(vocabulary: int, ranks: int) -> list[range]:
    parts = shares.of_width(vocabulary, ranks)
    return parts if all(parts) else shares.evenly(vocabulary, ranks)


def shard(graph: Graph, rank: int, ranks: int) -> Shard:
    tokens, values = vocabulary_shares(graph.operations[-1].output.width, ranks)[rank], {}

    def cut(wholes: Sequence[Operation]) -> list[Operation]:
        operations = list(map(_Cutter(wholes, rank, ranks, tokens).rewritten, wholes))
        for whole, own in zip(wholes, operations, strict=True):
            values[whole.output] = own.output
            if isinstance(whole, Experts | LatentAttention) and isinstance(own, Experts | LatentAttention):
                values[whole.inner] = own.inner
        return operations

    return Shard(graph.rewritten(cut), values)


class _Cutter:
    """A rank that is left without heads or columns repeats the first rank's, and multiplies them by zeros.

    So all ranks have the same stages, caches and routers.
    """

    def __init__(self, operations: Sequence[Operation], rank: int, ranks: int, tokens: range) -> None:
        self.rank, self.ranks, self.tokens = rank, ranks, tokens
        self.makers = {operation.output: operation for operation in operations}
        self.readers = {each.source: each for each in operations if isinstance(each, Linear)}
        self.kept: dict[Value, Indices] = {}  # the columns that this rank has, of values that are cut
        self.spare: set[Value] = set()
        self.changes: dict[Operation, dict[str, object]] = {}
        for operation in operations:
            match operation:
                case Embed():  # so they end in logits
                    self.kept[operations[-1].output] = tokens
                case Attention():
                    self.attention(operation)
                case LatentAttention():
                    self.latent_attention(operation)
                case DeltaNet():
                    self.delta_net(operation)
                case Gate():
                    self.hidden(operation.output, operation.gate, operation.up)
                case Activate():
                    self.hidden(operation.output, operation.source)
                case PatchAttention():
                    heads = operation.output.width // operation.head_size
                    columns = _spread(self.heads(operation.output, heads, heads).own, operation.head_size)
                    self.keep(columns, operation.output, operation.query, operation.key, operation.value)
                case Experts():
                    self.experts(operation)

    def keep(self, columns: Indices, *values: Value | None) -> None:
        """Also of all that they are made from, back to a projection."""
        for value in filter(None, values):
            self.kept[value] = columns
            if isinstance(maker := self.makers[value], Rope | Norm):
                self.keep(columns, maker.source)

    def columns(self, value: Value) -> range:
        parts = shares.of_width(value.width, self.ranks)
        if not parts[self.rank]:
            self.spare.add(value)
        return parts[self.rank] or parts[0]

    def hidden(self, output: Value, *sources: Value) -> None:
        self.keep(inputs_of(self.readers[output].weight, self.columns(output)), output, *sources)

    def heads(self, output: Value, heads: int, key_heads: int) -> shares.Heads:
        parts = shares.of_heads(heads, key_heads, self.ranks)
        if not parts[self.rank].own:
            self.spare.add(output)
            return parts[0]
        return parts[self.rank]

    def attention(self, attention: Attention) -> None:
        size = attention.head_size
        own, shared = self.heads(attention.output, attention.query.width // size, attention.key.width // size)
        self.keep(_spread(own, size), attention.output, attention.query, attention.gate)
        self.keep(_spread(shared, size), attention.key, attention.value)
        self.changes[attention] = {"sinks": None if attention.sinks is None else attention.sinks[own]}

    def latent_attention(self, attention: LatentAttention) -> None:
        latent = attention.latent
        own, _ = self.heads(attention.output, latent.heads, 1)
        self.keep(_spread(own, latent.plain + latent.turned), attention.query)
        self.keep(values := _spread(own, latent.value_size), attention.output)
        key_up, value_up = _rows(latent.key_up, _spread(own, latent.rank)), _rows(latent.value_up, values)
        self.changes[attention] = {"latent": replace(latent, heads=len(own), key_up=key_up, value_up=value_up)}

    def delta_net(self, net: DeltaNet) -> None:
        rule = net.rule
        grouped, shared = self.heads(net.output, rule.value_heads, rule.key_heads)
        own: Indices = grouped
        if rule.tiled:
            key_head, turn = np.divmod(np.array(grouped), rule.value_heads // rule.key_heads)
            own = np.sort(turn * rule.key_heads + key_head)
        keys, values = np.asarray(_spread(shared, rule.key_size)), _spread(own, rule.value_size)
        all_keys = rule.key_heads * rule.key_size
        channels = np.concatenate([keys, all_keys + keys, 2 * all_keys + np.asarray(values)])
        self.keep(channels, net.mixed)
        self.keep(values, net.output, net.gate)
        self.keep(own, net.beta, net.decay)
        by_head = {"rates": rule.rates[own], "decay_bias": rule.decay_bias[own]}
        rule = replace(rule, key_heads=len(shared), convolution=rule.convolution[channels], **by_head)  # type: ignore[arg-type]
        self.changes[net] = {"rule": rule}

    def experts(self, layer: Experts) -> None:
        stored = self.columns(layer.inner)
        spare = layer.inner in self.spare

        def cut(gate: Affine, up: Affine, down: Affine) -> Expert:
            inputs = inputs_of(down.weight, stored)
            return Expert(_outputs(gate, inputs), _outputs(up, inputs), self.partial(down, inputs, spare))

        self.changes[layer] = {"experts": tuple(cut(*expert) for expert in layer.experts)}

    def partial(self, whole: Affine, inputs: Indices, spare: bool) -> Affine:
        """The bias is added once, by the first rank."""
        weight = columns_of(whole.weight, inputs)
        return Affine(zeroed(weight) if spare else weight, None if self.rank else whole.bias)

    def rewritten(self, operation: Operation) -> Operation:
        changes = self.changes.get(operation, {})
        if isinstance(operation, Embed):
            changes = {"table": _rows(operation.table, self.tokens)}
        elif isinstance(operation, Linear):
            affine = Affine(operation.weight, operation.bias)
            if operation.output in self.kept:
                affine = _outputs(affine, self.kept[operation.output])
            if operation.source in self.kept:
                affine = self.partial(affine, self.kept[operation.source], operation.source in self.spare)
            changes = affine._asdict() | {"partial": operation.source in self.kept}
        narrowed = {
            field: Value(value.name, len(self.kept[value]))
            for field, value in vars(operation).items()
            if isinstance(value, Value) and value in self.kept
        }
        return replace(operation, **changes, **narrowed)  # type: ignore[arg-type]


def _spread(heads: Indices, size: int) -> Indices:
    """The columns of these heads."""
    if isinstance(heads, range):
        return range(heads.start * size, heads.stop * size)
    return (heads[:, None] * size + np.arange(size)).ravel()


def _rows(whole: Matrix, rows: Indices) -> Matrix:
    return pick(whole, whole.name, rows)


def _outputs(whole: Affine, rows: Indices) -> Affine:
    return part(whole, whole.weight.name, rows)
