"""Continuous batching: decide what each step holds. Nothing here calls a device."""

import hashlib
from collections import deque

from qrun._batch import Batch
from qrun._cache import Cache, Lease
from qrun._request import Event, Finish, Request
from qrun._step import NOT_FINITE, Limits, Step


class Sequence:
    def __init__(self, key: int, request: Request) -> None:
        self.key = key
        self.tokens = list(request.prompt)  # the prompt, then the reply as far as it is known
        self.length = len(self.tokens)  # also counts tokens that are being sampled
        self.final_length = self.length + request.max_tokens
        self.cached = 0  # how many tokens have been scheduled into `lease`
        self.lease = Lease()
        self.output = 0  # its place among the outputs of the last step that sampled for it
        self.stop_ids = request.stop_ids
        self.temperature, self.top_p, self.top_k, seed = request.sampling[:4]
        self.seed = int.from_bytes(hashlib.blake2s(str(seed).encode(), digest_size=4).digest())
        self.ended = False


def draw_seed(seed: int, position: int) -> int:
    """One-to-one in the position, and independent of how the sequence is batched."""
    mixed = (seed + position) * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15 ^ seed) * 0x85EBCA6B & 0xFFFFFFFF
    return mixed ^ mixed >> 13


class Scheduler:
    """First come, first served. `schedule` may run one step ahead of `complete`."""

    def __init__(self, cache: Cache, limits: Limits) -> None:
        self.preemptions = 0
        self._cache = cache
        self._step_tokens = limits.tokens
        self._most_running = min(limits.sequences, limits.tokens, limits.outputs)
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        # Oldest first. A sequence is admitted only with tokens that those before it left over, so all but the
        # last are decoding, and taking them in order puts decodes before prefill.
        self._running: list[Sequence] = []
        self._flights: deque[list[Sequence]] = deque()  # whom each uncompleted step samples for

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    @property
    def busy(self) -> bool:
        return bool(self._sequences or self._flights)

    def add(self, key: int, request: Request) -> None:
        sequence = Sequence(key, request)
        if not request.prompt or request.max_tokens < 1 or key in self._sequences:
            raise ValueError("a request needs a prompt, a token to generate and a key of its own")
        if sequence.final_length - 1 > self._cache.reach():
            raise ValueError("a request that is larger than the cache would wait for ever")
        self._sequences[key] = sequence
        self._waiting.append(sequence)

    def cancel(self, key: int) -> None:
        if sequence := self._sequences.get(key):
            self._end(sequence)

    def cancel_all(self) -> None:
        for sequence in list(self._sequences.values()):
            self._end(sequence)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before a step completes or a request comes."""
        cache, running = self._cache, self._running
        page_tokens, window, plain = cache.kv.page_tokens, cache.window, cache.plain
        batch, sampled = Batch(cache), list[Sequence]()
        preemptions, budget, index = self.preemptions, self._step_tokens, 0
        # After a preemption there is no room to admit into.
        while budget and (index < len(running) or (preemptions == self.preemptions and self._admit())):
            sequence = running[index]
            lease, start = sequence.lease, sequence.cached
            stop = min(sequence.length, start + budget)
            if stop > len(lease.table) * page_tokens or (window and stop > window.end(lease)):
                stop = self._make_room(sequence, stop)
                if stop == start:
                    break
            if stop - start > 1:
                batch.add_tokens(sequence.tokens[start:stop], start, lease.table)
            else:
                token = sequence.tokens[start] if start < len(sequence.tokens) else -1 - sequence.output
                batch.add_token(token, start, lease.table)
            if not plain:
                batch.add_extras(lease, start, stop, sequence.length)
            sequence.cached = stop
            budget -= stop - start
            index += 1
            if stop < sequence.length:
                break
            seed = draw_seed(sequence.seed, stop) if sequence.temperature else 0
            batch.sample_last(sequence.temperature, sequence.top_p, sequence.top_k, seed)
            sequence.output = len(sampled)
            sequence.length += 1
            sampled.append(sequence)
        if not batch:
            return None
        if window:
            for sequence in running[:index]:
                window.slide(sequence.lease, sequence.cached)
        for sequence in reversed(sampled):
            if sequence.length == sequence.final_length:  # its last token is never fed back
                self._evict(sequence)
            elif sequence.cached == cache.long_rope:  # all that it has cached was turned by the short rope
                self._restart(sequence)
        self._flights.append(sampled)
        return batch.step()

    def complete(self, tokens: list[int]) -> list[Event]:
        """Take what the oldest step in flight sampled."""
        events: list[Event] = []
        for sequence, token in zip(self._flights.popleft(), tokens, strict=True):
            if sequence.ended:  # cancelled, or it stopped after this step was scheduled
                continue
            sequence.tokens.append(token)
            finish: Finish | None = None
            if token == NOT_FINITE:
                finish = "not_finite"
            elif token in sequence.stop_ids:
                finish = "stop"
            elif len(sequence.tokens) == sequence.final_length:
                finish = "length"
            if finish:
                self._end(sequence)
            events.append((sequence.key, token, finish))
        return events

    def _admit(self) -> bool:
        """Start the next sequence if its tokens, or its window, fit with a page to spare for each that will grow."""
        if not self._waiting or len(self._running) == self._most_running:
            return False
        sequence, running = self._waiting[0], self._running
        kv, window, seats = self._cache.kv, self._cache.window, self._cache.seats
        if len(sequence.tokens) < sequence.length:  # it is to be recomputed, and its last token is still on the device
            return False
        if seats and not seats.free:
            return False
        spare = sum(other.final_length - 1 > len(other.lease.table) * kv.page_tokens for other in running)
        if kv.pages_for(sequence.length) + spare > kv.free:
            return False
        if window:
            spare = sum(other.final_length - 1 > window.end(other.lease) for other in running)
            if min(window.pages_for(sequence.length), window.decode_pages) + spare > window.free:
                return False
        kv.grow(sequence.lease.table, sequence.length)
        if seats:
            seats.grow(sequence.lease.seat, 1)
        running.append(self._waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence, stop: int) -> int:
        """Get pages for the tokens before `stop`, and return how far the sequence can go.

        A chunk shrinks to the window pages that are free. If not one token fits, the newest sequences give up all
        they hold, and perhaps this one too. The oldest never does, since any one sequence fits alone.
        """
        kv, window, start = self._cache.kv, self._cache.window, sequence.cached
        while True:
            if kv.grow(sequence.lease.table, sequence.length):
                reached = window.extend(sequence.lease, stop) if window else stop
                if reached > start:
                    return reached
            victim = self._running[-1]
            self._restart(victim)
            self.preemptions += 1
            if victim is sequence:
                return start

    def _restart(self, sequence: Sequence) -> None:
        """Put a sequence first in line, to be recomputed from its first token."""
        self._evict(sequence)
        self._waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._cache.release(sequence.lease)
        sequence.cached = 0

    def _end(self, sequence: Sequence) -> None:
        if sequence.lease.table:
            self._evict(sequence)
        elif sequence.length < sequence.final_length:
            self._waiting.remove(sequence)
        sequence.ended = True
        del self._sequences[sequence.key]
