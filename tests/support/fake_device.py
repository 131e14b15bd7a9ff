"""A device whose tokens are a hash of what its cache really holds, and the unbatched oracle for it."""

import hashlib
from collections import deque

import numpy as np

from qrun._plan import CacheGroup, Plan
from qrun._runner import Runner
from qrun._step import NOT_FINITE

VOCABULARY = 23
POISON = 22  # its logits are not finite; it is never sampled


def logits_after(history):
    digest = hashlib.sha256(repr(history).encode()).digest()
    return np.frombuffer(digest, np.uint8)[:VOCABULARY].astype(np.float32)


def next_token(history, temperature=0, top_p=1, top_k=0, seed=0):
    if POISON in history:
        return NOT_FINITE
    knobs = (round(temperature, 3), round(top_p, 3), top_k, seed) if temperature else ()
    return int.from_bytes(hashlib.sha256(repr((history, knobs)).encode()).digest()) % POISON


class FakeDevice:
    description = "a fake device"

    def __init__(self, limits, pages, page_tokens, overlaps):
        self.limits, self.pages, self.page_tokens, self.overlaps = limits, pages, page_tokens, overlaps
        self.steps = []
        self.idle_submits = 0
        self._cache = {}
        self._flights = deque()
        self._sampled = []
        self._histories = []

    def submit(self, step):
        self._check(step)
        self.steps.append(step)
        self.idle_submits += not self._flights
        for token, position, slot in zip(*(a.tolist() for a in (step.tokens, step.positions, step.slots)), strict=True):
            self._cache[slot] = (self._sampled[-1 - token] if token < 0 else token, position)
        self._histories = [self._history(step, row) for row in step.output_rows.tolist()]
        draws = zip(self._histories, step.sampling.tolist(), strict=True)
        self._sampled = [next_token(history, *sampling) for history, sampling in draws]
        self._flights.append(self._sampled)

    def collect(self):
        return np.array(self._flights.popleft(), np.int32)

    def logits(self, outputs):
        assert not self._flights and outputs == len(self._histories)
        return np.stack([logits_after(history) for history in self._histories])

    def close(self):
        assert not self._flights

    def _history(self, step, row):
        table, size = step.pages[step.page_starts[row] :].tolist(), self.page_tokens
        entries = [self._cache[table[i // size] * size + i % size] for i in range(step.lengths[row])]
        assert [position for _, position in entries] == list(range(step.positions[row] + 1))
        return [token for token, _ in entries]

    def _check(self, step):
        count = len(step.tokens)
        assert len(self._flights) < (2 if self.overlaps else 1)
        assert self.overlaps or step.tokens.min() >= 0
        assert step.tokens.max() < VOCABULARY
        assert 0 < count <= self.limits.tokens
        assert len(step.output_rows) <= self.limits.outputs and len(step.starts) - 1 <= self.limits.sequences
        assert step.starts[0] == 0 and step.starts[-1] == count and (np.diff(step.starts) > 0).all()
        assert step.lengths.max() <= self.limits.context
        assert len(set(step.slots.tolist())) == count
        assert len(set(step.pages.tolist())) == len(step.pages)
        assert step.pages.min() >= 0 and step.pages.max() < self.pages
        for start, stop in zip(step.starts[:-1], step.starts[1:], strict=True):
            assert len(set(step.page_starts[start:stop].tolist())) == 1
            assert (np.diff(step.positions[start:stop]) == 1).all()


def fake_runner(limits, pages, page_tokens, overlaps):
    plan = Plan("fake", VOCABULARY, VOCABULARY, {}, {}, {"kv": CacheGroup(page_tokens, (1,), "f16")}, {})
    return Runner(FakeDevice(limits, pages, page_tokens, overlaps), plan, limits)
