"""A model as a list of coarse operations. It names no format and no target."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qcompile._matrix import Matrix

Vector = NDArray[np.float32]
Activation = Literal["silu"]


@dataclass(frozen=True)
class Value:
    """One row of `width` numbers for each token. Exactly one operation writes it."""

    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Embed:
    output: Value
    table: Matrix


@dataclass(frozen=True, eq=False)
class Norm:
    """RMS norm of each `len(weight)`-wide slice of the row, so it serves for single heads too."""

    output: Value
    source: Value
    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Linear:
    output: Value
    source: Value
    weight: Matrix
    bias: Vector | None = None


@dataclass(frozen=True, eq=False)
class Rope:
    """In each head, turn elements i and i + len(frequencies) by the angle position * frequencies[i]."""

    output: Value
    source: Value
    head_size: int
    frequencies: Vector


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention. Consecutive query heads share a key and value head."""

    output: Value
    query: Value
    key: Value
    value: Value
    head_size: int
    scale: float


@dataclass(frozen=True, eq=False)
class Gate:
    """activation(gate) * up"""

    output: Value
    gate: Value
    up: Value
    activation: Activation


@dataclass(frozen=True, eq=False)
class Add:
    """residual + update"""

    output: Value
    residual: Value
    update: Value


Operation = Embed | Norm | Linear | Rope | Attention | Gate | Add


@dataclass(frozen=True)
class Graph:
    architecture: str
    operations: tuple[Operation, ...]  # in order; the last one writes the logits
    context: int  # the length that the model was trained for
