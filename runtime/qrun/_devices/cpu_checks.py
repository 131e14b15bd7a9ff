"""The CPU's kernels trust their indices, so a wrong one must stop here.

On the few values of a decode step, lists are quicker than NumPy.
"""

from itertools import pairwise

import numpy as np

from qrun._choices import CHOICE, COUNTS, GIVEN, MASKED, Choices
from qrun._errors import RunError
from qrun._pages import Shares
from qrun._plan import TEXT, CacheGroup, Plan
from qrun._request import MOST_LOGPROBS
from qrun._step import Indices, Step


def check_indices(step: Step, plan: Plan, shares: Shares, most_tokens: int) -> None:
    tokens, lengths = len(step.tokens), step.lengths.tolist()
    _within("token id", step.tokens.tolist(), plan.vocabulary)
    _within("output row", step.output_rows.tolist(), tokens)
    _check_tables("cache", plan.caches["kv"], shares.pages, lengths, step.slots, step.page_starts, step.pages)
    if step.spliced is not None:
        _check_images(step, plan)
    if step.program != TEXT:  # it has only its layer of "kv"
        _one_each("carried rows", step.carried_rows, tokens)
        _within("carried row", step.carried_rows.tolist(), most_tokens)
        return
    if window := plan.caches.get("window"):
        tables = step.window_slots, step.window_page_starts, step.window_pages
        _check_tables("window", window, shares.window_pages, lengths, *tables)
    if plan.long_rope:
        _one_each("long_ropes", step.long_ropes, tokens)
        _within("choice of rope", step.long_ropes.tolist(), 2)
    if plan.state_bytes:
        starts, seats = step.starts.tolist(), step.seats.tolist()
        if starts[:1] != [0] or starts[-1] != tokens or any(start >= stop for start, stop in pairwise(starts)):
            raise RunError(f"A step's starts do not rise from 0 to {tokens}.")
        _one_each("seats", step.seats, len(starts) - 1)
        _within("seat", seats, shares.seats)
        _within("copied seat", step.seat_copies.tolist(), shares.seats)
        if len(step.forks):
            _one_each("forks", step.forks, tokens)
            seats += [seat for seat in step.forks.tolist() if seat != -1]
            _within("forked seat", seats, shares.seats)
        if len(set(seats)) < len(seats):
            raise RunError("A step gives two sequences one seat.")


def _check_images(step: Step, plan: Plan) -> None:
    assert step.spliced is not None
    _one_each("splices", step.splices, len(step.tokens))
    _within("splice", [row for row in step.splices.tolist() if row != -1], min(len(step.spliced), len(step.tokens)))
    _one_each("places", step.places, 2 * len(step.tokens))
    _one_each("sights", step.sights, len(step.tokens))
    if (step.sights < step.lengths).any():
        raise RunError("A step's token lies outside its own sight.")
    for name, group in plan.caches.items():
        starts, pages = (step.page_starts, step.pages) if name == "kv" else (step.window_page_starts, step.window_pages)
        _within("page table entry in sight", (starts + (step.sights - 1) // group.page_tokens).tolist(), len(pages))


def check_choices(choices: Choices, outputs: int, tallies: int, vocabulary: int) -> None:
    records = np.frombuffer(choices.records, CHOICE).tolist()
    if len(records) != outputs:
        raise RunError(f"A step has {len(records)} choices, and needs {outputs}.")
    flags, rows, lasts, masks, listed, given, *_ = zip(*records, strict=True)

    def flagged(flag: int, values: tuple[int, ...]) -> list[int]:
        return [value for value, has in zip(values, flags, strict=True) if has & flag]

    _within("tally", [*rows, *(recount.row for recount in choices.recounts)], tallies)
    _within("counted or scored token", flagged(COUNTS, lasts) + flagged(GIVEN, given), vocabulary)
    _within("mask", flagged(MASKED, masks), len(choices.masks))
    _within("number of logprobs", list(listed), MOST_LOGPROBS + 1)


def _check_tables(
    name: str, group: CacheGroup, pool: int, lengths: list[int], slots: Indices, page_starts: Indices, pages: Indices
) -> None:
    size = group.page_tokens
    _one_each(f"{name} slots", slots, len(lengths))
    _one_each(f"{name} page starts", page_starts, len(lengths))
    _within(f"{name} slot", slots.tolist(), pool * size)
    _within(f"{name} page", pages.tolist(), pool)
    starts = page_starts.tolist()
    last = [start + (length - 1) // size for start, length in zip(starts, lengths, strict=True)]
    if window := group.window:
        starts = [start + max(length - window, 0) // size for start, length in zip(starts, lengths, strict=True)]
    _within(f"{name} page table entry", starts + last, len(pages))


def _one_each(name: str, values: Indices, count: int) -> None:
    if len(values) != count:
        raise RunError(f"A step has {len(values)} {name}, and needs {count}.")


def _within(name: str, numbers: list[int], stop: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) < stop:
        raise RunError(f"A step's {name} lies outside 0 to {stop - 1}.")
