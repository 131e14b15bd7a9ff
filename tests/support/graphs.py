"""Small random graphs, built in memory with no checkpoint."""

from dataclasses import replace

import numpy as np

from qcompile._graph import Add, Attention, Embed, Gate, Graph, Linear, Norm, Rope, Value
from qcompile._matrix import Matrix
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
):
    """A Llama-like decoder. Options go by projection: q, k, v, o, gate, up, down, head. `orders` seed act-order."""
    rng, operations, head_size = np.random.default_rng(seed), [], 32
    frequencies = (1e4 ** -np.linspace(0, 1, head_size // 2, endpoint=False)).astype(np.float32)

    def emit(kind, name, size, *arguments):
        operations.append(kind(Value(name, size), *arguments))
        return operations[-1].output

    def linear(name, source, rows):
        role = name.rpartition(".")[2]
        chosen, gain = (encodings or {}).get(role, encoding), (gains or {}).get(role, 1.0)
        bias = rng.normal(0, 0.5, rows).astype(np.float32) if role in biased else None
        matrix = random_matrix(name, rows, source.width, chosen, rng, gain)
        if role in (orders or {}):
            order = np.random.default_rng(orders[role]).permutation(source.width)
            matrix = replace(matrix, order=order.astype(np.int32))
        return emit(Linear, name, rows, source, matrix, bias)

    def norm(name, source, size):
        return emit(Norm, name, source.width, source, rng.uniform(0.5, 1.5, size).astype(np.float32), 1e-5)

    def rotated(name, source, heads):
        value = linear(name, source, heads * head_size)
        value = norm(f"{name}.normed", value, head_size) if head_norms else value
        return emit(Rope, f"{name}.rotated", value.width, value, head_size, frequencies)

    stream = emit(Embed, "embedded", width, random_matrix("table", vocabulary, width, encoding, rng, width**0.5))
    for layer in range(layers):
        normed = norm(f"{layer}.normed", stream, width)
        query, key = rotated(f"{layer}.q", normed, 4), rotated(f"{layer}.k", normed, 2)
        value = linear(f"{layer}.v", normed, key.width)
        attended = emit(Attention, f"{layer}.attended", query.width, query, key, value, head_size, head_size**-0.5)
        stream = emit(Add, f"{layer}.middle", width, stream, linear(f"{layer}.o", attended, width))
        normed = norm(f"{layer}.renormed", stream, width)
        gate, up = linear(f"{layer}.gate", normed, hidden), linear(f"{layer}.up", normed, hidden)
        gated = emit(Gate, f"{layer}.gated", hidden, gate, up, "silu")
        stream = emit(Add, f"{layer}.end", width, stream, linear(f"{layer}.down", gated, width))
    linear("head", norm("final", stream, width), vocabulary)
    return Graph("random", tuple(operations), context)
