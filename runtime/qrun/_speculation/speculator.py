"""What the sources of guesses share. The runner calls one around each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from qrun._scheduler import Scheduler
from qrun._sequence import Sequence
from qrun._speculation.budget import MOST_TOKENS, Costs, allot
from qrun._step import Device, Limits, Step


class Speculator(ABC):
    def __init__(self, scheduler: Scheduler, device: Device, limits: Limits, costs: Costs) -> None:
        self.costs = costs
        self._scheduler, self._device = scheduler, device
        self._most_tokens = min(MOST_TOKENS, limits.tokens, limits.outputs)

    @abstractmethod
    def waits(self) -> bool:
        """Whether guessing after the step in flight is worth waiting for its tokens."""

    def propose(self) -> None:
        """Give sequences their trials for the next step. No step may be in flight."""
        if (wanted := self._counts(self._chances)) and (counts := self._scheduler.open_trials(wanted)):
            for sequence, guesses in self._guess(counts).items():
                assert sequence.trial
                sequence.trial.fill(guesses, sequence.guide)
                if not sequence.trial.tokens:
                    sequence.trial = None

    def submit(self, step: Step) -> None:
        self._device.submit(step)

    def completed(self) -> None:  # noqa: B027 (it is optional)
        """Called after each step that the scheduler completes."""

    @abstractmethod
    def _chances(self, sequence: Sequence) -> list[float]:
        """For the tokens after its `length`, as `allot` takes them."""

    @abstractmethod
    def _guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """So many tokens for each sequence."""

    def _counts(self, chances_of: Callable[[Sequence], list[float]]) -> dict[Sequence, int]:
        batch = self._scheduler.decoding()
        if not 0 < 2 * len(batch) <= self._most_tokens:
            return {}
        chances = [[] if sequence.wary else chances_of(sequence) for sequence in batch]
        if not any(chances):  # most steps of free text
            return {}
        counts = allot(chances, self.costs, self._most_tokens - len(batch))
        return {sequence: count for sequence, count in zip(batch, counts, strict=True) if count}
