"""Turn a reply's tokens into text as they come, at a constant cost for each."""

from __future__ import annotations

import codecs
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from qrun._options import BadValue
from qrun._request import Finish
from qrun._text.codec import Codec

if TYPE_CHECKING:
    from qrun._text.parser import Delta, Expected, ToolCall

MOST_STOPS = 64
LONGEST_STOP = 1024


def stop_strings(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(each, str) for each in stops):
        raise BadValue("stop must be a string or a list of strings.", "stop")
    if len(stops) > MOST_STOPS or any(len(each) > LONGEST_STOP for each in stops):
        raise BadValue(f"stop takes at most {MOST_STOPS} strings of at most {LONGEST_STOP} characters.", "stop")
    return tuple(each for each in stops if each)


class Reply:
    """Holds text back while it could be the start of a character or of a stop string."""

    def __init__(self, codec: Codec, continues: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        """`continues` is the prompt if the reply carries its text on, as a chat's answer does not."""
        self.tokens = 0
        self.finish: Finish | None = None
        self.stop: str | None = None  # the stop string that ended it
        self.shown: Mapping[int, bytes] = {}  # special tokens that give text after all
        self._pieces = codec.pieces
        self._stops = stops
        self._held = ""
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.started = any(self._pieces.within(token) for token in reversed(continues))
        self._utf8.decode(b"".join(map(self._pieces.within, continues[-3:])))  # it may end inside a character

    def add(self, token: int, finish: Finish | None = None) -> str:
        """Return the text that is now certain. `self.finish` then says whether the reply is over."""
        self.tokens += 1
        self.finish = finish
        piece = b"" if finish == "stop" else self._pieces.within(token)
        if token in self.shown and finish != "stop":
            self.started, piece = True, self.shown[token]
        elif piece and not self.started:
            self.started, piece = True, self._pieces.opening(token)
        text = self._utf8.decode(piece, final=finish is not None)
        return self._cut(self._held + text) if self._stops else text

    @property
    def open_bytes(self) -> int:
        """Those of a character that is not whole yet."""
        return len(self._utf8.getstate()[0])

    def _cut(self, text: str) -> str:
        # The stop string that ends first wins, so the result does not depend on where tokens divide the text.
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.finish, self.stop = "stop", text[start:end]
            return text[:start]
        certain = len(text) if self.finish else min(_partial_match(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


class ChatReply:
    """A reply in its parts. Stop strings apply to the model's text as it is, markers and all."""

    def __init__(self, codec: Codec, expected: Expected, continues: Sequence[int], stops: Sequence[str]) -> None:
        from qrun._text.parser import Parser  # which plain replies need not wait for

        self.reasoning_tokens = 0
        self.finish: Finish | None = None
        self._parser = Parser(expected)
        self._text = Reply(codec, continues, stops)
        self._text.shown = {token: marker.encode() for marker, token in codec.markers.items()}
        self._text.started |= expected.verbatim  # the grammar counted a first token's space

    def add(self, token: int, finish: Finish | None = None) -> list[Delta]:
        """Return what is now certain. `self.finish` then says whether the reply is over."""
        text, parser = self._text.add(token, finish), self._parser
        was_thinking, self.finish = parser.thinking, self._text.finish
        deltas = parser.feed(text, self.finish is not None)
        self.reasoning_tokens += was_thinking or parser.thinking
        if parser.over and not self.finish:
            self.finish = "stop"
        return deltas

    @property
    def may_close_thought(self) -> bool:
        return self._parser.thinking and not self.finish and not self._text.open_bytes

    @property
    def tokens(self) -> int:
        return self._text.tokens

    @property
    def stop(self) -> str | None:
        return self._text.stop

    @property
    def reasoning(self) -> str:
        return "".join(self._parser.output.reasoning)

    @property
    def content(self) -> str:
        return "".join(self._parser.output.content)

    @property
    def calls(self) -> list[ToolCall]:
        return self._parser.output.whole_calls()


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of the text that could grow into `stop` begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
