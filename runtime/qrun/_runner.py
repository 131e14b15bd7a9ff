"""Drive a device: generation through the scheduler, and logits through the same steps and pages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
from numpy.typing import NDArray

from qrun._batch import Batch
from qrun._cache import Cache, Lease
from qrun._errors import RunError
from qrun._options import ordered, whole_number
from qrun._plan import Plan
from qrun._request import ContextExceeded, Event, token_ids
from qrun._scheduler import Scheduler
from qrun._speculation.budget import Costs
from qrun._speculation.head import Head
from qrun._speculation.lookup import Lookup
from qrun._speculation.speculator import Speculator
from qrun._step import Device, Limits, Step
from qrun._vision.layout import Images, Layout, lay_out
from qrun._vision.settings import Picture, VisionSettings

Logits = NDArray[np.float32]
Chunking = int | Sequence[int] | None
Piece = tuple[int, int, int]  # a sequence's index, and the start and stop of some of its tokens


def _same(step: Step) -> Step:
    return step


class Runner:
    def __init__(
        self, device: Device, plan: Plan, limits: Limits, vision: VisionSettings | None = None, speculate: str = "off"
    ) -> None:
        self.device = device
        if plan.state_bytes and device.seats < limits.sequences:
            limits = replace(limits, sequences=device.seats)
        self.limits = limits
        self.target = plan.target
        self.vocabulary = plan.vocabulary
        self.cache = Cache(device, plan)
        self.capacity = self.cache.reach()  # of one sequence
        self.context = min(limits.context, self.capacity)
        self._images = Images(vision, device.embed) if vision else None
        self.scheduler = Scheduler(self.cache, limits, plan.vocabulary, self._images)
        self.speculator: Speculator | None = None
        if speculate == "ngram":
            self.speculator = Lookup(self.scheduler, device, limits, Costs.of(plan))
        elif speculate == "mtp":
            self.speculator = Head(self.scheduler, device, limits, Costs.of(plan), self.cache)
        self._piece_tokens = min(limits.tokens, limits.outputs)  # in a step of `logits`
        self._broken = False

    def advance(self) -> list[Event]:
        """Run a step, and return the events of at most one.

        A device that overlaps is given the next step before its last is waited for. With a grammar or guesses it
        gets it just after, and so is at work while the caller handles the events.
        """
        scheduler, speculator = self.scheduler, self.speculator
        self._begin()
        waits = scheduler.needs_tokens or (speculator and scheduler.in_flight and speculator.waits())
        events = self._complete() if waits else []
        if speculator and not scheduler.in_flight:
            speculator.propose()
        if step := scheduler.schedule():
            (speculator or self.device).submit(step)
        if scheduler.in_flight > (1 if step and self.device.overlaps else 0):
            events = self._complete()
        self._broken = False
        return events

    def _complete(self) -> list[Event]:
        tokens = self.device.collect().tolist()
        events = self.scheduler.complete(tokens, self.device.logprobs())
        if self.speculator:
            self.speculator.completed()
        return events

    def drop_all(self) -> None:
        """Cancel every sequence, and wait for the steps in flight."""
        self.scheduler.cancel_all()
        while self.scheduler.in_flight and not self._broken:
            self.advance()
        self.scheduler.take_notes()

    def _begin(self) -> None:
        """A step that raises leaves the flag set: what the device then holds is unknown."""
        if self._broken:
            raise RunError("An earlier step failed on the device. Close this engine and load the artifact again.")
        self._broken = True

    def logits(self, tokens: Sequence[int], step: Chunking = None, edit: Callable[[Step], Step] = _same) -> Logits:
        return self.logits_batch([tokens], step, edit=edit)[0]

    def logits_batch(
        self,
        batch: Sequence[Sequence[int]],
        step: Chunking = None,
        between_steps: Callable[[], None] = lambda: None,
        pictures: Sequence[Sequence[Picture]] = (),
        edit: Callable[[Step], Step] = _same,
    ) -> list[Logits]:
        """The scheduler must be idle. This may evict from the prefix cache, but neither reads nor adds to it.

        `edit` may change each step before it runs.
        """
        batch = ordered("batch", batch, "a list of lists of token ids")
        sequences = [token_ids(tokens, self.vocabulary, "token_ids") for tokens in batch]
        if (longest := max(map(len, sequences), default=0)) > self.context:
            raise ContextExceeded(
                f"This model's maximum context length is {self.context} tokens, but a sequence has {longest}. "
                "Shorten it."
            )
        results = [np.empty((len(tokens), self.vocabulary), np.float32) for tokens in sequences]
        shown = zip(sequences, pictures or [()] * len(sequences), strict=True)
        layouts = [lay_out(each, len(tokens), self._images) for tokens, each in shown]
        for group in self._groups(sequences):
            leases = {index: Lease() for index in group}
            try:
                for pieces in self._steps({index: len(sequences[index]) for index in group}, layouts, step):
                    rows = self._run(edit(self._gather(pieces, sequences, leases, layouts)))
                    for index, start, stop in pieces:
                        results[index][start:stop], rows = rows[: stop - start], rows[stop - start :]
                        if self.cache.window:
                            self.cache.window.slide(leases[index], stop)
                    between_steps()
            finally:
                for lease in leases.values():
                    self.cache.release(lease)
        return results

    def _groups(self, sequences: list[list[int]]) -> Iterator[list[int]]:
        """Runs of sequences that fit in the cache together."""
        group: list[int] = []
        for index in range(len(sequences)):
            lengths = [len(sequences[member]) for member in (*group, index)]
            if group and (len(group) == self.limits.sequences or not self.cache.holds(lengths, self._piece_tokens)):
                yield group
                group = []
            group.append(index)
        yield group

    def _steps(self, lengths: dict[int, int], layouts: list[Layout | None], step: Chunking) -> Iterator[list[Piece]]:
        """Each round takes the next chunk of every sequence, in one step unless the limits split it."""
        done, longest = 0, max(lengths.values(), default=0)
        most = min(self._piece_tokens, self.cache.longest_chunk(longest)) if len(lengths) == 1 else self._piece_tokens
        for size in _chunk_sizes(step, longest):
            if done >= longest:
                return
            pieces: list[Piece] = []
            room = most
            for index, length in lengths.items():
                start, end, layout = done, min(done + size, length), layouts[index]
                if layout:  # a chunk grows to hold an image whole
                    start, end = layout.after(start), layout.after(end)
                while start < end:
                    stop = min(end, start + room)
                    if (stop := layout.before(stop) if layout else stop) > start:
                        pieces.append((index, start, stop))
                    room -= stop - start
                    if not room or stop < end:
                        assert pieces, "a step has room for an image"
                        yield pieces
                        pieces, room = [], most
                    start = stop
            if pieces:
                yield pieces
            done += size

    def _gather(
        self, pieces: list[Piece], sequences: list[list[int]], leases: dict[int, Lease], layouts: list[Layout | None]
    ) -> Step:
        cache, batch = self.cache, Batch(self.cache)
        for index, start, stop in pieces:
            lease = leases[index]
            if not cache.take(lease, stop):
                raise RunError("The cache is in use by unfinished requests.")
            batch.add_tokens(sequences[index][start:stop], start, lease.table)
            batch.describe(lease, layouts[index], start, stop, len(sequences[index]))
        batch.output_all()
        return batch.step()

    def _run(self, step: Step) -> Logits:
        self._begin()
        self.device.submit(step)
        self.device.collect()
        self._broken = False
        return self.device.logits(len(step.tokens))


def _chunk_sizes(step: Chunking, longest: int) -> Iterator[int]:
    if step is None:
        return repeat(longest)
    if isinstance(step, Iterable):
        sizes = ordered("step", step, "a whole number or a list of them")
        return chain([whole_number("step", size, 1) for size in sizes], repeat(longest))
    return repeat(whole_number("step", step, 1))
