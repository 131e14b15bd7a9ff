"""What each sequence holds of a device's cache and state.

A device runs steps in order, so a page or a seat may go to a new owner while a step that uses it is still in flight.
Within one step, only full pages may have two owners.
"""

from collections.abc import Sequence

from qrun._pages import decode_pages, empty_table, pages_needed
from qrun._plan import Plan
from qrun._pool import PagePool
from qrun._step import Device

# The prefix cache evicts rather than touch new memory once a pool has this much idle.
_MOST_IDLE_PAGES = 1 << 16  # each has a key in the host's memory
_MOST_IDLE_CPU_BYTES = 2 << 30  # a GPU's pools are allocated in any case


class Lease:
    def __init__(self) -> None:
        self.table = empty_table()
        self.window_table = empty_table()
        self.behind = 0  # how many pages have left the front of `window_table`
        self.seat = empty_table()  # one, or none


class WindowPool(PagePool):
    def __init__(self, pages: int, plan: Plan) -> None:
        group = plan.caches["window"]
        super().__init__(pages, group.page_tokens, _most_idle(plan, group.page_bytes))
        self.window = group.window
        self.decode_pages = decode_pages(group)

    def end(self, lease: Lease) -> int:
        """The first position that a lease has no page for."""
        return (lease.behind + len(lease.window_table)) * self.page_tokens

    def extend(self, lease: Lease, stop: int) -> int:
        """Take pages for the positions before `stop`, or as many as are free. Returns how far they reach."""
        if stop > (end := self.end(lease)):
            stop = min(stop, end + self.free * self.page_tokens)
            self.grow(lease.window_table, stop - lease.behind * self.page_tokens)
        return stop

    def slide(self, lease: Lease, position: int) -> None:
        """Free the pages that no token from this position on will see."""
        if (count := (position + 1 - self.window) // self.page_tokens - lease.behind) > 0:
            self.release(lease.window_table, count)
            lease.behind += count


class Cache:
    def __init__(self, device: Device, plan: Plan) -> None:
        self._groups = plan.caches
        kv = plan.caches["kv"]
        self.kv = PagePool(device.pages, kv.page_tokens, _most_idle(plan, kv.page_bytes))
        self.window = WindowPool(device.window_pages, plan) if "window" in plan.caches else None
        self._pools = {"kv": self.kv} | ({"window": self.window} if self.window else {})
        self.seats = PagePool(device.seats, 1, _most_idle(plan, plan.state_bytes)) if plan.state_bytes else None
        self.pools = self._pools | ({"seats": self.seats} if self.seats else {})
        self.long_rope = plan.long_rope
        self.plain = not (self.window or self.seats or self.long_rope)  # whether a step needs only the "kv" tables

    @property
    def idle(self) -> bool:
        return all(pool.free == pool.pages for pool in self.pools.values())

    @property
    def usage(self) -> float:
        """The share that is held of the fullest pool that takes memory."""
        real = (pool for name, pool in self.pools.items() if name == "seats" or self._groups[name].page_bytes)
        return max((1 - pool.free / pool.pages for pool in real), default=0.0)

    def describe(self) -> str:
        """How many tokens each group that has layers can hold, over all sequences."""
        names = {"kv": "cache", "window": "window cache"}
        parts = [
            f"{names[name]} {pool.pages * pool.page_tokens} tokens"
            for name, pool in self._pools.items()
            if self._groups[name].page_bytes
        ]
        return ", ".join(parts) or "no cache"

    def reach(self, sequences: int = 1) -> int:
        """How long each of so many sequences can grow at once."""
        if self.seats and self.seats.pages < sequences:
            return 0
        tokens = self.kv.pages // sequences * self.kv.page_tokens
        if self.window and (pages := self.window.pages // sequences) < self.window.decode_pages:
            return min(tokens, pages * self.window.page_tokens)
        return tokens

    def holds(self, lengths: Sequence[int], step_tokens: int) -> bool:
        """Whether these sequences fit together, with no chunk cut short."""
        return (not self.seats or len(lengths) <= self.seats.pages) and all(
            pages_needed(self._groups[name], lengths, step_tokens) <= pool.pages for name, pool in self._pools.items()
        )

    def longest_chunk(self, length: int) -> int:
        """The most tokens that a lone sequence of this length can bring to a step, at any position."""
        window = self.window
        if not window or window.pages_for(length) <= window.pages:
            return length
        return (window.pages - 1) * window.page_tokens + 2 - window.window

    def take(self, lease: Lease, stop: int) -> bool:
        """Get all that the positions before `stop` need, if it is free."""
        return (
            self.kv.grow(lease.table, stop)
            and (not self.window or self.window.extend(lease, stop) == stop)
            and (not self.seats or self.seats.grow(lease.seat, 1))
        )

    def trim(self, lease: Lease, stop: int) -> None:
        """Free the pages from position `stop` on."""
        self.kv.shrink(lease.table, stop)
        if self.window:
            self.window.shrink(lease.window_table, stop - lease.behind * self.window.page_tokens)

    def release(self, lease: Lease) -> None:
        self.kv.release(lease.table)
        if self.window:
            self.window.release(lease.window_table)
            lease.behind = 0
        if self.seats:
            self.seats.release(lease.seat)


def _most_idle(plan: Plan, page_bytes: Sequence[int]) -> int:
    if plan.target != "cpu":
        return _MOST_IDLE_PAGES
    return min(_MOST_IDLE_CPU_BYTES // max(sum(page_bytes), 1) + 1, _MOST_IDLE_PAGES)
