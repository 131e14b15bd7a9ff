"""Continuous batching: decide what each step holds. Nothing here calls a device.

A device runs steps in order, so a page may go to a new owner while a step that uses it is still in flight.
"""

import hashlib
from collections import deque

from qrun._batch import Batch
from qrun._pages import PagePool, empty_table
from qrun._request import Event, Finish, Request
from qrun._step import NOT_FINITE, Limits, Step


class Sequence:
    def __init__(self, key: int, request: Request) -> None:
        self.key = key
        self.tokens = list(request.prompt)  # the prompt, then the reply as far as it is known
        self.length = len(self.tokens)  # also counts tokens that are being sampled
        self.final_length = self.length + request.max_tokens
        self.cached = 0  # how many tokens have been scheduled into `table`
        self.table = empty_table()
        self.output = 0  # its place among the outputs of the last step that sampled for it
        self.stop_ids = request.stop_ids
        self.temperature, self.top_p, self.top_k, seed = request.sampling
        self.seed = int.from_bytes(hashlib.blake2s(str(seed).encode(), digest_size=4).digest())
        self.ended = False


def draw_seed(seed: int, position: int) -> int:
    """One-to-one in the position, and independent of how the sequence is batched."""
    mixed = (seed + position) * 0x9E3779B1 & 0xFFFFFFFF
    mixed = (mixed ^ mixed >> 15 ^ seed) * 0x85EBCA6B & 0xFFFFFFFF
    return mixed ^ mixed >> 13


class Scheduler:
    """First come, first served. `schedule` may run one step ahead of `complete`."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.preemptions = 0
        self._pool = pool
        self._step_tokens = limits.tokens
        self._seats = min(limits.sequences, limits.tokens, limits.outputs)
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
        if self._pool.pages_for(sequence.final_length - 1) > self._pool.pages:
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
        page_tokens, running = self._pool.page_tokens, self._running
        batch, sampled = Batch(page_tokens), list[Sequence]()
        preemptions, budget, index = self.preemptions, self._step_tokens, 0
        # After a preemption there is no room to admit into, and the victim's last token may not be known yet.
        while budget and (index < len(running) or (preemptions == self.preemptions and self._admit())):
            sequence = running[index]
            start = sequence.cached
            count = min(sequence.length - start, budget)
            if start + count > len(sequence.table) * page_tokens and not self._make_room(sequence):
                break
            if count > 1:
                batch.add_tokens(sequence.tokens[start : start + count], start, sequence.table)
            else:
                token = sequence.tokens[start] if start < len(sequence.tokens) else -1 - sequence.output
                batch.add_token(token, start, sequence.table)
            sequence.cached += count
            budget -= count
            index += 1
            if sequence.cached == sequence.length:
                seed = draw_seed(sequence.seed, sequence.length) if sequence.temperature else 0
                batch.sample_last(sequence.temperature, sequence.top_p, sequence.top_k, seed)
                sequence.output = len(sampled)
                sequence.length += 1
                sampled.append(sequence)
        if not batch:
            return None
        for sequence in sampled:
            if sequence.length == sequence.final_length:  # its last token is never fed back
                self._evict(sequence)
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
        """Start the next sequence if all its tokens fit, with a page to spare for each one that will grow."""
        if not self._waiting or len(self._running) == self._seats:
            return False
        pool, sequence = self._pool, self._waiting[0]
        spare = sum(other.final_length - 1 > len(other.table) * pool.page_tokens for other in self._running)
        if pool.pages_for(sequence.length) + spare > pool.free:
            return False
        pool.grow(sequence.table, sequence.length)
        self._running.append(self._waiting.popleft())
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Take pages from the newest sequences, to be recomputed later. False if this one had to go too."""
        while not self._pool.grow(sequence.table, sequence.length):
            victim = self._running[-1]
            self._evict(victim)
            self._waiting.appendleft(victim)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._pool.release(sequence.table)
        sequence.cached = 0

    def _end(self, sequence: Sequence) -> None:
        if sequence.table:
            self._evict(sequence)
        elif sequence.length < sequence.final_length:
            self._waiting.remove(sequence)
        sequence.ended = True
        del self._sequences[sequence.key]
