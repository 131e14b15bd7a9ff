"""Models whose numbers lie far outside f16, in every place where a GPU holds 16 bits."""

from dataclasses import replace

import numpy as np

from qcompile._graph import Affine, DeltaNet, Expert, Experts, LatentAttention, Linear, Norm
from qcompile_kernels.encoding import Block, Encoding

LARGE = 2.0**18


def times(matrix, factor):
    block = matrix.read(0, matrix.rows)
    if matrix.encoding.quantized:
        encoding = replace(matrix.encoding, scale="f32")
        block = Block(encoding, block.codes, block.scales.astype(np.float32) * np.float32(factor))
    else:
        block = Block(encoding := Encoding.dense("f32"), block.weights() * np.float32(factor))
    return replace(matrix, encoding=encoding, read=lambda start, stop: block[start:stop])


def stretched(graph, factor=LARGE):
    """Normed rows, values and gated activations are `factor` times as large, and weights make up for it."""
    operations = []
    read = {operation.source for operation in graph.operations if isinstance(operation, Linear)}

    def part(affine, source, grows):
        bias = None if affine.bias is None else affine.bias * np.float32(factor if grows else 1)
        return Affine(times(affine.weight, factor ** (grows - source)), bias)

    for operation in graph.operations:
        name = operation.output.name
        if isinstance(operation, Norm) and operation.output in read:
            operation = replace(operation, weight=operation.weight * np.float32(factor))
        elif isinstance(operation, Linear):
            weight, bias = part(operation, True, name.endswith((".v", ".kv", ".up")))
            operation = replace(operation, weight=weight, bias=bias)
        elif isinstance(operation, DeltaNet):
            operation = replace(operation, rule=replace(operation.rule, norm=operation.rule.norm * np.float32(factor)))
        elif isinstance(operation, LatentAttention):
            old = operation.latent
            latent = replace(old, norm=old.norm * np.float32(factor), scale=old.scale / factor)
            latent = replace(latent, epsilon=old.epsilon * factor**2)
            operation = replace(operation, latent=latent)
        elif isinstance(operation, Experts):
            clamped = not isinstance(operation.activation, str)
            experts = (
                Expert(part(gate, True, False), part(up, True, not clamped), part(down, not clamped, False))
                for gate, up, down in operation.experts
            )
            operation = replace(operation, experts=tuple(experts))
        operations.append(operation)
    return replace(graph, operations=tuple(operations))
