from typing import NamedTuple


class Gains(NamedTuple):
    """Powers of two that keep a projection's numbers within f16, on cards that have no wider 16-bit type."""

    weights: float = 1.0  # multiplies a weight while it is held in f16, and is then taken out again
    products: float = 1.0  # multiplies `weight @ source`, before the bias
    gated: float = 1.0  # multiplies what a gate epilogue stores


NO_GAINS = Gains()
