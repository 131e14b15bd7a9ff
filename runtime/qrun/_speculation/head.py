"""Guess with the model's multi-token head.

From a token's hidden state and the token after it, the head predicts the one after that. It has a layer in the cache,
so it follows every step over the same rows and slots, and its first guess comes from that run. Further guesses take a
run each, on its own hidden states.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from qrun._batch import Batch
from qrun._cache import Cache
from qrun._plan import DRAFT, DRAFT_NEXT
from qrun._scheduler import Scheduler
from qrun._sequence import Sequence
from qrun._speculation.budget import Costs
from qrun._speculation.speculator import Speculator
from qrun._step import SAMPLING, Device, Indices, Limits, Step

_PRIORS = (0.8, 0.7, 0.6)  # how often each guess is right, if those before it are
_LEARNING, _FORGETTING = 0.12, 0.004  # how far a rate moves for each guess, and for each step
_RUN_COST = 0.15  # of one layer and the head, as in Costs


class _Followed(NamedTuple):
    """A sequence in the head's last run over a step."""

    length: int  # had it no guess accepted
    row: int  # of the first token that it sampled after
    output: int


class Head(Speculator):
    def __init__(self, scheduler: Scheduler, device: Device, limits: Limits, costs: Costs, cache: Cache) -> None:
        super().__init__(scheduler, device, limits, costs._replace(depth=_RUN_COST))
        self._cache = cache
        self._rates: WeakKeyDictionary[Sequence, list[float]] = WeakKeyDictionary()
        self._tried: deque[dict[Sequence, tuple[int, int]]] = deque()  # each step's lengths, and counts of guesses
        self._followed: dict[Sequence, _Followed] = {}
        self._first_guesses: list[int] = []

    def waits(self) -> bool:
        return bool(self._followed)

    def submit(self, step: Step) -> None:
        flight, following = self._scheduler.latest, np.roll(step.tokens, -1)
        sampled = np.ones(len(flight.rows), bool)
        for _, scored in flight.scoring:
            sampled[scored] = False
        following[step.output_rows[sampled]] = -1 - np.flatnonzero(sampled)
        following[list(flight.onward)] = list(flight.onward.values())

        self._followed, rows = {}, list[int]()
        for sequence in self._counts(self._forecast):
            count = 1 + len(sequence.trial.tokens) if sequence.trial else 1
            self._followed[sequence] = _Followed(sequence.length, int(step.output_rows[sequence.output]), len(rows))
            rows += step.output_rows[sequence.output : sequence.output + count].tolist()
        self._tried.append({each: (each.length, len(each.trial.tokens)) for each in flight.rows if each and each.trial})

        if not flight.rows:  # with no outputs, a step may end before its hidden states are complete
            flight.rows.append(None)
            step = replace(step, output_rows=np.zeros(1, np.int32), sampling=_greedy(1))
        self._device.submit(step)
        outputs, every = np.array(rows, np.int32), np.arange(len(following), dtype=np.int32)
        draft = replace(step, program=DRAFT, tokens=following, carried_rows=every, choices=None, spliced=None)
        nothing = every[:0]
        self._device.submit(
            replace(draft, output_rows=outputs, sampling=_greedy(len(rows)), seat_copies=nothing, forks=nothing)
        )

    def completed(self) -> None:
        self._first_guesses = self._device.collect().tolist()
        for sequence, (length, count) in self._tried.popleft().items():
            rates, accepted = self._rates[sequence], sequence.length - length
            for depth in range(min(count, accepted + 1)):
                rates[depth] += _LEARNING * ((depth < accepted) - rates[depth])
            if accepted == count < len(rates):  # or it would never learn that one more pays
                rates[count] += _LEARNING / 2 * (rates[count - 1] - rates[count])

    def _chances(self, sequence: Sequence) -> list[float]:
        return self._rates[sequence] if sequence in self._followed else []

    def _forecast(self, sequence: Sequence) -> list[float]:
        """Once a step. Rates drift back to the priors, so a sequence that has stopped guessing tries again."""
        rates = zip(self._rates.get(sequence, _PRIORS), _PRIORS, strict=True)
        self._rates[sequence] = [rate + _FORGETTING * (prior - rate) for rate, prior in rates]
        return self._rates[sequence]

    def _guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        guesses, inputs, runs = {}, {}, []
        for sequence in counts:
            length, row, output = self._followed[sequence]
            accepted = sequence.length - length
            guesses[sequence] = [self._first_guesses[output + accepted]]
            inputs[sequence] = max(guesses[sequence][0], 0), row + accepted
        for depth in range(1, max(counts.values())):
            runs.append([sequence for sequence, count in counts.items() if count > depth])
            self._device.submit(self._next_run({sequence: inputs[sequence] for sequence in runs[-1]}, depth))
            inputs = {sequence: (-1 - row, row) for row, sequence in enumerate(runs[-1])}
        for run in runs:
            for sequence, token in zip(run, self._device.collect().tolist(), strict=True):
                guesses[sequence].append(token)
        return guesses

    def _next_run(self, inputs: dict[Sequence, tuple[int, int]], depth: int) -> Step:
        """Each input is a token, as in Step.tokens, and a row of the head's last run."""
        batch = Batch(self._cache)
        for sequence, (token, _) in inputs.items():
            position = sequence.cached + depth - 1
            batch.add_token(token, position, sequence.lease.table)
            batch.describe(sequence.lease, sequence.layout, position, position + 1, sequence.length)
        batch.output_all()
        rows: Indices = np.array([row for _, row in inputs.values()], np.int32)
        return replace(batch.step(), program=DRAFT_NEXT, carried_rows=rows)


def _greedy(outputs: int) -> NDArray[np.void]:
    return np.array([(0, 1, 0, 0)] * outputs, SAMPLING)
