"""Gather sequences' tokens into a Step."""

import struct
from array import array
from dataclasses import replace
from typing import Any

import numpy as np

from qrun._cache import Cache, Lease
from qrun._choices import GIVEN, SCORED, Choices, Words, pack_choice
from qrun._pages import PageTable
from qrun._sampler import Sampler
from qrun._step import SAMPLING, Floats, Step
from qrun._vision.layout import Layout
from qrun._vision.settings import Picture

_pack_sampling = struct.Struct("<ffiI").pack  # one record of SAMPLING
_GREEDY = _pack_sampling(0, 1, 0, 0)
_INT32 = np.dtype(np.int32)
_EXTRAS = ("window_slots", "window_page_starts", "window_pages", "seats", "long_ropes")


class Batch:
    """Built in plain arrays, because a NumPy call for each sequence would cost more than all the rest."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._page_tokens = cache.kv.page_tokens
        self._tokens = array("i")
        self._positions = array("i")
        self._lengths = array("i")
        self._slots = array("i")
        self._page_starts = array("i")
        self._starts = array("i", (0,))
        self._output_rows = array("i")
        self._sampling = bytearray()
        self._pages = array("i")
        self._extras = {} if cache.plain else {name: array("i") for name in _EXTRAS}
        self._choices: Choices | None = None
        self._guesses, self._forks = 0, array("i")
        self._splices: list[tuple[int, Layout, Picture, int, int]] = []

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def outputs(self) -> int:
        return len(self._output_rows)

    def add_token(self, token: int, position: int, table: PageTable) -> None:
        """Add a sequence that brings one token."""
        page, offset = divmod(position, self._page_tokens)
        self._tokens.append(token)
        self._positions.append(position)
        self._lengths.append(position + 1)
        self._slots.append(table[page] * self._page_tokens + offset)
        self._page_starts.append(len(self._pages))
        self._pages += table[: page + 1]
        self._starts.append(len(self._tokens))

    def add_tokens(self, tokens: list[int], start: int, table: PageTable) -> None:
        """Add a sequence that brings the tokens from position `start` on."""
        stop = start + len(tokens)
        self._tokens.fromlist(tokens)
        self._positions.extend(range(start, stop))
        self._lengths.extend(range(start + 1, stop + 1))
        pages = _add_slots(self._slots, table, start, stop, self._page_tokens)
        self._page_starts += array("i", (len(self._pages),)) * len(tokens)
        self._pages += table[:pages]
        self._starts.append(len(self._tokens))

    def describe(self, lease: Lease, layout: Layout | None, start: int, stop: int, length: int) -> None:
        """This must follow a sequence, unless the cache is plain and it has no images. `length` counts all of it."""
        cache, extras = self._cache, self._extras
        if layout:
            self._place(layout, start, stop)
        if cache.plain:
            return
        if cache.window:
            size, tables = cache.window.page_tokens, extras["window_pages"]
            gone = lease.behind * size
            pages = _add_slots(extras["window_slots"], lease.window_table, start - gone, stop - gone, size)
            extras["window_page_starts"] += array("i", (len(tables) - lease.behind,)) * (stop - start)
            tables += lease.window_table[:pages]
        extras["seats"] += lease.seat
        if cache.long_rope:
            extras["long_ropes"] += array("i", (length > cache.long_rope,)) * (stop - start)

    def _place(self, layout: Layout, start: int, stop: int) -> None:
        row = len(self._tokens) - stop  # of the sequence's token 0
        for index in range(max(start, layout.end), stop) if layout.shift else ():
            self._positions[row + index] += layout.shift
        if start < (end := min(stop, layout.end)):
            self._positions[row + start : row + end] = array("i", layout.positions[start:end, 0].tobytes())
            for picture in layout.within(start, stop):
                self._splices.append((row, layout, picture, max(start, picture.start), min(stop, picture.stop)))

    def mark_guesses(self, count: int, seats: PageTable) -> None:
        """So many of the last tokens are guesses. A model with state needs a seat for that before each of them."""
        self._guesses += count
        if seats:
            self._forks += array("i", (-1,)) * (len(self._tokens) - count - 1 - len(self._forks)) + seats

    def copy_seat(self, source: int, target: int) -> None:
        """Copies happen in the order of these calls, before any token of the step runs."""
        self._extras.setdefault("seat_copies", array("i")).extend((source, target))

    def sample_last(self, temperature: float, top_p: float, top_k: int, seed: int, back: int = 0) -> None:
        """Add an output for the last token, or for the one so far `back` from it."""
        self._output_rows.append(len(self._tokens) - 1 - back)
        self._sampling += _pack_sampling(temperature, top_p, top_k, seed)

    def sample_with(
        self, sampler: Sampler, seed: int, tokens: list[int], mask: Words | None = None, back: int = 0
    ) -> None:
        """In place of `sample_last`. `tokens` is the sequence, perhaps without its last token.

        A mask takes the place of the ban on stop ids. The sampler now relies on this step being run.
        """
        sampler.choose(self._next_choice(), tokens, self._lengths[-1 - back], self._tokens[-1 - back], mask)
        self.sample_last(sampler.temperature, sampler.top_p, sampler.top_k, seed, back)

    def score(self, first: int, following: list[int], listed: int) -> None:
        """Add an output for each of the batch's tokens from `first` on, to score the token that follows it."""
        if not following:
            return
        choices = self._next_choice()
        choices.flags |= SCORED | GIVEN
        for token in following:
            choices.records += pack_choice(SCORED | GIVEN, 0, 0, 0, listed, token, 1, 0, 0, 0)
        self._output_rows.extend(range(first, first + len(following)))
        self._sampling += _GREEDY * len(following)

    def _next_choice(self) -> Choices:
        if self._choices is None:
            self._choices = Choices()
        self._choices.reach(len(self._output_rows))
        return self._choices

    def output_all(self) -> None:
        """Ask for the logits of every token so far."""
        self._output_rows = array("i", range(len(self._tokens)))
        self._sampling = bytearray(_GREEDY * len(self._tokens))

    def step(self) -> Step:
        view = np.frombuffer
        if self._forks:
            self._extras["forks"] = self._forks + array("i", (-1,)) * (len(self._tokens) - len(self._forks))
        extras: dict[str, Any] = {name: view(values, _INT32) for name, values in self._extras.items()}
        step = Step(
            view(self._tokens, _INT32),
            view(self._positions, _INT32),
            view(self._lengths, _INT32),
            view(self._slots, _INT32),
            view(self._page_starts, _INT32),
            view(self._starts, _INT32),
            view(self._output_rows, _INT32),
            view(self._sampling, SAMPLING),
            view(self._pages, _INT32),
            choices=self._choices and self._next_choice(),
            guesses=self._guesses,
            **extras,
        )
        return self._with_images(step) if self._splices else step

    def _with_images(self, step: Step) -> Step:
        """The tower runs now, for the images that it has not just seen."""
        splices, embeddings = np.full(len(step.tokens), -1, np.int32), list[Floats]()
        places = np.stack([step.positions, step.positions], axis=1)
        sights = step.lengths.copy()
        for row, layout, picture, start, stop in self._splices:
            rows = slice(row + start, row + stop)
            splices[rows] = sum(map(len, embeddings)) + np.arange(stop - start)
            embeddings.append(layout.images.embeddings(picture)[start - picture.start : stop - picture.start])
            places[rows] = layout.positions[start:stop, 1:]
            if layout.mutual:
                assert (start, stop) == (picture.start, picture.stop)
                sights[rows] = stop
        spliced = np.concatenate(embeddings)
        return replace(step, spliced=spliced, splices=splices, places=places.ravel(), sights=sights)


def _add_slots(slots: "array[int]", table: PageTable, start: int, stop: int, size: int) -> int:
    """Append where a table keeps its entries from `start` to `stop`. Returns how many of its pages reach `stop`."""
    pages = -(-stop // size)
    for page in range(start // size, pages):
        shift = (table[page] - page) * size
        slots.extend(range(max(start, page * size) + shift, min(stop, (page + 1) * size) + shift))
    return pages
