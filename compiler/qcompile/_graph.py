"""A model as a list of coarse operations. It names no format and no target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile._matrix import Matrix
from qcompile_kernels.activation import Activation
from qcompile_kernels.gains import NO_GAINS, Gains
from qrun._plan import DRAFT, DRAFT_NEXT, TEXT, VISION
from qrun._vision.settings import VisionSettings

Vector = NDArray[np.float32]
Gelu = Literal["gelu", "gelu_tanh"]


@dataclass(frozen=True)
class Value:
    """One row of `width` numbers for each token. Exactly one operation writes it."""

    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Embed:
    output: Value
    table: Matrix
    scale: float = 1.0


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
    gains: Gains = NO_GAINS  # these, and those of Gate and Experts, come only from `_rescale`, after the reference
    partial: bool = False  # with --tp: the source is cut, so the result is one rank's part of a sum


@dataclass(frozen=True, eq=False)
class Rope:
    """In each head, turn elements i and i + len(frequencies) by the angle position * frequencies[i]."""

    output: Value
    source: Value
    head_size: int
    frequencies: Vector
    gain: float = 1.0  # multiplies the elements that turn
    long_frequencies: Vector | None = None  # used instead at every position of a sequence past `Graph.long_rope`
    axes: NDArray[np.int32] | None = None  # for each frequency, which of an image token's three positions it takes


@dataclass(frozen=True, eq=False)
class Attention:
    """Causal attention. Consecutive query heads share a key and value head."""

    output: Value
    query: Value
    key: Value
    value: Value
    head_size: int
    scale: float
    window: int = 0  # if set, a token sees this many: itself and those just before it
    cap: float = 0.0  # if set, a scaled score s becomes cap * tanh(s / cap)
    sinks: Vector | None = None  # for each head, one more score in the softmax, whose value is zero
    gate: Value | None = None  # if set, the result is multiplied by sigmoid(gate)
    mutual: bool = False  # whether an image's tokens also see all of that image
    cache_scales: tuple[float, float] | None = None  # the checkpoint's: an FP8 cache divides keys and values by these

    @property
    def given_scales(self) -> tuple[float | None, float | None]:
        return self.cache_scales or (None, None)


@dataclass(frozen=True, eq=False)
class Latent:
    """Causal attention whose heads all make their keys and values from one vector for each token.

    A query head is `plain` elements and then `turned` ones. The compressed row is `rank` elements, whose RMS norm is
    the latent, and then the `turned` elements that end every head's key. Neighbours 2i and 2i + 1 of those turn by
    position * frequencies[i], and are multiplied by `gain`. Head h's key starts with key_up[h].T @ latent, and its
    value is value_up[h] @ latent.
    """

    heads: int
    norm: Vector
    epsilon: float
    key_up: Matrix  # [heads * rank, plain], unquantized
    value_up: Matrix  # [heads * value_size, rank], unquantized
    frequencies: Vector
    gain: float
    scale: float

    @property
    def rank(self) -> int:
        return len(self.norm)

    @property
    def plain(self) -> int:
        return self.key_up.columns

    @property
    def turned(self) -> int:
        return 2 * len(self.frequencies)

    @property
    def value_size(self) -> int:
        return self.value_up.rows // self.heads


@dataclass(frozen=True, eq=False)
class LatentAttention:
    output: Value
    query: Value
    compressed: Value
    latent: Latent
    cache_scale: float | None = None  # as in Attention

    @property
    def inner(self) -> Value:
        """Stands for what the absorbed form holds in 16 bits: latents, keys, and queries before and after key_up."""
        return Value(f"{self.output.name}.latent", self.compressed.width)

    @property
    def cached(self) -> Value:
        """Stands for the latents and the turned keys."""
        return Value(f"{self.output.name}.cached", self.compressed.width)


@dataclass(frozen=True, eq=False)
class DeltaRule:
    """Gated DeltaNet. The mixed row is all queries, then keys, then values.

    Each of its channels goes through a causal convolution and silu. Query and key heads are then multiplied by
    rsqrt(sum of squares + 1e-6), and queries also by key_size ** -0.5. Each value head has a state S[key, value]:

        S *= exp(-rates[h] * softplus(decay[h] + decay_bias[h]))
        S += outer(k, sigmoid(beta[h]) * (v - k @ S))
        result = rms_norm(q @ S) * norm * silu(gate)
    """

    key_heads: int
    key_size: int
    convolution: Vector  # [channels, taps]; the last tap multiplies the token itself
    rates: Vector
    decay_bias: Vector
    norm: Vector
    epsilon: float
    tiled: bool = False  # value head h has key head h % key_heads, instead of neighbours sharing one

    @property
    def value_heads(self) -> int:
        return len(self.rates)

    @property
    def value_size(self) -> int:
        return len(self.norm)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    output: Value
    mixed: Value
    gate: Value
    beta: Value
    decay: Value
    rule: DeltaRule


@dataclass(frozen=True, eq=False)
class Gate:
    output: Value
    gate: Value
    up: Value
    activation: Activation
    gain: float = 1.0


@dataclass(frozen=True, eq=False)
class Routing:
    """How a router's logits choose experts. Among equals, the lowest index wins."""

    chosen: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool  # a chosen expert's weight is its score, and with this divided by (their sum + 1e-20)
    scale: float = 1.0  # multiplies the weights last
    bias: Vector | None = None  # added to the scores for choosing groups and experts, but not for weighting
    groups: int = 1  # of neighbouring experts
    kept_groups: int = 1  # experts come only from the best groups
    group_best: int = 1  # a group is rated by the sum of its best this many: 1 or 2


