"""The prefix cache: let a sequence start from pages and state that another one left.

The unit is a full page, whose key is a SHA-256 chain over the salt, the rope and every token and image up to its end.
To start after some page, a sequence needs all "kv" pages up to it, the window's pages before that point, and a
snapshot of the recurrent state there. What a step writes is only a draft until its sequence has had finite logits: one
NaN can spread to the earlier tokens of its chunk, whose pages an innocent request might share.
"""

from array import array
from hashlib import sha256
from itertools import takewhile

from qrun._cache import Cache, Lease
from qrun._pages import empty_table
from qrun._pool import PagePool
from qrun._vision.layout import Layout

_REWRITTEN = 8  # a template may render so many of a prompt's last tokens differently in the next turn, such as <think>


class Trail:
    """One sequence as the prefix cache sees it. Places are counted in pages."""

    def __init__(self, tokens: list[int], lease: Lease, salt: str, layout: Layout | None) -> None:
        self.tokens = tokens  # the sequence's own list, which grows
        self.prompt_length = len(tokens)
        self.lease = lease
        self.salt = salt
        self.layout = layout
        self.long_rope = False
        self.keys: list[bytes] = []
        self.start = 0  # how many pages it found
        self.marks: list[int] = []  # where others are likely to start: the window and the state are kept there
        self.drafts: list[tuple[PagePool, int, bytes]] = []
        self.proven = False  # whether it has had finite logits since it was admitted
        self.snapshot = b""  # the key of its latest snapshot in the reply


