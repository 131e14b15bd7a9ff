"""A device whose tokens are a hash of what its caches and seats really hold, and the unbatched oracle for it."""

import copy
import hashlib
from collections import deque
from itertools import pairwise

import numpy as np

from qrun._choices import BANS, CHOICE, COUNTS, GIVEN, MASKED, PENALIZED, SCORED
from qrun._plan import DRAFT, TEXT, CacheGroup, Plan
from qrun._request import Logprobs
from qrun._runner import Runner
from qrun._step import NOT_FINITE
from qrun._text.matcher import GrammarFailed

VOCABULARY = 23
POISON = 22  # its logits are not finite; it is never sampled


def logits_after(history, long_rope=False):
    digest = hashlib.sha256(repr((history, long_rope)).encode()).digest()
    return np.frombuffer(digest, np.uint8)[:VOCABULARY].astype(np.float32)


def next_token(history, long_rope=False, temperature=0, top_p=1, top_k=0, seed=0, allowed=range(POISON)):
    if POISON in history:
        return NOT_FINITE
    knobs = (round(temperature, 3), round(top_p, 3), top_k, seed) if temperature else ()
    return allowed[int.from_bytes(hashlib.sha256(repr((history, long_rope, knobs)).encode()).digest()) % len(allowed)]


def logprobs_after(history, long_rope, token, listed):
    values = (-logits_after(history, long_rope)).tolist()
    return Logprobs(values[token], tuple(enumerate(values[:listed])))


class FakeMatcher:
    """Its grammar is "end N" or "fail N", for what the Nth token does. What it allows follows the last token."""

    def __init__(self, grammar, stop_ids):
        self._outcome, count = grammar.split()
        self._left, self._last, self._stop_ids = int(count), 0, stop_ids

    def allowed(self, may_end):
        return [t for t in range(POISON) if (t + self._last) % 3 == 0 and (may_end or t not in self._stop_ids)]

    def mask(self, may_end):
        return np.array([sum(1 << token for token in self.allowed(may_end))], np.uint32)

    def advance(self, token):
        self._left, self._last = self._left - 1, token
        if not self._left and self._outcome == "fail":
            raise GrammarFailed("too hard")
        return not self._left

    def copy(self):
        return copy.copy(self)


