"""Continuous batching: decide what each step holds. The only call to a device is for an image's embeddings."""

import time
from collections import deque

from qrun._batch import Batch
from qrun._cache import Cache
from qrun._flight import Flight
from qrun._guides import Guide
from qrun._notes import NO_TOKEN, Guesses, Notes, Prefill, Slots, Stats
from qrun._options import BadValue
from qrun._prefixes import Prefixes
from qrun._request import Event, Finish, Logprobs, Request
from qrun._sampler import Tallies
from qrun._sequence import Sequence
from qrun._speculation.trial import Trial, room
from qrun._step import NOT_FINITE, Limits, Step
from qrun._vision.layout import Images, lay_out

_MOST_PASSED = 32  # requests that wait for another's prefill, and that later ones may pass in one step


class Scheduler:
    """First come, first served. `schedule` may run one step ahead of `complete`, unless `needs_tokens`."""

    def __init__(self, cache: Cache, limits: Limits, vocabulary: int, images: Images | None = None) -> None:
        self.preemptions = 0
        self.notes = Notes({}, {}, {})
        self._cache = cache
        self._limits = limits
        self._images = images
        self._guesses = Guesses()
        self._most_running = min(limits.sequences, limits.tokens, limits.outputs)
        self._tallies = Tallies(limits, vocabulary)
        alike = not cache.window or cache.window.page_tokens == cache.kv.page_tokens
        self._prefixes = Prefixes(cache) if limits.prefix_caching and alike else None
        self._queries = self._hits = 0
        self._sequences: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._paused: set[Sequence] = set()
        self._running: list[Sequence] = []  # oldest first
        self._flights: deque[Flight] = deque()

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    @property
    def needs_tokens(self) -> bool:
        """Whether the step in flight must complete before the next is scheduled."""
        return bool(self._flights) and self._flights[-1].decisive

    @property
    def latest(self) -> Flight:
        return self._flights[-1]

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._flights)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self._paused)

    def stats(self) -> Stats:
        pools = {name: Slots(pool.pages, pool.free) for name, pool in self._cache.pools.items()}
        counts = self.running, self.waiting, self.preemptions, self._queries, self._hits
        return Stats(*counts, self._cache.usage, pools, self._guesses)

    def take_notes(self) -> Notes | None:
        """About the events since the last call."""
        if not any(notes := self.notes):
            return None
        self.notes = Notes({}, {}, {})
        return notes

    def add(self, key: int, request: Request, guide: Guide | None = None, arrived: float | None = None) -> None:
        if not request.prompt or request.max_tokens < 0 or key in self._sequences:
            raise ValueError("a request needs a prompt, a count of tokens and a key of its own")
        if request.grammar is not None and request.max_tokens and not guide:
            raise ValueError("a request with a grammar needs a guide")
        if request.pictures and request.prompt_logprobs is not None:
            raise ValueError("a step may lack the outputs to score an image whole")
        layout = lay_out(request.pictures, len(request.prompt), self._images)
        sequence = Sequence(key, request, self._tallies.sampler(request), guide, layout, arrived or time.monotonic())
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

    def pause(self, key: int) -> None:
        """Set a sequence aside, holding nothing. Tokens that are in flight still come."""
        if (sequence := self._sequences.get(key)) and sequence.length < sequence.final_length:
            self._withdraw(sequence)
            self._paused.add(sequence)

    def resume(self, key: int) -> None:
        if (sequence := self._sequences.get(key)) and sequence in self._paused:
            self._paused.remove(sequence)
            self._waiting.appendleft(sequence)

    def decoding(self) -> list[Sequence]:
        """The running sequences, unless one of them is still in prefill."""
        return [] if any(each.cached < each.prefill_end for each in self._running) else self._running

    def open_trials(self, wanted: dict[Sequence, int]) -> dict[Sequence, int]:
        """Start a Trial for each, of as many guesses as take nothing that others need. No step may be in flight."""
        cache, counts = self._cache, {}
        for sequence, most in wanted.items():
            spare = len(self._running) - 1, bool(self._waiting)
            if count := min(most, room(cache, sequence, *spare, snapshots=bool(cache.seats and self._prefixes))):
                sequence.trial, counts[sequence] = Trial(cache, sequence, count), count
        return counts

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can run before a step completes or a request comes."""
        cache, running, prefixes = self._cache, self._running, self._prefixes
        page_tokens, window, plain = cache.kv.page_tokens, cache.window, cache.plain
        snapshots = prefixes if cache.seats else None
        batch, flight, passed = Batch(cache), Flight(), list[Sequence]()
        rows, preemptions, budget, index = flight.rows, self.preemptions, self._limits.tokens, 0
        # After a preemption there is no room to admit into.
        while index < len(running) or (budget and preemptions == self.preemptions and self._admit(len(rows), passed)):
            sequence = running[index]
            index += 1
            lease, start, stop, trial = sequence.lease, sequence.cached, sequence.length, sequence.trial
            if prefill := start < sequence.prefill_end:
                later = len(running) - index  # each is left a token and an output
                stop = self._chunk_end(sequence, budget - later, self._limits.outputs - len(rows) - later)
                if stop == start:  # an image that must come whole waits for room
                    continue
            if stop > len(lease.table) * page_tokens or (window and stop > window.end(lease)):
                stop = self._make_room(sequence, stop)
                if stop == start:
                    break
            if prefill:
                self._add_chunk(batch, flight, sequence, stop)
            else:
                token = sequence.tokens[start] if start < len(sequence.tokens) else -1 - sequence.output
                if trial:
                    batch.add_tokens([token, *trial.tokens], start, lease.table)
                else:
                    batch.add_token(token, start, lease.table)
                if snapshots and not start % page_tokens:
                    snapshots.snapshot_reply(sequence.trail, start)
                    sequence.fresh = True
            guessed = len(trial.tokens) if trial else 0
            if not plain or sequence.layout:
                batch.describe(lease, sequence.layout, start, stop + guessed, sequence.length)
            sequence.cached = stop
            budget -= stop + guessed - start
            if stop < sequence.length:
                flight.onward[len(batch) - 1] = sequence.tokens[stop]
                continue
            seed = sequence.seed_at(stop)
            if sampler := sequence.sampler:
                guide = sequence.guide
                batch.sample_with(sampler, seed, sequence.tokens, guide.mask if guide else None, guessed)
                flight.decisive |= guide is not None
            else:
                batch.sample_last(sequence.temperature, sequence.top_p, sequence.top_k, seed, guessed)
            sequence.output = len(rows)
            sequence.length += 1
            rows.append(sequence)
            if trial:
                trial.add_outputs(batch, sequence)
                rows += [None] * guessed
                flight.decisive = True
        self._waiting.extendleft(reversed(passed))
        if not batch:
            return None
        while snapshots and snapshots.copies:
            batch.copy_seat(*snapshots.copies.pop(0))
        self._after(flight)
        return batch.step()

    def complete(self, tokens: list[int], logprobs: list[Logprobs | None]) -> list[Event]:
        """Take what the oldest step in flight sampled and scored."""
        flight = self._flights.popleft()
        events: list[Event] = []
        for scorer, rows in flight.scoring:
            events += self._keep_scores(scorer, logprobs[rows])
        for row, (sequence, token) in enumerate(zip(flight.rows, tokens, strict=True)):
            if not sequence:
                continue
            if trial := sequence.trial:
                own = slice(row, row + 1 + len(trial.tokens))
                self._judge(sequence, trial, tokens[own], logprobs[own], events)
            else:
                self._take(sequence, token, logprobs[row] if logprobs else None, events)
        return events

    def _take(
        self, sequence: Sequence, token: int, scores: Logprobs | None, events: list[Event], guide: Guide | None = None
    ) -> None:
        """`guide` is the sequence's own after this token, if that is known."""
        if sequence.fresh:
            self._settle(sequence, token != NOT_FINITE)
        if sequence.ended:  # cancelled, or it stopped after this step was scheduled
            return
        if token == NOT_FINITE:
            events.append(self._condemn(sequence))
            return
        sequence.tokens.append(token)
        finish: Finish | None = "length" if len(sequence.tokens) == sequence.final_length else None
        if finish and not sequence.request.max_tokens:
            token = NO_TOKEN
        elif token in sequence.stop_ids:
            finish = "stop"
        elif guide:
            sequence.guide = guide
        elif sequence.guide:
            try:
                finish = "stop" if sequence.guide.advance(token, last=bool(finish)) else finish
            except BadValue as error:
                self.notes.failures[sequence.key] = str(error)
                self._end(sequence)
                return
        if scores and token != NO_TOKEN:
            self.notes.logprobs.setdefault(sequence.key, []).append(scores)
        if finish:
            self._end(sequence)
        events.append((sequence.key, token, finish))

    def _judge(
        self, sequence: Sequence, trial: Trial, tokens: list[int], logprobs: list[Logprobs | None], events: list[Event]
    ) -> None:
        if NOT_FINITE in tokens:  # a wrong guess may be to blame, and its NaN may have spread to the rows before it
            self._settle(sequence, finite=False)
            sequence.wary, sequence.length = True, sequence.length - 1
            self._restart(sequence)
            return
        accepted, sequence.trial = trial.judge(tokens), None
        self._guesses = self._guesses.after(len(trial.tokens), accepted)
        for index, token in enumerate(tokens[: accepted + 1]):
            guide = trial.guides[index] if trial.guides and index < accepted else None
            self._take(sequence, token, logprobs[index] if logprobs else None, events, guide)
            if sequence.ended:
                return
            if index < accepted:
                sequence.cached, sequence.length = sequence.cached + 1, sequence.length + 1
        self._slide([sequence])

    def _chunk_end(self, sequence: Sequence, tokens: int, outputs: int) -> int:
        start = sequence.cached
        stop = min(sequence.length, start + tokens)
        if sequence.scoring:
            stop = min(stop, max(start, sequence.scored) + outputs)
        stop = self._prefixes.cut(sequence.trail, start, stop) if self._prefixes else stop
        return sequence.layout.before(stop) if sequence.layout else stop

    def _add_chunk(self, batch: Batch, flight: Flight, sequence: Sequence, stop: int) -> None:
        start, first = sequence.cached, len(batch)
        batch.add_tokens(sequence.tokens[start:stop], start, sequence.lease.table)
        if self._prefixes:
            self._prefixes.draft(sequence.trail, start, stop)
        if sequence.scores is not None and (following := sequence.request.prompt[sequence.scored + 1 : stop + 1]):
            batch.score(first + sequence.scored - start, following, sequence.scores.width)
            flight.scoring.append((sequence, slice(len(flight.rows), len(flight.rows) + len(following))))
            flight.rows += [None] * len(following)
            sequence.scored += len(following)

    def _after(self, flight: Flight) -> None:
        """Free what no later step needs."""
        long_rope = self._cache.long_rope
        self._slide(self._running)
        for sequence in reversed(flight.rows):
            if not sequence:
                continue
            if sequence.length == sequence.final_length:  # its last token is never fed back
                self._evict(sequence)
            elif sequence.cached == long_rope:  # all that it has cached was turned by the short rope
                self._restart(sequence)
        self._flights.append(flight)

    def _slide(self, sequences: list[Sequence]) -> None:
        if window := self._cache.window:
            for each in sequences:
                if each.cached + 1 - window.window < (each.lease.behind + 1) * window.page_tokens:
                    continue
                if self._prefixes:
                    self._prefixes.slide(each.trail, each.cached)
                else:
                    window.slide(each.lease, each.cached)

    def _keep_scores(self, sequence: Sequence, logprobs: list[Logprobs | None]) -> list[Event]:
        if not sequence.ended and sequence.scores is not None:
            for scores in logprobs:
                if not scores:
                    return [self._condemn(sequence)]
                sequence.scores.append(scores)
        return []

    def _settle(self, sequence: Sequence, finite: bool) -> None:
        sequence.fresh = False
        if self._prefixes:
            self._prefixes.settle(sequence.trail, finite)
        if not sequence.ended and len(sequence.tokens) == len(sequence.request.prompt):
            seconds = sequence.started - sequence.arrived, time.monotonic() - sequence.started
            self.notes.prefills[sequence.key] = Prefill(sequence.hit, *seconds, sequence.scores)
            sequence.scores = None

    def _condemn(self, sequence: Sequence) -> Event:
        if self._prefixes:
            self._prefixes.condemn(sequence.trail)
        self._end(sequence)
        return sequence.key, NOT_FINITE, "not_finite"

    def _admit(self, outputs: int, passed: list[Sequence]) -> bool:
        """Start the next sequence if it fits. Those whose prefix another is computing are moved to `passed`."""
        waiting, prefixes, seats = self._waiting, self._prefixes, self._cache.seats
        if not waiting or len(self._running) == self._most_running or outputs == self._limits.outputs:
            return False
        while waiting and len(passed) < _MOST_PASSED and (not seats or seats.free):
            sequence = waiting[0]
            if len(sequence.tokens) < sequence.length:  # it is to be recomputed, and its last token is on the device
                return False
            skippable = sequence.scored if sequence.scoring else sequence.length - 1
            found = prefixes.find(sequence.trail, skippable) if prefixes else 0
            if found is None:
                passed.append(waiting.popleft())
            elif self._fits(sequence, found):
                self._start(waiting.popleft(), found)
                return True
            else:
                break
        return False

    def _fits(self, sequence: Sequence, found: int) -> bool:
        """Whether its tokens, and its window, fit with a page to spare for each sequence that will grow."""
        kv, window, running = self._cache.kv, self._cache.window, self._running
        shared, shared_window = self._prefixes.held(sequence.trail, found) if self._prefixes else (0, 0)
        spare = sum(other.final_length - 1 > len(other.lease.table) * kv.page_tokens for other in running)
        if kv.pages_for(sequence.length) - shared + spare > kv.free:
            return False
        if not window:
            return True
        spare = sum(other.final_length - 1 > window.end(other.lease) for other in running)
        return min(window.pages_for(sequence.length), window.decode_pages) - shared_window + spare <= window.free

    def _start(self, sequence: Sequence, found: int) -> None:
        cache = self._cache
        if self._prefixes:
            self._prefixes.begin(sequence.trail, found)
        cache.kv.grow(sequence.lease.table, sequence.length)
        if cache.seats:
            cache.seats.grow(sequence.lease.seat, 1)
        sequence.cached, sequence.prefill_end, sequence.fresh = found * cache.kv.page_tokens, sequence.length, True
        if not sequence.started:
            sequence.started, sequence.hit = time.monotonic(), sequence.cached
            if self._prefixes and not sequence.scoring:
                self._queries += sequence.length
                self._hits += sequence.hit
        self._running.append(sequence)

    def _make_room(self, sequence: Sequence, stop: int) -> int:
        """Get pages for the tokens before `stop`, and return how far the sequence can go.

        A chunk shrinks to the window pages that are free. If none of it fits, the newest sequences give up all they
        hold, and perhaps this one too. The oldest never does, since any one sequence fits alone.
        """
        kv, window, start = self._cache.kv, self._cache.window, sequence.cached
        while True:
            if kv.grow(sequence.lease.table, sequence.length):
                reached = window.extend(sequence.lease, stop) if window else stop
                if (reached := sequence.layout.before(reached) if sequence.layout else reached) > start:
                    return reached
            victim = self._running[-1]
            self._restart(victim)
            self.preemptions += 1
            if victim is sequence:
                return start

    def _restart(self, sequence: Sequence) -> None:
        """Put a sequence first in line, to be recomputed from whatever the prefix cache then has of it."""
        self._evict(sequence)
        self._waiting.appendleft(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        if sequence.trial:
            sequence.trial.drop()
            sequence.trial = None
        if not self._prefixes:
            self._cache.release(sequence.lease)
        else:
            if sequence.cached < sequence.prefill_end:  # no logits will come to prove its drafts
                self._prefixes.settle(sequence.trail, sound=False)
            self._prefixes.release(sequence.trail)
        sequence.cached = 0

    def _withdraw(self, sequence: Sequence) -> None:
        if sequence.lease.table:
            self._evict(sequence)
        elif sequence in self._paused:
            self._paused.remove(sequence)
        elif sequence.length < sequence.final_length:
            self._waiting.remove(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        if sequence.sampler:
            sequence.sampler.release()
        sequence.ended = True
        del self._sequences[sequence.key]