class Prefixes:
    def __init__(self, cache: Cache) -> None:
        self.copies: list[tuple[int, int]] = []  # from one seat to another, which the next step must begin with
        self._cache = cache
        self._size = cache.kv.page_tokens
        self._unproven: set[Trail] = set()

    def find(self, trail: Trail, most_tokens: int) -> int | None:
        """How many pages a sequence can skip. None if it should wait, because another is computing more of them."""
        if (long_rope := 0 < self._cache.long_rope < len(trail.tokens)) != trail.long_rope:
            trail.long_rope, trail.keys = long_rope, []
        keys = self._keys(trail, len(trail.tokens) // self._size)[: most_tokens // self._size]
        count = self._last_start(trail, len(list(takewhile(self._cache.kv.proven.__contains__, keys))))
        for other in self._unproven:
            for place in other.marks if self._cache.seats else (count + 1,):
                new = max(count, other.start) < place <= min(len(keys), len(other.keys))
                if new and other.keys[place - 1] == keys[place - 1]:
                    return None
        return count

    def held(self, trail: Trail, count: int) -> tuple[int, int]:
        """How many of the "kv" and window pages for that start others hold."""
        kv, window = self._cache.kv, self._cache.window
        return kv.held(trail.keys[:count]), window.held(self._window_keys(trail, count)) if window else 0

    def begin(self, trail: Trail, count: int) -> None:
        """Give an empty lease what `find` found. A seat must be free."""
        cache, lease, keys = self._cache, trail.lease, trail.keys
        cache.kv.share(lease.table, keys[:count])
        if cache.window:
            lease.behind = self._window_start(count)
            cache.window.share(lease.window_table, self._window_keys(trail, count))
        if cache.seats and count:
            source = cache.seats.proven[keys[count - 1]]
            cache.seats.rank([keys[count - 1]], keep=True)
            cache.seats.grow(lease.seat, 1)
            if lease.seat[0] != source:  # else no other seat was free
                self.copies.append((source, lease.seat[0]))
        marks = {count, (trail.prompt_length - 1 - _REWRITTEN) // self._size}
        # It forks here from a prompt whose window or state is gone, as at the end of a shared system prompt.
        fork = len(list(takewhile(cache.kv.knows, keys[: (len(trail.tokens) - 1) // self._size])))
        trail.marks = sorted(mark for mark in (marks | {fork} if fork > count + 1 else marks) if mark > 0)
        trail.start, trail.proven = count, False
        self._unproven.add(trail)

    def cut(self, trail: Trail, start: int, stop: int) -> int:
        """Where a chunk must stop, so that its state can be kept."""
        marks = (mark * self._size for mark in trail.marks if self._cache.seats)
        return next((mark for mark in marks if start < mark < stop), stop)

    def draft(self, trail: Trail, start: int, stop: int) -> None:
        """Note a chunk of prefill that joins the next step."""
        cache, lease, first = self._cache, trail.lease, start // self._size
        if cache.seats and not start % self._size and first in trail.marks and first > trail.start:
            self._snapshot(trail, trail.keys[first - 1])
        for index in range(first, stop // self._size):
            self._draft(trail, cache.kv, lease.table[index], trail.keys[index])
            if cache.window:
                self._draft(trail, cache.window, lease.window_table[index - lease.behind], trail.keys[index])

    def snapshot_reply(self, trail: Trail, position: int) -> None:
        """Keep the state at the end of a reply's latest page, in place of that of the page before."""
        seats, count = self._cache.seats, position // self._size
        if seats and not seats.knows(key := self._keys(trail, count)[count - 1]):
            seats.forget(trail.snapshot)
            seats.rank(self._mark_keys(trail), keep=True)
            if seats.free > 1:  # the last is left for the prompt's, which serves even if the reply is rewritten
                self._snapshot(trail, key)
                trail.snapshot = key

    def settle(self, trail: Trail, sound: bool) -> None:
        """Its logits were finite, which proves its drafts; or else nothing will."""
        for pool, page, key in trail.drafts:
            pool.settle(page, key, sound)
        trail.drafts.clear()
        trail.proven = sound
        self._unproven.discard(trail)

    def condemn(self, trail: Trail) -> None:
        """Its logits were not finite. Forget all that it wrote or read."""
        self.settle(trail, sound=False)
        for pool in self._cache.pools.values():
            for key in trail.keys:
                pool.forget(key)

    def slide(self, trail: Trail, position: int) -> None:
        """Free the window's pages before a position. Those that no likely start needs are the first to be evicted."""
        window, lease = self._cache.window, trail.lease
        if not window or (stop := (position + 1 - window.window) // self._size) <= (start := lease.behind):
            return
        self._name(trail, window, lease.window_table[: stop - start], start)
        window.slide(lease, position)
        passed = range(max(start - 1, 0), min(stop - 1, len(trail.keys)))  # its last full page may still see one
        windows = [range(self._window_start(mark), mark) for mark in trail.marks]
        window.rank((trail.keys[index] for index in passed if not any(index in each for each in windows)), keep=False)

    def release(self, trail: Trail) -> None:
        """Free a lease, and keep what it proved. A reply's pages get their keys only now, so decoding pays nothing."""
        cache, lease = self._cache, trail.lease
        self._name(trail, cache.kv, lease.table, 0)
        if cache.window:
            self._name(trail, cache.window, lease.window_table, lease.behind)
        cache.release(lease)
        cache.kv.rank(reversed(trail.keys), keep=True)  # also others' pages that it computed again
        if cache.window:
            for place in (len(trail.keys), *trail.marks):
                cache.window.rank(self._window_keys(trail, place), keep=True)
        if cache.seats:
            cache.seats.rank([trail.snapshot, *self._mark_keys(trail)], keep=True)

    def _last_start(self, trail: Trail, count: int) -> int:
        """The last place up to `count` that has its window and state, and where a step may begin."""
        window, seats, keys, layout = self._cache.window, self._cache.seats, trail.keys, trail.layout
        while count:
            inside = layout and layout.before(count * self._size) < count * self._size
            if inside or (seats and keys[count - 1] not in seats.proven):
                count -= 1
                continue
            seen = reversed(range(self._window_start(count), count))
            gap = next((index for index in seen if keys[index] not in window.proven), None) if window else None
            if gap is None:
                break
            count = gap
        return count

    def _window_start(self, place: int) -> int:
        window = self._cache.window
        return max((place * self._size + 1 - window.window) // self._size, 0) if window else place

    def _window_keys(self, trail: Trail, place: int) -> list[bytes]:
        return trail.keys[self._window_start(place) : place]

    def _mark_keys(self, trail: Trail) -> list[bytes]:
        return [trail.keys[mark - 1] for mark in trail.marks]

    def _snapshot(self, trail: Trail, key: bytes) -> None:
        seats, seat = self._cache.seats, empty_table()
        if seats and not seats.knows(key) and seats.grow(seat, 1):
            self.copies.append((trail.lease.seat[0], seat[0]))
            self._draft(trail, seats, seat[0], key)
            seats.release(seat)

    def _draft(self, trail: Trail, pool: PagePool, page: int, key: bytes) -> None:
        if pool.name(page, key, proven=False):
            trail.drafts.append((pool, page, key))

    def _name(self, trail: Trail, pool: PagePool, pages: "array[int]", first: int) -> None:
        """Give their keys to those of a run of pages that finite logits came after."""
        if trail.proven:
            count = (len(trail.tokens) - 1) // self._size
            for page, key in zip(pages, self._keys(trail, count)[first:count], strict=False):
                pool.name(page, key, proven=True)

    def _keys(self, trail: Trail, count: int) -> list[bytes]:
        """At least so many. A first byte tells a salt from a page, so no salt can stand for a prefix."""
        keys, size = trail.keys, self._size
        if len(keys) < count:
            salt = trail.salt.encode(errors="surrogatepass")
            key = keys[-1] if keys else sha256((b"L" if trail.long_rope else b"S") + salt).digest()
            data = array("i", trail.tokens[len(keys) * size : count * size]).tobytes()
            for at in range(0, len(data), 4 * size):
                images = _images_from(trail.layout, len(keys) * size, size) if trail.layout else b""
                keys.append(key := sha256(b"P" + key + data[at : at + 4 * size] + images).digest())
        return keys


def _images_from(layout: Layout, start: int, size: int) -> bytes:
    """All images have the same tokens, so a page's key also covers the content of those that begin in it."""
    return b"".join(each.start.to_bytes(4) + each.digest for each in layout.pictures if 0 <= each.start - start < size)
