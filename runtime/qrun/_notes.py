"""What the scheduler tells besides tokens. It crosses to the server's process, which has no NumPy."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from qrun._request import Logprobs

NO_TOKEN = -1  # in the last event of a request that only scores its prompt, or whose logits are not finite


class PackedLogprobs:
    """A prompt's Logprobs, from its second token on, in 4 + 8 * `width` bytes each."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._chosen = array("f")
        self._ids = array("i")
        self._values = array("f")

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Logprobs]:
        for index, chosen in enumerate(self._chosen):
            top = slice(index * self.width, (index + 1) * self.width)
            yield Logprobs(chosen, tuple(zip(self._ids[top], self._values[top], strict=True)))

    def append(self, logprobs: Logprobs) -> None:
        self._chosen.append(logprobs.chosen)
        for token, value in logprobs.top:
            self._ids.append(token)
            self._values.append(value)


class Prefill(NamedTuple):
    """How a sequence's prompt went."""

    cached_tokens: int = 0
    queue_seconds: float = 0.0  # until its first step
    seconds: float = 0.0  # from then to its first event
    logprobs: PackedLogprobs | None = None


class Notes(NamedTuple):
    """About some events, by their sequences' keys."""

    prefills: dict[int, Prefill]  # with a sequence's first event
    logprobs: dict[int, list[Logprobs]]  # one for each event
    failures: dict[int, str]  # why a grammar could not go on; such a sequence has ended, with no event


class Slots(NamedTuple):
    """Pages or seats. Those that only the prefix cache keeps are free."""

    total: int
    free: int


class Guesses(NamedTuple):
    trials: int = 0  # times that a sequence brought guesses to a step
    made: int = 0
    accepted: tuple[int, ...] = ()  # by their place in a trial

    def after(self, made: int, accepted: int) -> "Guesses":
        counts = (*self.accepted, *[0] * (made - len(self.accepted)))
        return Guesses(self.trials + 1, self.made + made, tuple(n + (at < accepted) for at, n in enumerate(counts)))


class Stats(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    prefix_queries: int  # in tokens
    prefix_hits: int
    usage: float  # the share that is held of the fullest pool
    pools: dict[str, Slots]  # "kv", and "window" and "seats" if the model has them
    guesses: Guesses = Guesses()
