"""The graph after fusion and dtype resolution: what a target turns into launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from qcompile._graph import DeltaRule, Gelu, Latent, Routing, Vector
from qcompile._matrix import Matrix
from qcompile_kernels.activation import Activation
from qcompile_kernels.encoding import Float
from qcompile_kernels.gains import NO_GAINS, Gains
from qrun._plan import TEXT, Rows

GATE_RUN = 8  # a gated matrix alternates this many gate rows with as many up rows
BANK_ROWS = 32  # each expert of a bank starts on a multiple of this, which suits every layout


@dataclass(frozen=True)
class Edge:
    """Activations between stages. Equal edges share storage, so every layer reuses the same few.

    Only an edge that a projection reads may have a 16-bit type, and only on a GPU.
    """

    role: str  # such as "residual", "normed" or "hidden"; targets know only NAMED_ROLES and SAMPLED
    width: int
    dtype: Float = "f32"
    rows: Rows = "tokens"  # "outputs" are the tokens that need logits


NAMED_ROLES = ("logits", "pixels", "embeddings", "spliced")  # the runtime finds their buffers by these names
TOWER_ROWS = ("patches", "image_tokens")
SAMPLED = Edge("sampled", 1, rows="outputs")  # the chosen tokens, which only a CollectiveStage names


@dataclass(frozen=True, eq=False)
class Scaling:
    """An RMS norm's parameters."""

    weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class EmbedStage:
    output: Edge
    table: Matrix
    scale: float = 1.0
    first: int | None = None  # if set, the table has only the tokens from this one on, and any other gives zeros


@dataclass(frozen=True, eq=False)
class NormStage:
    """Going from a "tokens" edge to an "outputs" edge, it also picks the step's output rows."""

    output: Edge
    source: Edge
    scaling: Scaling
    picks: str = ""  # if set, the step's input that gives each token's row of the source; the output is then float32


@dataclass(frozen=True, eq=False)
class NormAddStage:
    """output += norm(source). Both are float32."""

    output: Edge
    source: Edge
    scaling: Scaling


@dataclass(frozen=True, eq=False)
class CapStage:
    """output = cap * tanh(output / cap), on the logits."""

    output: Edge
    cap: float


@dataclass(frozen=True, eq=False)
class PermuteStage:
    """output[j] = source[order[j]], for a matrix that is stored in that order. An entry of -1 gives zero."""

    output: Edge
    source: Edge
    order: NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class ProjectStage:
    """`y = weight @ source + bias`, and then one of:

    store:  output[column : column + weight.rows] = y
    add:    output += y
    gate:   output = activation(gate rows of y, up rows of y), interleaved by GATE_RUN (the bias too)
    """

    output: Edge
    source: Edge
    weight: Matrix
    bias: Vector | None
    epilogue: Literal["store", "add", "gate"]
    column: int = 0
    activation: Activation = "silu"
    fp8: bool = False  # whether large steps round the source to E4M3
    gains: Gains = NO_GAINS
    partial: bool = False  # as in Linear


@dataclass(frozen=True, eq=False)
class GateStage:
    """For gate and up matrices that cannot fuse. The source holds all of gate, then all of up."""

    output: Edge
    source: Edge
    activation: Activation
    gain: float = 1.0  # multiplies the result


@dataclass(frozen=True, eq=False)
class AttendStage:
    """The source holds all queries, then keys, values and any gates. Norm the heads, rotate, cache, and attend.

    The options are those of the graph's Rope and Attention. All windows of a model have one size.
    """

    output: Edge
    source: Edge
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    frequencies: Vector
    query_scaling: Scaling | None
    key_scaling: Scaling | None
    cache_dtype: Float
    gain: float = 1.0
    long_frequencies: Vector | None = None
    window: int = 0
    cap: float = 0.0
    sinks: Vector | None = None
    gated: bool = False
    axes: NDArray[np.int32] | None = None
    mutual: bool = False
    fp8_scales: tuple[float, float] | None = None  # if set, the cache holds keys and values over these, in E4M3


@dataclass(frozen=True, eq=False)
class LatentStage:
    """The source holds all queries, then the compressed row. Only the latent and the turned key are cached.

    The two matrices are f16 or bf16 here, and on a GPU they have the cache's type.
    """

    output: Edge
    source: Edge
    latent: Latent
    cache_dtype: Float
    fp8_scale: float | None = None  # as in AttendStage


@dataclass(frozen=True, eq=False)
class DeltaStage:
    """The source holds the mixed row, then gate, beta and decay. A sequence's state is float32."""

    output: Edge
    source: Edge
    rule: DeltaRule


