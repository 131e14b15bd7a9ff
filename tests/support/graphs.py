"""Small random graphs, built in memory with no checkpoint."""

from dataclasses import replace
from functools import partial

import numpy as np

from qcompile import _graph
from qcompile._graph import Add, Affine, Attention, Embed, Gate, Graph, Linear, Norm, Rope, Routing, Value
from qcompile._matrix import Matrix
from qcompile_kernels.activation import ClampedSwiglu
from qcompile_kernels.encoding import Block, Encoding

F32, F16, BF16 = (Encoding.dense(dtype) for dtype in ("f32", "f16", "bf16"))
INT4 = Encoding("int", 4, 32, "f16")
INT8 = Encoding("int", 8, 32, "f16")


def random_matrix(name, rows, columns, encoding, rng, gain=1.0):
    spread = gain / columns**0.5
    if encoding.quantized:
        codes = rng.integers(1, 1 << encoding.bits, (rows, columns), np.uint8)
        scales = rng.uniform(0.5, 1.5, (rows, -(-columns // encoding.group))) * spread * 3.5 / (1 << encoding.bits)
        block = Block(encoding, codes, scales.astype(np.float16))
    else:
        values = rng.normal(0, spread, (rows, columns)).astype(np.float32)
        stored = {"f32": values, "bf16": (values.view(np.uint32) >> 16).astype(np.uint16)}.get(encoding.values)
        block = Block(encoding, values.astype(np.float16) if stored is None else stored)
    return Matrix(name, rows, columns, encoding, lambda start, stop: block[start:stop])


class _Maker:
    """Options go by a matrix's role, the last part of its name. For one expert, "3.up" goes before "up"."""

    def __init__(self, encoding, encodings, gains, orders, biased, seed):
        self.encoding, self.encodings, self.gains, self.orders = encoding, encodings or {}, gains or {}, orders or {}
        self.biased, self.rng, self.operations = biased, np.random.default_rng(seed), []

    def emit(self, kind, name, size, *arguments, **options):
        self.operations.append(kind(Value(name, size), *arguments, **options))
        return self.operations[-1].output

    def uniform(self, low, high, size):
        return self.rng.uniform(low, high, size).astype(np.float32)

    def affine(self, name, rows, columns, expert=None):
        role = name.rpartition(".")[2]
        chosen = self.encodings.get(f"{expert}.{role}", self.encodings.get(role, self.encoding))
        bias = self.rng.normal(0, 0.5, rows).astype(np.float32) if role in self.biased else None
        matrix = random_matrix(name, rows, columns, chosen, self.rng, self.gains.get(role, 1.0))
        if role in self.orders:
            order = np.random.default_rng(self.orders[role] + 100 * (expert or 0)).permutation(columns)
            matrix = replace(matrix, order=order.astype(np.int32))
        return Affine(matrix, bias)

    def linear(self, name, source, rows):
        return self.emit(Linear, name, rows, source, *self.affine(name, rows, source.width))

    def norm(self, name, source, size=None):
        return self.emit(Norm, name, source.width, source, self.uniform(0.5, 1.5, size or source.width), 1e-5)

    def mlp(self, name, source, hidden, activation):
        gate, up = self.linear(f"{name}.gate", source, hidden), self.linear(f"{name}.up", source, hidden)
        return self.linear(f"{name}.down", self.emit(Gate, f"{name}.gated", hidden, gate, up, activation), source.width)


def _frequencies(count):
    return (1e4 ** -np.linspace(0, 1, count, endpoint=False)).astype(np.float32)


def attention(
    make,
    name,
    normed,
    *,
    heads=(4, 2),
    norms=False,
    size=32,
    turned=32,
    gain=1.0,
    long=False,
    sinks=False,
    gated=False,
    **options,
):
    def rotated(name, heads):
        value = make.linear(name, normed, heads * size)
        value = make.norm(f"{name}.normed", value, size) if norms else value
        short = _frequencies(turned // 2)
        return make.emit(Rope, f"{name}.rotated", value.width, value, size, short, gain, short / 3 if long else None)

    query, key = rotated(f"{name}.q", heads[0]), rotated(f"{name}.k", heads[1])
    value = make.linear(f"{name}.v", normed, key.width)
    options["gate"] = make.linear(f"{name}.z", normed, query.width) if gated else None
    options["sinks"] = make.uniform(-1, 3, heads[0]) if sinks else None
    return make.emit(Attention, f"{name}.attended", query.width, query, key, value, size, size**-0.5, **options)


def latent_attention(make, name, normed, *, low_rank=0, heads=3, rank=48, plain=32, turned=16, value_size=24):
    source = make.norm(f"{name}.ranked", make.linear(f"{name}.qa", normed, low_rank)) if low_rank else normed
    query = make.linear(f"{name}.q", source, heads * (plain + turned))
    compressed = make.linear(f"{name}.kv", normed, rank + turned)
    key_up = random_matrix(f"{name}.key_up", heads * rank, plain, F32, make.rng)
    value_up = random_matrix(f"{name}.value_up", heads * value_size, rank, F32, make.rng)
    norm, scale = make.uniform(0.5, 1.5, rank), (plain + turned) ** -0.5
    latent = _graph.Latent(heads, norm, 1e-6, key_up, value_up, _frequencies(turned // 2), 1.2, scale)
    return make.emit(_graph.LatentAttention, f"{name}.attended", heads * value_size, query, compressed, latent)


def delta_net(make, name, normed, *, tiled=False, key_heads=2, key_size=32, value_heads=4, value_size=24):
    channels, width = 2 * key_heads * key_size + value_heads * value_size, value_heads * value_size
    rule = _graph.DeltaRule(
        key_heads,
        key_size,
        convolution=make.uniform(-1, 1, (channels, 4)),
        rates=np.geomspace(0.01, 1, value_heads, dtype=np.float32),
        decay_bias=make.uniform(-1, 1, value_heads),
        norm=make.uniform(0.5, 1.5, value_size),
        epsilon=1e-6,
        tiled=tiled,
    )
    sizes = {"qkv": channels, "z": width, "beta": value_heads, "decay": value_heads}
    inputs = [make.linear(f"{name}.{role}", normed, rows) for role, rows in sizes.items()]
    return make.emit(_graph.DeltaNet, f"{name}.attended", width, *inputs, rule)


def _experts(make, name, normed, hidden, activation, count, routing, shared):
    """`shared` is None, "whole" or "gated"."""
    sizes = {"gate": (hidden, normed.width), "up": (hidden, normed.width), "down": (normed.width, hidden)}
    experts = tuple(
        _graph.Expert(*(make.affine(f"{name}.{index}.{role}", *size, index) for role, size in sizes.items()))
        for index in range(count)
    )
    logits = make.linear(f"{name}.router", normed, count)
    result = make.mlp(f"{name}.shared", normed, hidden + 24, activation) if shared else None
    gate = make.linear(f"{name}.share", normed, 1) if shared == "gated" else None
    return make.emit(_graph.Experts, name, normed.width, normed, logits, routing, experts, activation, result, gate)


def random_graph(
    encoding=INT4,
    *,
    encodings=None,
    gains=None,
    orders=None,
    biased=(),
    head_norms=False,
    layers=2,
    width=64,
    hidden=100,
    vocabulary=300,
    context=256,
    seed=0,
    mixers=None,
    activation="silu",
    post_norms=False,
    experts=0,
    routing=None,
    shared=None,
    embedding_scale=1.0,
    **options,
):
    """A Llama-like decoder. Options go by projection: q, k, v, o, gate, up, down, head. `orders` seed act-order.

    Layers take turns among `mixers`. With `experts`, there are also the roles router and share.
    """
    make = _Maker(encoding, encodings, gains, orders, biased, seed)
    mixers = mixers or [partial(attention, norms=head_norms)]

    def add(name, stream, update):
        return make.emit(Add, name, width, stream, make.norm(f"{name}.normed", update) if post_norms else update)

    table = random_matrix("table", vocabulary, width, encoding, make.rng, width**0.5 / embedding_scale)
    stream = make.emit(Embed, "embedded", width, table, embedding_scale)
    for layer in range(layers):
        attended = mixers[layer % len(mixers)](make, str(layer), make.norm(f"{layer}.normed", stream))
        stream = add(f"{layer}.middle", stream, make.linear(f"{layer}.o", attended, width))
        normed = make.norm(f"{layer}.renormed", stream)
        if experts:
            update = _experts(make, f"{layer}.experts", normed, hidden, activation, experts, routing, shared)
        else:
            update = make.mlp(str(layer), normed, hidden, activation)
        stream = add(f"{layer}.end", stream, update)
    make.linear("head", make.norm("final", stream), vocabulary)
    return Graph("random", tuple(make.operations), context, **options)


_TOP_TWO = Routing(2, "softmax", normalize=True)
_GROUPED = Routing(3, "sigmoid", True, 2.5, np.linspace(0.2, -0.2, 12, dtype=np.float32), 4, 2, 2)
_DENSE_ROUTER = {"router": F16, "share": F16}
# Between them, these use every operation and option. Each takes random_graph's arguments, which override its own.
FAMILIES = {
    "gemma": partial(
        random_graph,
        mixers=[partial(attention, norms=True, window=21, cap=1.5), partial(attention, norms=True, cap=1.5)],
        activation="gelu_tanh",
        post_norms=True,
        embedding_scale=8.0,
        logit_cap=3.0,
    ),
    "mistral": partial(random_graph, mixers=[partial(attention, window=70)]),
    "phi": partial(random_graph, mixers=[partial(attention, turned=24, gain=1.2, long=True)], long_rope=90),
    "experts": partial(random_graph, experts=8, routing=_TOP_TWO, encodings=_DENSE_ROUTER),
    "hybrid": partial(
        random_graph,
        mixers=[delta_net, partial(attention, norms=True, turned=8, gated=True)],
        experts=8,
        routing=_TOP_TWO,
        shared="gated",
        encodings=_DENSE_ROUTER | {"beta": F16, "decay": F16},
    ),
    "tiled-hybrid": partial(random_graph, mixers=[partial(delta_net, tiled=True), attention], layers=3),
    "latent": partial(
        random_graph,
        mixers=[partial(latent_attention, low_rank=64), latent_attention],
        experts=12,
        routing=_GROUPED,
        shared="whole",
        encodings=_DENSE_ROUTER,
    ),
    "gpt-oss": partial(
        random_graph,
        mixers=[partial(attention, sinks=True, window=9), partial(attention, sinks=True)],
        activation=ClampedSwiglu(1.5, 1.702),
        experts=6,
        routing=_TOP_TWO,
        biased=("q", "k", "v", "o", "router", "gate", "up", "down"),
        encodings=_DENSE_ROUTER,
    ),
    "uneven-experts": partial(
        random_graph,
        experts=5,
        routing=Routing(3, "softmax", normalize=False),
        encodings=_DENSE_ROUTER | {"1.up": INT8, "3.down": F16},
        orders={"gate": 1, "up": 1, "down": 2},
    ),
}
