"""The graph after fusion and dtype resolution: what a target turns into launches."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qcompile._graph import Activation, Vector
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Float

GATE_RUN = 8  # a gated matrix alternates this many gate rows with as many up rows


@dataclass(frozen=True)
class Edge:
    """Activations between stages. Equal edges share storage, so every layer reuses the same few.

    Only an edge that a projection reads may have a 16-bit type, and only on a GPU.
    """

    role: str  # "residual", "normed", "qkv", "attended", "gate_up", "hidden", "permuted", "logits"
    width: int
    dtype: Float = "f32"
    rows: Literal["tokens", "outputs"] = "tokens"  # a row for every token, or only for those that need logits


@dataclass(frozen=True, eq=False)
class Scaling:
    """An RMS norm's parameters."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class EmbedStage:
    output: Edge
    table: Matrix


@dataclass(frozen=True, eq=False)
class NormStage:
    """Going from a "tokens" edge to an "outputs" edge, it also picks the step's output rows."""

    output: Edge
    source: Edge
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class PermuteStage:
    """output[j] = source[order[j]], for a matrix that is stored in that order. The edges differ only in role."""

    output: Edge
    source: Edge
    order: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class ProjectStage:
    """`y = weight @ source + bias`, and then one of:

    store:  output[column : column + weight.rows] = y
    add:    output += y
    gate:   output = activation(gate rows of y) * up rows of y, interleaved by GATE_RUN (the bias too)
    """

    output: Edge
    source: Edge
    weight: Matrix
    bias: Vector | None
    epilogue: Literal["store", "add", "gate"]
    column: int = 0
    activation: Activation = "silu"


@dataclass(frozen=True, eq=False)
class GateStage:
    """For gate and up matrices that cannot fuse. The source holds all of gate, then all of up."""

    output: Edge
    source: Edge
    activation: Activation


@dataclass(frozen=True, eq=False)
class AttendStage:
    """The source holds all queries, then keys, then values. Norm the heads, rotate, cache, and attend."""

    output: Edge
    source: Edge
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    frequencies: Vector  # as in the graph's Rope
    query_scaling: Scaling | None
    key_scaling: Scaling | None
    cache_dtype: Float


Stage = EmbedStage | NormStage | PermuteStage | ProjectStage | GateStage | AttendStage
