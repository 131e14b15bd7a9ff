"""Read text that arrives in pieces as if it were all there.

A parser is a generator that delegates to these steps, each of which yields while it needs more text. No step decides
anything that later text could change, so the result does not depend on where the pieces divide.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"[ \t\r\n]*")
NEWLINES = re.compile(r"\n*")


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """For a whole marker, and for the start of one at the end of the text."""
    ordered = sorted(markers, key=len, reverse=True)
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole, partial = ("|".join(map(re.escape, options)) or "(?!)" for options in (ordered, starts))
    return re.compile(whole), re.compile(rf"(?:{partial})\Z"), max(map(len, markers), default=0)


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._at = 0
        self._record: list[str] | None = None

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def record(self, start: str = "") -> None:
        """Keep what is read from now on, in case it turns out to be ordinary text."""
        self._record = [start]

    def recorded(self) -> str:
        """Ends the recording."""
        record, self._record = self._record, None
        return "".join(record or ())

    def until(self, markers: tuple[str, ...], sink: Sink | None = None) -> Steps[str]:
        """Pass text to `sink` up to the first marker, which is read and returned. At the end of the text, ""."""
        whole, partial, longest = _patterns(markers)
        while True:
            text = self._text
            held = None if self.ended else partial.search(text, max(self._at, len(text) - longest))
            certain = held.start() if held else len(text)
            found = whole.search(text, self._at)
            if found and found.start() >= certain:
                found = None
            if (piece := self._take(found.start() if found else certain)) and sink:
                sink(piece)
            if found:
                return self._take(found.end())
            if self.ended:
                return ""
            yield

    def accept(self, *options: str) -> Steps[str]:
        """Read and return the first of these that comes next, or else ""."""
        for option in options:
            while not self.ended and len(ahead := self._text[self._at : self._at + len(option)]) < len(option):
                if not option.startswith(ahead):
                    break
                yield
            if option and self._text.startswith(option, self._at):
                return self._take(self._at + len(option))
        return ""

    def run(self, pattern: re.Pattern[str] = SPACE) -> Steps[str]:
        """Read all the characters of a class that come next."""
        pieces = []
        while True:
            found = pattern.match(self._text, self._at)
            pieces.append(self._take(found.end() if found else self._at))
            if self.ended or self._at < len(self._text):
                return "".join(pieces)
            yield

    def after_space(self, *options: str) -> Steps[str]:
        yield from self.run()
        return (yield from self.accept(*options))

    def peek(self) -> Steps[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def _take(self, stop: int) -> str:
        piece, self._at = self._text[self._at : stop], stop
        if self._record is not None:
            self._record.append(piece)
        return piece