@dataclass(frozen=True, eq=False)
class Bank:
    """One projection of all the experts that have it in one encoding. `epilogue` and `column` are a ProjectStage's."""

    experts: tuple[int, ...]
    weight: Matrix  # experts[i] starts at row i * stride; it has no `order`
    rows: int  # of one expert; zero rows follow, up to the stride
    bias: Vector | None  # for every row of `weight`
    orders: NDArray[np.int32] | None  # [len(experts), columns]: each one's act-order, as in a PermuteStage
    epilogue: Literal["store", "gate"]
    column: int = 0
    gains: Gains = NO_GAINS

    @property
    def stride(self) -> int:
        return self.weight.rows // len(self.experts)


@dataclass(frozen=True, eq=False)
class ExpertsStage:
    """Route, run the chosen experts, and add their weighted sum and the shared expert's result to the output.

    Nearly every checkpoint has one bank in `first`, with the gate epilogue, one in `down`, and no orders. Otherwise
    experts of different encodings are in different banks. If any gate and up cannot fuse, all of `first` store
    instead, gates at column 0 and ups at column `inner.width`, and the activation is a pass of its own.
    """

    output: Edge
    source: Edge
    logits: Edge  # the router's, and then the shared expert's gate if `shared_gated`
    routing: Routing
    first: tuple[Bank, ...]
    inner: Edge  # the width and type of what `down` reads; its rows, one for each choice, are the target's affair
    down: tuple[Bank, ...]
    activation: Activation
    shared: Edge | None = None  # float32
    shared_gated: bool = False

    @property
    def count(self) -> int:
        return self.logits.width - self.shared_gated


@dataclass(frozen=True, eq=False)
class CopyStage:
    """output[column : column + source.width] = source, in float32. With no source, the whole output becomes zero."""

    output: Edge
    source: Edge | None
    column: int = 0


@dataclass(frozen=True, eq=False)
class CollectiveStage:
    """Replace an edge with its sum over some ranks, this one among them. Or send it to one, or receive it from one."""

    output: Edge
    kind: Literal["sum", "send", "receive"]
    ranks: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SpliceStage:
    """Replace the float32 rows of the tokens that stand for images with their embeddings."""

    output: Edge


@dataclass(frozen=True, eq=False)
class PixelsStage:
    """output = the image's patches, in the output's type."""

    output: Edge


@dataclass(frozen=True, eq=False)
class PlaceStage:
    """output += each patch's position, as in the graph's Place. The output is float32."""

    output: Edge
    table: Vector


@dataclass(frozen=True, eq=False)
class LayerNormStage:
    """The source is float32. An output of "image_tokens" has the normed rows of each token's patches side by side."""

    output: Edge
    source: Edge
    scaling: Scaling
    bias: Vector


@dataclass(frozen=True, eq=False)
class PatchAttendStage:
    """The float32 source holds all queries, then keys and values. The options are those of PatchAttention."""

    output: Edge
    source: Edge
    heads: int
    head_size: int
    scale: float
    frequencies: Vector | None = None


@dataclass(frozen=True, eq=False)
class ActivateStage:
    """The source is float32."""

    output: Edge
    source: Edge
    kind: Gelu
    gain: float = 1.0  # multiplies the result


@dataclass(frozen=True, eq=False)
class PoolStage:
    """Each of the output's "image_tokens" is the mean of `count` of the source's "patches". Both are float32."""

    output: Edge
    source: Edge
    count: int


VisionStage = SpliceStage | PixelsStage | PlaceStage | LayerNormStage | PatchAttendStage | ActivateStage | PoolStage
Stage = (
    EmbedStage
    | NormStage
    | NormAddStage
    | CapStage
    | PermuteStage
    | ProjectStage
    | GateStage
    | AttendStage
    | LatentStage
    | DeltaStage
    | ExpertsStage
    | CopyStage
    | CollectiveStage
    | VisionStage
)


@dataclass(frozen=True)
class Opening:
    """The stages that follow are this program's."""

    program: str


Listing = Sequence[Stage | Opening]  # all of one rank's programs, starting with TEXT, which needs no Opening


def listed(programs: Mapping[str, Sequence[Stage]]) -> Listing:
    listing: list[Stage | Opening] = []
    for name, stages in programs.items():
        listing += stages if name == TEXT else [Opening(name), *stages]
    return listing


def by_program(listing: Listing) -> dict[str, list[Stage]]:
    programs: dict[str, list[Stage]] = {TEXT: []}
    stages = programs[TEXT]
    for each in listing:
        if isinstance(each, Opening):
            stages = programs[each.program] = []
        else:
            stages.append(each)
    return programs


def matrices_in(stage: Stage) -> list[Matrix]:
    match stage:
        case EmbedStage():
            return [stage.table]
        case ProjectStage():
            return [stage.weight]
        case LatentStage():
            return [stage.latent.key_up, stage.latent.value_up]
        case ExpertsStage():
            return [bank.weight for bank in stage.first + stage.down]
    return []
