"""How memory is divided among the cache groups and the seats."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from qrun._plan import CacheGroup, Plan
from qrun._step import Limits

PageTable: TypeAlias = "array[int]"

_TYPICAL_TOKENS = 4096  # scarce memory is divided in the proportions that a sequence of this length needs
_SEAT_SHARE = 0.25  # seats may take this much of the memory, even from the longest context
_SNAPSHOTS = 2  # seats that the prefix cache can use for each sequence: at the end of its prompt, and in its reply


def empty_table() -> PageTable:
    return array("i")


def decode_pages(group: CacheGroup) -> int:
    """The most pages that one token's window touches."""
    return (group.window + group.page_tokens - 2) // group.page_tokens + 1


def pages_needed(group: CacheGroup, lengths: Sequence[int], step_tokens: int) -> int:
    """Enough for sequences of these lengths to run together, however they share steps of `step_tokens`."""
    whole = [-(-length // group.page_tokens) for length in lengths]
    if not group.window:
        return sum(whole)
    most = decode_pages(group) + 1
    return min(sum(whole), sum(min(pages, most) for pages in whole) + step_tokens // group.page_tokens)


def sequence_bytes(plan: Plan, limits: Limits) -> int:
    """The cache and state that one sequence of `limits.context` tokens needs."""
    return sum(plan.state_bytes) + _bytes(plan, _pools(plan, limits, 1, limits.context))


class Shares(NamedTuple):
    """What a device allocates. A plan with no window or no state gets none of that."""

    pages: int
    window_pages: int
    seats: int

    def of(self, group: str) -> int:
        return self.window_pages if group == "window" else self.pages


def divide_memory(plan: Plan, limits: Limits, room: int) -> Shares:
    """Spend up to `room` bytes, first on one sequence of the longest context and then on many at once."""
    room = min(room, limits.cache_bytes or room)
    typical = sequence_bytes(plan, Limits(1, 1, 1, min(limits.context, _TYPICAL_TOKENS)))
    crowd = min(limits.sequences, max(room // max(typical, 1), 1))
    seats = 0
    if seat := sum(plan.state_bytes):
        beside_longest = 1 + (room - sequence_bytes(plan, limits)) // seat
        seats = min(limits.sequences, max(int(room * _SEAT_SHARE) // seat, min(crowd, beside_longest), 1))
        if seats * seat > room:
            return Shares(0, 0, 0)
        crowd = min(crowd, seats)
        if limits.prefix_caching or limits.guesses:
            beside_crowd = crowd + (room - crowd * typical) // seat
            wanted = limits.sequences + limits.guesses + _SNAPSHOTS * (limits.sequences + 1) * limits.prefix_caching
            seats = max(seats, min(wanted, int(room * _SEAT_SHARE) // seat, beside_longest, beside_crowd))
        room -= seats * seat
    useful = _pools(plan, limits, min(seats, limits.sequences) or limits.sequences, limits.context)
    pools = dict.fromkeys(plan.caches, 0)
    if "window" in pools:
        pools["window"] = _window_share(plan, limits, room, crowd)
    for name in sorted(pools):  # "kv" takes what it can use of the rest, and then "window"
        page, left = sum(plan.caches[name].page_bytes), max(room - _bytes(plan, pools), 0)
        pools[name] = min(useful[name], pools[name] + left // page) if page else useful[name]
    return Shares(pools["kv"], pools.get("window", 0), seats)


def _window_share(plan: Plan, limits: Limits, room: int, crowd: int) -> int:
    def longest(pools: Callable[[int], dict[str, int]]) -> int:
        return bisect_right(range(1, limits.context + 1), room, key=lambda length: _bytes(plan, pools(length)))

    def with_crowd(length: int) -> dict[str, int]:
        return {name: max(pages, alone[name]) for name, pages in _pools(plan, limits, crowd, length).items()}

    reach = longest(lambda length: _pools(plan, limits, 1, length))
    alone = _pools(plan, limits, 1, reach)
    return (alone if reach < limits.context else with_crowd(longest(with_crowd)))["window"]


def _pools(plan: Plan, limits: Limits, sequences: int, length: int) -> dict[str, int]:
    """Pages by group. A slot must fit an int32."""
    return {
        name: min(pages_needed(group, [length] * sequences, limits.tokens), 2**31 // group.page_tokens - 1)
        for name, group in plan.caches.items()
    }


def _bytes(plan: Plan, pools: dict[str, int]) -> int:
    return sum(pages * sum(plan.caches[name].page_bytes) for name, pages in pools.items())