class FakeDevice:
    """Each entry and each seat holds a stamp: the rope and every token up to its own. So a read of anything stale or
    foreign fails. As on a real device, a step writes all its entries before any token attends, and a NaN spoils
    all that its chunk writes.
    """

    description = "a fake device"

    def __init__(self, plan, limits, pages, window_pages, seats, overlaps):
        self.plan, self.limits, self.overlaps = plan, limits, overlaps
        self.pages, self.window_pages, self.seats = pages, window_pages, seats
        self.steps = []
        self.idle_submits = 0
        self._kv, self._window, self._states, self._tallies = {}, {}, {}, {}
        self._spoiled = set()
        self._flights = deque()
        self._sampled = []
        self._outputs = []
        self._hidden, self._draft_kv = [], {}
        self.head_misses = 0  # of 10
        self.embedded = 0

    def embed(self, pixels, places):
        self.embedded += 1
        return pixels.sum(axis=1, keepdims=True)

    def submit(self, step):
        if step.program != TEXT:
            return self._draft(step)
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
        self._hidden = stamps if len(step.output_rows) else None
        self._outputs = [(list(history), rope) for history, rope in (stamps[row] for row in step.output_rows)]
        records = np.zeros(len(self._outputs), CHOICE)
        if step.choices:
            records = np.frombuffer(step.choices.records, CHOICE)
            self._tallies |= {each.row: (each.prompt + each.reply, each.stop_ids) for each in step.choices.recounts}
        rows = zip(self._outputs, step.sampling.tolist(), records.tolist(), strict=True)
        draws = [self._draw(step, *output, sampling, *record[:6]) for output, sampling, record in rows]
        self._sampled = [token for token, _ in draws]
        self._flights.append((TEXT, draws))

    def _draft(self, step):
        """The head knows the model's greedy choice, but only from the right hidden state and a sound cache."""
        assert len(self._flights) < 4 and len(step.tokens) <= self.limits.tokens
        assert (step.program == DRAFT) == (self.steps[-1].slots is step.slots)
        size, stamps = self.plan.caches["kv"].page_tokens, []
        for token, row, length in zip(step.tokens.tolist(), step.carried_rows, step.lengths, strict=True):
            history, rope = self._hidden[row]
            assert len(history) == length
            stamps.append(((*history, self._sampled[-1 - token] if token < 0 else token), rope))
        self._draft_kv.update(zip(step.slots.tolist(), stamps, strict=True))
        guesses = []
        for row in step.output_rows:
            history, rope = stamps[row]
            table = step.pages[step.page_starts[row] :]
            entries = [self._draft_kv[table[at // size] * size + at % size][0] for at in range(len(history) - 1)]
            # The last entry of a shared page was made with its first owner's next token.
            sound = all(entry[:-1] == history[: at + 1] for at, entry in enumerate(entries))
            sound &= self.limits.prefix_caching or all(e == history[: len(e)] for e in entries)
            miss = not sound or hash(history) % 10 < self.head_misses
            guesses.append(next_token(list(history), rope) - miss)
        self._hidden, self._sampled = stamps, guesses or self._sampled
        self._flights.append((step.program, [(guess, False) for guess in guesses]))

    def collect(self):
        _, self._collected = self._flights.popleft()
        return np.array([token for token, _ in self._collected], np.int32)

    def logprobs(self):
        rows = [scores for _, scores in self._collected]
        return [scores or None for scores in rows] if any(scores is not False for scores in rows) else []

    def logits(self, outputs):
        assert not self._flights and outputs == len(self._outputs)
        return np.stack([logits_after(*output) for output in self._outputs])

    def close(self):
        assert not self._flights

    def _draw(self, step, history, rope, sampling, flags, tally, last, mask, listed, given):
        allowed = range(POISON)
        if flags & COUNTS:
            self._tallies[tally][0].append(self._sampled[-1 - last] if last < 0 else last)
        if flags & PENALIZED:
            assert self._tallies[tally][0] == history
        if flags & BANS:
            allowed = [token for token in allowed if token not in self._tallies[tally][1]]
        if flags & MASKED:
            allowed = [token for token in allowed if step.choices.masks[mask][0] >> token & 1]
        token = next_token(history, rope, *sampling, allowed)
        if not flags & SCORED:
            return token, False
        return token, None if token == NOT_FINITE else logprobs_after(
            history, rope, given if flags & GIVEN else token, listed
        )

    def _stamps(self, step, start, stop):
        history = ()
        if before := int(step.lengths[start]) - 1:
            page, offset = divmod(before - 1, size := self.plan.caches["kv"].page_tokens)
            history, _ = self._kv[int(step.pages[step.page_starts[start] + page]) * size + offset]
        assert len(history) == before
        ropes = step.long_ropes[start:stop].tolist() if self.plan.long_rope else [0] * (stop - start)
        for row, (token, rope) in enumerate(zip(step.tokens[start:stop].tolist(), ropes, strict=True), start):
            token, position = self._sampled[-1 - token] if token < 0 else token, int(step.positions[row])
            if step.spliced is not None and step.splices[row] >= 0:
                places, sight = step.places[2 * row : 2 * row + 2].tolist(), int(step.sights[row])
                assert sight <= step.lengths[stop - 1]
                token = round(float(step.spliced[step.splices[row], 0])), position, *places, sight
            elif position != len(history):
                token = token, position
            history += (token,)
            yield history, bool(rope)

    def _attend(self, step, stamps, name, entries, pool, slots, page_starts, pages):
        size, window = self.plan.caches[name].page_tokens, self.plan.caches[name].window
        slots, pages = slots.tolist(), pages.tolist()
        assert len(set(slots)) == len(stamps)
        assert all(pages.count(page) == 1 for page in {slot // size for slot in slots})
        assert 0 <= min(pages) <= max(pages) < pool
        entries.update(zip(slots, stamps, strict=True))
        seen = set()
        for start, stop in pairwise(step.starts.tolist()):
            (table_start,) = set(page_starts[start:stop].tolist())
            history, rope = stamps[stop - 1]
            spoiled = POISON in history
            (self._spoiled.update if spoiled else self._spoiled.difference_update)((name, s) for s in slots[start:stop])
            first = max(int(step.lengths[start]) - window, 0) if window else 0
            assert table_start + first // size >= 0
            for position in range(first, len(history)):
                seen.add(index := table_start + position // size)
                assert entries[slot := pages[index] * size + position % size] == (history[: position + 1], rope)
                assert spoiled or (name, slot) not in self._spoiled
        assert len(seen) == len(pages)

    def _recur(self, step, stamps):
        seats = step.seats.tolist()
        assert len(set(seats)) == len(seats) and 0 <= min(seats) <= max(seats) < self.seats
        assert len(step.seat_copies) <= 4 * self.limits.sequences
        for source, target in step.seat_copies.reshape(-1, 2).tolist():
            assert source != target and 0 <= target < self.seats
            self._states[target] = self._states[source]
        for seat, (start, stop) in zip(seats, pairwise(step.starts.tolist()), strict=True):
            history, rope = stamps[start]
            assert len(history) == 1 or self._states[seat] == (history[:-1], rope)
            self._states[seat] = stamps[stop - 1]
        forks = {seat: stamps[row] for row, seat in enumerate(step.forks.tolist()) if seat >= 0}
        assert len(forks) == (step.forks >= 0).sum() and forks.keys().isdisjoint(seats)
        assert len(step.forks) in (0, len(stamps)) and all(seat < self.seats for seat in forks)
        self._states |= forks

    def _check(self, step):
        count = len(step.tokens)
        assert sum(program == TEXT for program, _ in self._flights) < (2 if self.overlaps else 1)
        assert self.overlaps or step.tokens.min() >= 0
        assert step.tokens.max() < VOCABULARY
        assert 0 < count <= self.limits.tokens
        assert len(step.output_rows) <= self.limits.outputs and len(step.starts) - 1 <= self.limits.sequences
        assert step.starts[0] == 0 and step.starts[-1] == count and (np.diff(step.starts) > 0).all()
        assert step.lengths.max() <= self.limits.context
        assert self.limits.image_tokens or (step.lengths == step.positions + 1).all()
        for start, stop in pairwise(step.starts.tolist()):
            assert (np.diff(step.lengths[start:stop]) == 1).all()


def fake_runner(limits, pages, page_tokens, overlaps, window=0, window_pages=0, seats=0, long_rope=0, **options):
    caches = {"kv": CacheGroup(page_tokens, (1,), "f16")}
    if window:
        caches["window"] = CacheGroup(page_tokens, (1,), "f16", window)
    plan = Plan("fake", VOCABULARY, VOCABULARY, {}, {}, caches, {}, state_bytes=(1,) * bool(seats), long_rope=long_rope)
    return Runner(FakeDevice(plan, limits, pages, window_pages, seats, overlaps), plan, limits, **options)
