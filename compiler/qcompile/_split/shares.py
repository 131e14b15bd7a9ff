"""How heads and widths are divided among ranks. Earlier ranks get the larger parts, and later ones may get none."""

from itertools import accumulate, pairwise
from typing import NamedTuple

_GRAINS = (256, 128, 64, 32, 16)  # a coarser cut splits fewer groups and pads fewer tiles
_TOLERATED = 1.03  # of the largest part, over an equal one


class Heads(NamedTuple):
    own: range
    shared: range  # the key heads that they use


def evenly(count: int, ranks: int) -> list[range]:
    sizes = [count // ranks + (rank < count % ranks) for rank in range(ranks)]
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]


def of_width(width: int, ranks: int) -> list[range]:
    """Each part starts on a multiple of 16."""

    def cut(grain: int) -> list[range]:
        parts = evenly(-(-width // grain), ranks)
        return [range(min(part.start * grain, width), min(part.stop * grain, width)) for part in parts]

    return next((cut(grain) for grain in _GRAINS if len(cut(grain)[0]) <= _TOLERATED * width / ranks), cut(16))


def of_heads(heads: int, key_heads: int, ranks: int) -> list[Heads]:
    """Neighbouring heads share a key head. With more ranks than key heads, several ranks have a copy of each."""
    group = heads // key_heads
    if ranks <= key_heads:
        return [Heads(range(keys.start * group, keys.stop * group), keys) for keys in evenly(key_heads, ranks)]
    parts = [
        Heads(range(key * group + part.start, key * group + part.stop), range(key, key + 1))
        for key, holders in enumerate(evenly(ranks, key_heads))
        for part in evenly(group, len(holders))
    ]
    return sorted(parts, key=lambda part: -len(part.own))
