"""How many guesses are worth their cost."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from qrun._plan import Plan

MOST_TOKENS = 16  # in a step that has guesses: what the decode kernels take
MOST_GUESSES = 7  # of one sequence


class Costs(NamedTuple):
    """In units of a step of one token."""

    token: float  # each further token of a step
    pause: float  # of a device that waits for the host between steps
    depth: float = 0.0  # each run of the multi-token head

    @staticmethod
    def of(plan: Plan) -> "Costs":
        """More tokens read more experts, but no more of a dense model."""
        if plan.target == "cpu":
            return Costs(0.5 if plan.routers else 0.25, 0.0)
        return Costs(0.16 if plan.routers else 0.05, 0.08)


def allot(chances: Sequence[Sequence[float]], costs: Costs, most: int) -> list[int]:
    """The count of guesses for each sequence of a step that gives the most tokens for the time.

    A chance is that of a guess being right if all before it are. The larger the batch, the more tokens a step gives
    without guessing, and so the likelier a guess must be.
    """
    counts = [0] * len(chances)
    tokens, time, depth = float(len(chances)), 1 + costs.token * (len(chances) - 1), 0
    plain = tokens / time
    offers = [(chance, index) for index, each in enumerate(chances) for chance in accumulate(each, mul)]
    for chance, index in sorted(offers, reverse=True)[:most]:
        cost = costs.token + costs.depth * (counts[index] == depth)
        if chance / cost > tokens / time:
            counts[index] += 1
            tokens, time, depth = tokens + chance, time + cost, max(depth, counts[index])
    return counts if tokens / (time + costs.pause) > plain else [0] * len(chances)
