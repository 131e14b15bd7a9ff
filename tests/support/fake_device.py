"""A device whose tokens are a hash of what its caches and seats really hold, and the unbatched oracle for it."""

import hashlib
from collections import deque
from itertools import pairwise

import numpy as np

from qrun._plan import CacheGroup, Plan
from qrun._runner import Runner
from qrun._step import NOT_FINITE

VOCABULARY = 23
POISON = 22  # its logits are not finite; it is never sampled


def logits_after(history, long_rope=False):
    digest = hashlib.sha256(repr((history, long_rope)).encode()).digest()
    return np.frombuffer(digest, np.uint8)[:VOCABULARY].astype(np.float32)


def next_token(history, long_rope=False, temperature=0, top_p=1, top_k=0, seed=0):
    if POISON in history:
        return NOT_FINITE
    knobs = (round(temperature, 3), round(top_p, 3), top_k, seed) if temperature else ()
    return int.from_bytes(hashlib.sha256(repr((history, long_rope, knobs)).encode()).digest()) % POISON


class FakeDevice:
    """Each entry and each seat holds a stamp: the rope and every token up to its own. So a read of anything stale or
    foreign fails. As on a real device, a step writes all its entries before any token attends.
    """

    description = "a fake device"

    def __init__(self, plan, limits, pages, window_pages, seats, overlaps):
        self.plan, self.limits, self.overlaps = plan, limits, overlaps
        self.pages, self.window_pages, self.seats = pages, window_pages, seats
        self.steps = []
        self.idle_submits = 0
        self._kv, self._window, self._states = {}, {}, {}
        self._flights = deque()
        self._sampled = []
        self._outputs = []

    def submit(self, step):
        self._check(step)
        self.steps.append(step)
        self.idle_submits += not self._flights
        stamps = [stamp for sequence in pairwise(step.starts.tolist()) for stamp in self._stamps(step, *sequence)]
        self._attend(step, stamps, "kv", self._kv, self.pages, step.slots, step.page_starts, step.pages)
        if "window" in self.plan.caches:
            tables = step.window_slots, step.window_page_starts, step.window_pages
            self._attend(step, stamps, "window", self._window, self.window_pages, *tables)
        if self.plan.state_bytes:
            self._recur(step, stamps)
        self._outputs = [(list(history), rope) for history, rope in (stamps[row] for row in step.output_rows)]
        draws = zip(self._outputs, step.sampling.tolist(), strict=True)
        self._sampled = [next_token(*output, *sampling) for output, sampling in draws]
        self._flights.append(self._sampled)

    def collect(self):
        return np.array(self._flights.popleft(), np.int32)

    def logits(self, outputs):
        assert not self._flights and outputs == len(self._outputs)
        return np.stack([logits_after(*output) for output in self._outputs])

    def close(self):
        assert not self._flights

    def _stamps(self, step, start, stop):
        history = ()
        if before := int(step.positions[start]):
            page, offset = divmod(before - 1, size := self.plan.caches["kv"].page_tokens)
            history, _ = self._kv[int(step.pages[step.page_starts[start] + page]) * size + offset]
        assert len(history) == before
        ropes = step.long_ropes[start:stop].tolist() if self.plan.long_rope else [0] * (stop - start)
        for token, rope in zip(step.tokens[start:stop].tolist(), ropes, strict=True):
            history += (self._sampled[-1 - token] if token < 0 else token,)
            yield history, bool(rope)

    def _attend(self, step, stamps, name, entries, pool, slots, page_starts, pages):
        size, _, _, window = self.plan.caches[name]
        slots, pages = slots.tolist(), pages.tolist()
        assert len(set(slots)) == len(stamps) and len(set(pages)) == len(pages)
        assert 0 <= min(pages) <= max(pages) < pool
        entries.update(zip(slots, stamps, strict=True))
        seen = set()
        for start, stop in pairwise(step.starts.tolist()):
            (table_start,) = set(page_starts[start:stop].tolist())
            history, rope = stamps[stop - 1]
            first = max(int(step.lengths[start]) - window, 0) if window else 0
            assert table_start + first // size >= 0
            for position in range(first, len(history)):
                seen.add(index := table_start + position // size)
                assert entries[pages[index] * size + position % size] == (history[: position + 1], rope)
        assert len(seen) == len(pages)

    def _recur(self, step, stamps):
        seats = step.seats.tolist()
        assert len(set(seats)) == len(seats) and 0 <= min(seats) <= max(seats) < self.seats
        for seat, (start, stop) in zip(seats, pairwise(step.starts.tolist()), strict=True):
            history, rope = stamps[start]
            assert len(history) == 1 or self._states[seat] == (history[:-1], rope)
            self._states[seat] = stamps[stop - 1]

    def _check(self, step):
        count = len(step.tokens)
        assert len(self._flights) < (2 if self.overlaps else 1)
        assert self.overlaps or step.tokens.min() >= 0
        assert step.tokens.max() < VOCABULARY
        assert 0 < count <= self.limits.tokens
        assert len(step.output_rows) <= self.limits.outputs and len(step.starts) - 1 <= self.limits.sequences
        assert step.starts[0] == 0 and step.starts[-1] == count and (np.diff(step.starts) > 0).all()
        assert step.lengths.max() <= self.limits.context and (step.lengths == step.positions + 1).all()
        for start, stop in pairwise(step.starts.tolist()):
            assert (np.diff(step.positions[start:stop]) == 1).all()


def fake_runner(limits, pages, page_tokens, overlaps, window=0, window_pages=0, seats=0, long_rope=0):
    caches = {"kv": CacheGroup(page_tokens, (1,), "f16")}
    if window:
        caches["window"] = CacheGroup(page_tokens, (1,), "f16", window)
    plan = Plan("fake", VOCABULARY, VOCABULARY, {}, {}, caches, {}, state_bytes=(1,) * bool(seats), long_rope=long_rope)
    return Runner(FakeDevice(plan, limits, pages, window_pages, seats, overlaps), plan, limits)
