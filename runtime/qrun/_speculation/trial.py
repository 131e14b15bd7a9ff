"""One sequence's guesses in one step, and the pages and seats that they borrow.

Each guess's row is sampled just as it would be in a step of its own, with that position's seed. A guess stands if
the row before it sampled the same token. So the reply is the one that plain decoding gives, at any temperature.
"""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

from qrun._cache import Cache
from qrun._pages import empty_table

if TYPE_CHECKING:
    from qrun._batch import Batch
    from qrun._guides import Guide
    from qrun._sequence import Sequence


def room(cache: Cache, sequence: Sequence, spare_pages: int, spare_seats: int, snapshots: bool) -> int:
    """How many guesses can follow a sequence's last token, and leave so much free for others."""
    lease, kv, window, stop = sequence.lease, cache.kv, cache.window, sequence.length
    ends = [sequence.final_length - 1, (len(lease.table) + max(kv.free - spare_pages, 0)) * kv.page_tokens]
    if window:
        ends.append(window.end(lease) + max(window.free - spare_pages, 0) * window.page_tokens)
    if cache.seats:
        ends.append(stop + cache.seats.free - spare_seats)
    if snapshots:  # one is taken where a step starts a page
        ends.append(kv.pages_for(stop) * kv.page_tokens)
    if stop <= cache.long_rope:  # a plain step reaches that point, and the sequence then starts again
        ends.append(cache.long_rope - 1)
    return max(min(ends) - stop, 0)


class Trial:
    def __init__(self, cache: Cache, sequence: Sequence, count: int) -> None:
        """Takes pages for `count` guesses, for which there must be `room`."""
        self.tokens: list[int] = []
        self.guides: list[Guide] = []  # the sequence's grammar after each guess
        self._seats = empty_table()  # for the state before each guess; the sequence's own gets that after the last
        self._cache, self._lease, self._start = cache, sequence.lease, sequence.length
        cache.take(sequence.lease, sequence.length + count)
        if cache.seats:
            cache.seats.grow(self._seats, count)

    def fill(self, guesses: list[int], guide: Guide | None) -> None:
        """Take the guesses up to the first that failed, or that the grammar rules out."""
        for token in takewhile(lambda token: token >= 0, guesses):
            if guide:
                if not (guide := guide.after(token)):
                    break
                self.guides.append(guide)
            self.tokens.append(token)
        self._cache.trim(self._lease, self._start + len(self.tokens))
        if self._cache.seats:
            self._cache.seats.shrink(self._seats, len(self.tokens))

    def add_outputs(self, batch: Batch, sequence: Sequence) -> None:
        """The batch ends with the guesses, and the token before them has its output."""
        for index in range(len(self.tokens)):
            seed = sequence.seed_at(self._start + 1 + index)
            back = len(self.tokens) - 1 - index
            if sampler := sequence.sampler:
                mask = self.guides[index].mask if self.guides else None
                batch.sample_with(sampler.after_guess(index), seed, sequence.tokens + self.tokens, mask, back)
            else:
                batch.sample_last(sequence.temperature, sequence.top_p, sequence.top_k, seed, back)
        batch.mark_guesses(len(self.tokens), self._seats)

    def judge(self, sampled: list[int]) -> int:
        """Roll back all that follows the first wrong guess, and return how many were right."""
        accepted = next((at for at, guess in enumerate(self.tokens) if guess != sampled[at]), len(self.tokens))
        if accepted < len(self._seats):
            self._lease.seat[0], self._seats[accepted] = self._seats[accepted], self._lease.seat[0]
        self._cache.trim(self._lease, self._start + accepted)
        self.drop()
        return accepted

    def drop(self) -> None:
        if self._cache.seats:
            self._cache.seats.release(self._seats)
