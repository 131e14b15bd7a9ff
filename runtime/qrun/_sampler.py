"""Turn a request's options into a CHOICE for each of its tokens.

The device counts a sequence's tokens itself, so a step costs the host the same at any length.
"""

import copy
import math
from collections import OrderedDict

from qrun._choices import BANS, BIASED, COUNTS, MASKED, MIN_P, PENALIZED, SCORED, Choices, Recount, Words, pack_choice
from qrun._request import Request
from qrun._step import Limits

_LARGEST = 1e30  # a barred logit is the lowest float32, and must stay out of reach of any temperature


class Tallies:
    """Lends the device's rows of "tallies".

    Rows go out in this order: the last one handed back, so that a CPU touches no more memory than the load needs; one
    never used; the one unused for longest, which is taken from its owner.
    """

    def __init__(self, limits: Limits, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self._count = min(limits.sequences + limits.guesses, limits.outputs)  # enough for any one step
        self._rows: OrderedDict[object, int] = OrderedDict()
        self._released: list[int] = []

    def sampler(self, request: Request) -> "Sampler | None":
        """None if temperature, top-p and top-k are all that the request needs."""
        sampler = Sampler(request, self)
        return sampler if sampler.flags or sampler.stop_ids or request.grammar is not None else None

    def row(self, owner: object) -> tuple[int, bool]:
        """The owner's row, and whether it is as the owner left it."""
        rows = self._rows
        if owner in rows:
            rows.move_to_end(owner)
            return rows[owner], True
        if self._released:
            row = self._released.pop()
        else:
            row = len(rows) if len(rows) < self._count else rows.popitem(last=False)[1]
        rows[owner] = row
        return row, False

    def release(self, owner: object) -> None:
        """A step in flight may still use the row: the next owner's recount runs after it."""
        if owner in self._rows:
            self._released.append(self._rows.pop(owner))


class Sampler:
    """One sequence's options. It lasts through preemptions."""

    def __init__(self, request: Request, tallies: Tallies) -> None:
        sampling = request.sampling
        self.temperature, self.top_p, self.top_k = min(sampling.temperature, _LARGEST), sampling.top_p, sampling.top_k
        self.stop_ids = [stop for stop in request.stop_ids if stop < tallies.vocabulary] if request.min_tokens else []
        repetition = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
        penalties = repetition, sampling.frequency_penalty, sampling.presence_penalty
        cuts = sampling.min_p > 0 and self.temperature > 0
        self.flags = (
            PENALIZED * (penalties != (1, 0, 0))
            | BIASED * bool(sampling.bias)
            | MIN_P * cuts
            | SCORED * (request.logprobs is not None)
        )
        reach = -self.temperature * math.log(sampling.min_p) if cuts else 0
        self._fixed = request.logprobs or 0, -1, *penalties, reach
        self._bias = sampling.bias
        self._prompt_length = len(request.prompt)
        self._may_stop_at = self._prompt_length + request.min_tokens if self.stop_ids else 0
        self._tallies, self._key = tallies, object()  # a row must not keep its owner alive
        self._counted = 0  # how many of the sequence's tokens its row holds
        self._twins: list[Sampler] = []

    def release(self) -> None:
        for each in (self, *self._twins):
            self._tallies.release(each._key)

    def after_guess(self, index: int) -> "Sampler":
        """The sampler for the row of that guess. Penalties must count the guesses, and so need a tally of their own."""
        if not self.flags & PENALIZED:
            return self
        if index == len(self._twins):
            self._twins.append(copy.copy(self))
            self._twins[index]._key, self._twins[index]._twins = object(), []
        self._twins[index]._counted = 0
        return self._twins[index]

    def choose(self, choices: Choices, tokens: list[int], length: int, last: int, mask: Words | None) -> None:
        """Add the record for the token that follows `length` others. `last` is the last of those, as in Step.tokens."""
        flags, row = self.flags, 0
        if mask is not None:
            flags |= MASKED
            choices.masks.append(mask)
        elif length < self._may_stop_at:
            flags |= BANS
        if flags & (PENALIZED | BIASED | BANS):
            row, current = self._tallies.row(self._key)
            prompt = reply = 0  # where they end, as far as a recount needs them
            if flags & PENALIZED:
                prompt, reply = self._prompt_length, length - 1
                flags |= COUNTS * (length > prompt)
                current = current and self._counted == length - 1
                self._counted = length
            if not current:
                choices.recounts.append(Recount(row, tokens[:prompt], tokens[prompt:reply], self.stop_ids, self._bias))
        choices.flags |= flags
        choices.records += pack_choice(flags, row, last, len(choices.masks) - 1, *self._fixed)
