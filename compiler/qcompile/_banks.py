"""Gather a layer's experts into the few large matrices that kernels index by expert."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from qcompile._graph import Affine, Experts
from qcompile._matrix import interleave, spaced
from qcompile._stages import BANK_ROWS, GATE_RUN, Bank
from qcompile_kernels.encoding import Encoding


def gated(gate: Affine, up: Affine) -> Affine:
    """One matrix for the gate epilogue. The two must be of one kind."""
    weight = interleave(gate.weight, up.weight, GATE_RUN)
    if gate.bias is None and up.bias is None:
        return Affine(weight)
    halves = np.zeros((2, weight.rows // 2), np.float32)
    for half, bias in zip(halves, (gate.bias, up.bias), strict=True):
        half[: gate.weight.rows] = 0 if bias is None else bias
    return Affine(weight, halves.reshape(2, -1, GATE_RUN).swapaxes(0, 1).ravel())


def first_banks(layer: Experts) -> tuple[Bank, ...]:
    name, experts = layer.output.name, layer.experts
    if all(gate.weight.kind == up.weight.kind for gate, up, _ in experts):
        return _banks(f"{name}.gate*up", [gated(gate, up) for gate, up, _ in experts], "gate")
    gates = _banks(f"{name}.gate", [expert.gate for expert in experts], "store")
    return gates + _banks(f"{name}.up", [expert.up for expert in experts], "store", layer.inner.width)


def down_banks(layer: Experts) -> tuple[Bank, ...]:
    return _banks(f"{layer.output.name}.down", [expert.down for expert in layer.experts], "store")


def _banks(name: str, parts: Sequence[Affine], epilogue: Literal["store", "gate"], column: int = 0) -> tuple[Bank, ...]:
    members: dict[Encoding, list[int]] = defaultdict(list)
    for index, part in enumerate(parts):
        members[part.weight.encoding].append(index)
    rows, columns = parts[0].weight.rows, parts[0].weight.columns
    stride, banks = -(-rows // BANK_ROWS) * BANK_ROWS, []
    for number, indices in enumerate(members.values()):
        weights, biases = [parts[index].weight for index in indices], [parts[index].bias for index in indices]
        bias = orders = None
        if any(each is not None for each in biases):
            bias = np.zeros(len(indices) * stride, np.float32)
            for row, each in zip(bias.reshape(-1, stride), biases, strict=True):
                row[:rows] = 0 if each is None else each
        if any(weight.order is not None for weight in weights):
            orders = np.array([np.arange(columns) if w.order is None else w.order for w in weights], np.int32)
        weight = spaced(weights, f"{name}#{number}" if number else name, stride)
        banks.append(Bank(tuple(indices), weight, rows, bias, orders, epilogue, column))
    return tuple(banks)
