"""The memory that each rank needs, and which split would fit a target's usual cards. It works on shapes alone."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from qcompile._errors import CompileError
from qcompile._program import Program
from qcompile._progress import size_text
from qrun._options import Options
from qrun._pages import sequence_bytes
from qrun._split import Split
from qrun._start import choose_limits
from qrun._step import Limits
from qrun._variants import without_draft
from qrun._vision.settings import VisionSettings

# As they are sold, in GB. Every card has at least so many times 10^9 bytes.
_CARDS = {
    "sm70": (16, 32),
    "sm75": (11, 15),
    "sm80": (40, 80),
    "sm86": (12, 24, 48),
    "sm89": (16, 24, 48),
    "sm90": (80, 141),
    "sm100": (180,),
    "sm103": (270,),
    "sm120": (16, 32, 96),
    "sm121": (128,),
}
_SPLITS = (Split(2), Split(4), Split(8), Split(8, 2), Split(8, 4))  # a machine seldom has more than eight cards


def memory(program: Program, context: int, vision: VisionSettings | None = None) -> list[dict[str, int]]:
    """Of each rank, with one sequence of `context` tokens. A draft is loaded only on request, so it is left out."""
    limits, ranks = choose_limits(Options(), context, program.target != "cpu", vision), []
    for rank in program.ranks:
        plan, weights = without_draft(rank.plan()), rank.lowered.weights.values()
        sizes = {
            "weight_bytes": sum(packed.size for packed in weights if packed.program in plan.programs),
            "buffer_bytes": sum(buffer.row_bytes * limits.rows(buffer) for buffer in plan.buffers.values()),
            "cache_bytes": sequence_bytes(plan, limits),
        }
        ranks.append(sizes | {"total_bytes": sum(sizes.values())})
    return ranks


def by_card(
    target: str, ranks: Sequence[dict[str, int]], divided: Callable[[Split], Sequence[dict[str, int]]]
) -> list[dict[str, Any]]:
    """For each size of card, whether the ranks' `memory` fits, and if not, the least split whose memory does."""

    @cache
    def fullest(split: Split) -> float:
        try:
            return max(rank["total_bytes"] for rank in divided(split))
        except CompileError:  # too few layers
            return float("inf")

    cards = []
    for size in _CARDS.get(target, ()):
        room = size * 1e9 * Limits.memory_fraction
        card: dict[str, Any] = {"gigabytes": size, "fits": all(rank["total_bytes"] <= room for rank in ranks)}
        if not card["fits"]:
            least = sum(rank["weight_bytes"] for rank in ranks) / room
            split = next((each for each in _SPLITS if each.ranks >= least and fullest(each) <= room), None)
            card["suggestion"] = split and split._asdict() | {"total_bytes": fullest(split)}
        cards.append(card)
    return cards


def describe(card: dict[str, Any]) -> str:
    opening = f"On {card['gigabytes']} GB cards it"
    if card["fits"]:
        return f"{opening} fits."
    if not (found := card["suggestion"]):
        return f"{opening} does not fit, even on {_SPLITS[-1].ranks}. Lower --max-model-len, or use larger cards."
    split = Split(found["tp"], found["pp"])
    slow_link = f" With no fast link, try --pp {split.tp}." if split.pp == 1 else ""
    return f"{opening} does not fit. Use {split}, which needs {size_text(found['total_bytes'])} of each.{slow_link}"