class Affine(NamedTuple):
    weight: Matrix
    bias: Vector | None = None


class Expert(NamedTuple):
    gate: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True, eq=False)
class Experts:
    """The weighted sum of the chosen experts, which all have one size, plus shared * sigmoid(shared_gate)."""

    output: Value
    source: Value
    logits: Value  # one for each expert
    routing: Routing
    experts: tuple[Expert, ...]
    activation: Activation
    shared: Value | None = None
    shared_gate: Value | None = None  # one wide; without it, `shared` is added whole
    first_gains: Gains = NO_GAINS  # of the gates and the ups
    down_gains: Gains = NO_GAINS

    @property
    def inner(self) -> Value:
        """Stands for what the down projections read."""
        return Value(f"{self.output.name}.inner", self.experts[0].down.weight.columns)


@dataclass(frozen=True, eq=False)
class Add:
    """residual + update"""

    output: Value
    residual: Value
    update: Value


@dataclass(frozen=True, eq=False)
class Carried:
    """A draft's input: the RMS norm of the last residual stream of the model, or else of the draft's own last run."""

    output: Value
    weight: Vector
    own_weight: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class Join:
    """Two rows side by side."""

    output: Value
    first: Value
    second: Value


# A vision tower's values have a row for each patch of one image, and after Merge or Pool for each of its tokens.
# The patches of a token are consecutive.


@dataclass(frozen=True, eq=False)
class Pixels:
    """A patch's normalized pixels, as [channel, frame, row, column]."""

    output: Value


@dataclass(frozen=True, eq=False)
class Place:
    """source + a square table of positions, stretched bilinearly so that its corners meet the corner patches."""

    output: Value
    source: Value
    table: Vector  # [side, side, width]


@dataclass(frozen=True, eq=False)
class LayerNorm:
    output: Value
    source: Value
    weight: Vector
    bias: Vector
    epsilon: float


@dataclass(frozen=True, eq=False)
class PatchAttention:
    """Every patch sees every patch. With frequencies, which fill a quarter of a head, elements i and i + head_size / 2
    of queries and keys first turn by angle i of: the patch's row times each frequency, then its column times each.
    """

    output: Value
    query: Value
    key: Value
    value: Value
    head_size: int
    scale: float
    frequencies: Vector | None = None


@dataclass(frozen=True, eq=False)
class Activate:
    output: Value
    source: Value
    kind: Gelu
    gain: float = 1.0  # as in Gate


@dataclass(frozen=True, eq=False)
class Merge:
    """The rows of a token's patches, side by side."""

    output: Value
    source: Value


@dataclass(frozen=True, eq=False)
class Pool:
    """The mean of a token's `count` patches."""

    output: Value
    source: Value
    count: int


Operation = (
    (Embed | Norm | Linear | Rope | Attention | LatentAttention | DeltaNet | Gate | Experts | Add)
    | (Carried | Join)
    | (Pixels | Place | LayerNorm | PatchAttention | Activate | Merge | Pool)
)


@dataclass(frozen=True)
class Tower:
    operations: tuple[Operation, ...]  # the last one writes what replaces the image tokens' embeddings, scale and all
    settings: VisionSettings


@dataclass(frozen=True)
class Graph:
    architecture: str
    operations: tuple[Operation, ...]  # in order; the last one writes the logits
    context: int  # the length that the model was trained for
    logit_cap: float = 0.0  # if set, a logit x becomes cap * tanh(x / cap)
    long_rope: int = 0  # if set, sequences of more tokens than this take their ropes' long frequencies
    tower: Tower | None = None
    # The multi-token head. From a token's Carried and the Embed of the next, the logits of the token after that.
    draft: tuple[Operation, ...] = ()

    @property
    def programs(self) -> dict[str, Sequence[Operation]]:
        """The operations of each of a plan's programs."""
        every = {VISION: self.tower.operations if self.tower else (), DRAFT: self.draft, DRAFT_NEXT: self.draft}
        return {TEXT: self.operations} | {name: operations for name, operations in every.items() if operations}

    def rewritten(self, change: Callable[[Sequence[Operation]], Sequence[Operation]]) -> "Graph":
        """With the text, the tower and the draft each changed so."""
        tower = self.tower and replace(self.tower, operations=tuple(change(self.tower.operations)))
        draft = self.draft and tuple(change(self.draft))
        return replace(self, operations=tuple(change(self.operations)), tower=tower, draft=draft)


def matrices_of(operation: Operation) -> list[Matrix]:
    match operation:
        case Embed():
            return [operation.table]
        case Linear():
            return [operation.weight]
        case LatentAttention():
            return [operation.latent.key_up, operation.latent.value_up]
        case Experts():
            return [part.weight for expert in operation.experts for part in expert]
    return []
