"""Guess that a sequence goes on as it did the last time that it ended in the same tokens."""

from weakref import WeakKeyDictionary

from qrun._scheduler import Scheduler
from qrun._sequence import Sequence
from qrun._speculation.budget import MOST_GUESSES, Costs
from qrun._speculation.speculator import Speculator
from qrun._step import Device, Limits

_SHORTEST, _LONGEST = 2, 32  # matches, in tokens
_FARTHEST = 1 << 16  # a search that finds nothing reads this many tokens
# How often the next token is right, by the bit length of a match's length. Each sequence corrects these for itself.
_PRIORS = (0.0, 0.0, 0.4, 0.6, 0.82, 0.93, 0.96)
_PRIOR_WEIGHT, _MEMORY = 6, 32  # in tokens
_CODES = 0x110000  # ids beyond these share a character, which only makes a guess worse


class Echo:
    """The longest earlier match of a sequence's end. Tokens are characters, so that searching is native."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the sequence's own list, which grows
        self._text = ""
        self._next = self._length = 0  # where the match ends, and its length
        self._rates, self._weights = list(_PRIORS), [_PRIOR_WEIGHT] * len(_PRIORS)

    def chances(self, count: int) -> list[float]:
        self._catch_up()
        if not self._length:
            return []
        return [self._rates[min(self._length + index, _LONGEST).bit_length()] for index in range(count)]

    def guess(self, count: int) -> list[int]:
        """A match that runs into the guesses themselves repeats."""
        self._catch_up()
        period = len(self._tokens) - self._next
        return [self._tokens[self._next + index % period] for index in range(count)]

    def _catch_up(self) -> None:
        """Every token tells whether the match was right, guessed or not. So backing off loses no evidence."""
        new = self._tokens[len(self._text) :]
        if len(new) > _LONGEST or not self._text:
            self._text += "".join([chr(token % _CODES) for token in new])
            self._search()
            return
        for token in new:
            right = self._length and self._tokens[self._next] == token
            if kind := min(self._length, _LONGEST).bit_length():
                self._weights[kind] = min(self._weights[kind] + 1, _MEMORY)
                self._rates[kind] += (right - self._rates[kind]) / self._weights[kind]
            self._text += chr(token % _CODES)
            if right:
                self._next, self._length = self._next + 1, self._length + 1
            else:
                self._search()

    def _search(self) -> None:
        text, self._length = self._text, 0
        first, stop, size = max(len(text) - _FARTHEST, 0), len(text) - 1, _SHORTEST
        while size <= min(_LONGEST, stop) and (start := text.rfind(text[-size:], first, stop)) >= 0:
            self._next, self._length = start + size, size
            stop, size = start + size, size + 1


class Lookup(Speculator):
    def __init__(self, scheduler: Scheduler, device: Device, limits: Limits, costs: Costs) -> None:
        super().__init__(scheduler, device, limits, costs)
        self._echoes: WeakKeyDictionary[Sequence, Echo] = WeakKeyDictionary()

    def waits(self) -> bool:
        return bool(self._counts(self._chances))

    def _chances(self, sequence: Sequence) -> list[float]:
        if not (echo := self._echoes.get(sequence)):
            echo = self._echoes[sequence] = Echo(sequence.tokens)
        unknown = sequence.length - len(sequence.tokens)
        chances = echo.chances(unknown + MOST_GUESSES)
        if unknown and chances:  # the match must outlast the token in flight
            chances[:2] = [chances[0] * chances[1]]
        return chances

    def _guess(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._echoes[sequence].guess(count) for sequence, count in counts.items()}
