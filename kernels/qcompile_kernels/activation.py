"""The ways to combine a gate projection with an up projection."""

from typing import Literal, NamedTuple


class ClampedSwiglu(NamedTuple):
    """With gate at most `limit` and up within +-`limit`: gate * sigmoid(slope * gate) * (up + 1)."""

    limit: float
    slope: float


Activation = Literal["silu", "gelu_tanh"] | ClampedSwiglu  # the named ones give activation(gate) * up
