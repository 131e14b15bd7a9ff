"""Split a chat's reply into reasoning, content and tool calls as its text comes."""

import re
from collections.abc import Set
from contextlib import suppress
from typing import Literal, NamedTuple

from qrun._text.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, ReasoningFormat, ToolFormat
from qrun._text.json_calls import CallReader, DeepSeekReader, Enough, MistralReader
from qrun._text.output import Delta, Output, ToolCall
from qrun._text.scan import NEWLINES, SPACE, Scanner, Steps
from qrun._text.tools import NAME_CHARACTERS, Tools
from qrun._text.xml_calls import XmlReader

__all__ = ["Delta", "Expected", "Parser", "ToolCall"]

_READERS = {"json": CallReader, "xml": XmlReader, "mistral": MistralReader, "deepseek": DeepSeekReader}
_RECIPIENT = re.compile(rf"to=(?:functions\.)?({NAME_CHARACTERS.pattern})")
_HEADER_WORDS = re.compile(r"[\w.:/@= -]*")

# Where the prompt leaves the model: free to reason, at the start of its reasoning or within it, or likewise its answer.
Start = Literal["fresh", "thinking", "continuing_thought", "answer", "continuing"]


class Expected(NamedTuple):
    """What a reply may hold."""

    reasoning: ReasoningFormat | None = None
    form: ToolFormat | None = None  # None unless a tool may be called
    tools: Tools = Tools()
    start: Start = "fresh"
    verbatim: bool = False  # a grammar shapes the answer, so nothing within it is a marker
    used_ids: Set[str] = frozenset()

    @property
    def harmony(self) -> bool:
        return self.reasoning is not None and CHANNEL in self.reasoning.markers


class Parser:
    def __init__(self, expected: Expected) -> None:
        self.output = Output(expected.form is not None and expected.form.syntax == "mistral", expected.used_ids)
        self.thinking = expected.start in ("thinking", "continuing_thought")
        self.over = False  # before the text's end, if the reply has its one call
        self._expected = expected
        self._text = Scanner()
        self._steps = self._read()

    def feed(self, text: str, last: bool = False) -> list[Delta]:
        self._text.feed(text, last)
        next(self._steps, None)
        return self.output.take()

    def _read(self) -> Steps[None]:
        with suppress(Enough):
            if self._expected.harmony:
                yield from self._channels()
            else:
                yield from self._answer((yield from self._reasoning()))
        self.over = True

    def _reasoning(self) -> Steps[str]:
        """Only the start of a reply can be reasoning. Returns the space that was read in looking for it."""
        text, reasoning, start = self._text, self._expected.reasoning, self._expected.start
        if reasoning is None or start in ("answer", "continuing"):
            return ""
        opener, closer = reasoning.markers
        if start != "continuing_thought":
            space = yield from text.run(NEWLINES if start == "thinking" else SPACE)
            opened = yield from text.accept(opener)  # which a model may repeat after the prompt's
            if start == "fresh" and not opened:
                return space
            self.thinking = True
            yield from text.run(NEWLINES)
        yield from text.until(("\n" + closer, closer), self.output.think)
        self.thinking = False
        yield from text.run(NEWLINES)
        return ""

    def _answer(self, space: str) -> Steps[None]:
        text, say, expected = self._text, self.output.say, self._expected
        form = expected.form
        if form is None:
            say(space)
            yield from text.until((), say)
            return
        reader = _READERS[form.syntax](text, self.output, form, expected.tools)
        text.record(space)
        if expected.start != "continuing":
            yield from text.run()
        first = yield from text.peek()
        # Under a grammar, calls come without the trigger only where the format has them so.
        bare = form.bare if form.bare == "{" or not expected.tools.limited else ""
        if (yield from text.accept(form.trigger)):
            yield from self._calls(reader, False)
        elif bare and first == bare and expected.start != "continuing":
            yield from self._calls(reader, True)
        else:
            say(text.recorded())
        triggers = tuple(form.gap[length:] + form.trigger for length in range(len(form.gap) + 1))
        if expected.verbatim and not self.output.calls:
            triggers = ()
        while trigger := (yield from text.until(triggers, say)):
            text.record(trigger)
            yield from self._calls(reader, False)

    def _calls(self, reader: CallReader, bare: bool) -> Steps[None]:
        text, output, trigger = self._text, self.output, reader.form.trigger
        while True:
            before = len(output.calls)
            yield from reader.read(bare)
            if len(output.calls) == before:
                return output.say(text.recorded())
            if not reader.tools.parallel:  # a reader that met a flaw has not said so itself
                raise Enough
            yield from text.run()
            if (left := text.recorded()).strip() or not (yield from text.accept(trigger)):
                break
            text.record(left + trigger if output.content else trigger)
            bare = False
        between_words = output.content and (left.strip() or (yield from text.peek()))
        output.say(left if between_words else left.lstrip())

    def _channels(self) -> Steps[None]:
        """Harmony: messages of a header and a body. The prompt has already written the first one's role."""
        text, output, expected = self._text, self.output, self._expected
        header = "" if expected.start == "continuing" else (yield from self._header())
        while True:
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] and expected.form:
                output.call(recipient[1])
                marker = yield from self._harmony_arguments(expected.form)
                if not expected.tools.parallel:
                    raise Enough
            else:
                self.thinking = f"{CHANNEL}analysis" in header and not recipient
                sink, said = (output.think, output.reasoning) if self.thinking else (output.say, output.content)
                if header and said:
                    sink("\n")
                if recipient:  # no tool can be called, so the client gets to see the attempt
                    sink(header + MESSAGE)
                ends = () if expected.verbatim and not self.thinking else (END, START)
                marker = yield from text.until(ends, sink)
                self.thinking = False
            if not marker:
                return
            header = yield from self._header(marker if marker != END else "")

    def _harmony_arguments(self, form: ToolFormat) -> Steps[str]:
        text, output = self._text, self.output
        yield from text.run()
        marker = ""
        if (yield from text.peek()) == "{":
            marker = yield from CallReader(text, output, form, self._expected.tools).arguments()
        if marker not in (END, START):
            output.argue(marker)
            marker = yield from text.until((END, START), output.argue)
        output.argue("" if output.calls[-1][2] or not marker else "{}")
        return marker

    def _header(self, read: str = "") -> Steps[str]:
        """Up to a body. Text that turns out to be no header is content."""
        text = self._text
        text.record(read)
        if read or (yield from text.accept(START)):
            yield from text.accept("assistant")
        if (yield from text.accept(" to=")):
            yield from text.run(_HEADER_WORDS)
        while (yield from text.accept(CHANNEL, CONSTRAIN)):
            yield from text.run(_HEADER_WORDS)
        header = text.recorded()
        if (yield from text.accept(MESSAGE)):
            return header
        if "to=" in header or not _is_header_start(header):
            self.output.say(header)
        return ""


def _is_header_start(text: str) -> bool:
    """Whether it is only syntax, as when max_tokens falls between two messages."""
    text = text.removeprefix(START).removeprefix("assistant")
    return any((CHANNEL + channel).startswith(text) for channel in ("analysis", "commentary", "final"))
