"""Read tool calls whose arguments are JSON. These pass through as the model writes them."""

import json
import re

from qrun._text import formats
from qrun._text.formats import ToolFormat
from qrun._text.output import Output
from qrun._text.scan import Scanner, Sink, Steps
from qrun._text.tools import LONGEST_NAME, NAME_CHARACTERS, Tools

_SCALAR = re.compile(r"[\w.+-]*")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')


class Enough(Exception):
    """The reply has the one call that it may have."""


class CallReader:
    """Reads what follows a format's trigger.

    The scanner records from the trigger on. The record is dropped whenever its text has become part of a call, so
    what is left in it when `read` returns is ordinary text.
    """

    def __init__(self, text: Scanner, output: Output, form: ToolFormat, tools: Tools) -> None:
        self.text = text
        self.output = output
        self.form = form
        self.tools = tools
        self._in_value = ('"', "{", "}", "[", "]", *form.markers, "\n```", "```", f"\n{formats.CALL_TAGS[1]}")

    def read(self, bare: bool = False) -> Steps[None]:
        """Without its trigger, JSON is a call only if it names one of the tools."""
        listed = yield from self.text.after_space("[")
        if not (yield from self._object(bare)):
            return
        while (yield from self.text.after_space(",", ";")):
            yield from self.text.run()
            if (yield from self.text.peek()) != "{" or not (yield from self._object(bare)):
                return
        if listed:
            yield from self.expect("]")
        yield from self.expect(*self.form.markers[1:])

    def expect(self, *options: str) -> Steps[bool]:
        """Pass over syntax that follows a call, and that a model may leave out."""
        if found := bool((yield from self.text.after_space(*options))):
            self.text.record()
        return found

    def name(self) -> Steps[str]:
        yield from self.text.run()
        name = yield from self.text.run(NAME_CHARACTERS)
        return name if len(name) <= LONGEST_NAME else ""

    def called(self) -> None:
        self.text.record()
        if not self.tools.parallel:
            raise Enough

    def arguments(self) -> Steps[str]:
        """Stream the current call's. Returns the marker that broke into them, if one did."""
        yield from self.text.run()
        first = yield from self.text.peek()
        if first == "{":
            return (yield from self._value(self.output.argue))
        pieces: list[str] = []
        marker = yield from self._value(pieces.append)
        self.output.argue(_unquoted("".join(pieces)) if first else "")
        return marker

    def _object(self, bare: bool) -> Steps[bool]:
        """One {"name": ..., "arguments": ...}, with its keys in any order. Returns whether to read on."""
        text, name, started = self.text, "", False
        early: list[str] = []
        if not (yield from text.after_space("{")):
            return False
        while True:
            key = yield from text.after_space('"name"', *_ARGUMENT_KEYS, '"id"', '"type"')
            if not key or not (yield from text.after_space(":")):
                return False
            yield from text.run()
            if key in _ARGUMENT_KEYS and (started or early):
                return False
            if key in _ARGUMENT_KEYS and name:
                if bare and (yield from text.peek()) not in ("{", '"'):
                    return False
                self.output.call(name)
                started = True
                if (yield from self.arguments()):
                    self.called()
                    return False
            else:
                pieces = early if key in _ARGUMENT_KEYS else []
                if (yield from self._value(pieces.append)):
                    return False
                if key == '"name"' and (name or not (name := self._valid_name("".join(pieces), bare))):
                    return False
            if started:
                text.record()
            if not (yield from text.after_space(",")):
                break
        closed = yield from text.accept("}")
        if not started:
            if not (name and closed) or (bare and self.tools.limited):  # the grammar allowed that as an answer
                return False
            self.output.call(name)
            self.output.argue(_unquoted("".join(early)))
        self.called()
        return True

    def _valid_name(self, quoted: str, bare: bool) -> str:
        name = _string(quoted) or ""
        plausible = len(name) <= LONGEST_NAME and NAME_CHARACTERS.fullmatch(name)
        return name if name in self.tools.callable or (plausible and not bare) else ""

    def _value(self, sink: Sink) -> Steps[str]:
        """Pass on one JSON value, checking only its brackets. Returns the marker that broke into it, if one did."""
        text, depth = self.text, 0
        if (yield from text.peek()) not in ('"', "{", "["):
            sink((yield from text.run(_SCALAR)))
            return ""
        while len(found := (yield from text.until(self._in_value, sink))) == 1:
            sink(found)
            if found == '"':
                while (found := (yield from text.until(('"', '\\"', "\\\\"), sink))) not in ('"', ""):
                    sink(found)
                sink(found)
            else:
                depth += 1 if found in "{[" else -1
            if depth == 0:
                return ""
        return found


class MistralReader(CallReader):
    """A JSON list, or name[CALL_ID]id[ARGS]{...} with or without the id."""

    def read(self, bare: bool = False) -> Steps[None]:
        text = self.text
        yield from text.run()
        if (yield from text.peek()) in ("[", "{"):
            return (yield from super().read())
        while name := (yield from self.name()):
            own_id = (yield from self.name()) if (yield from text.after_space(formats.CALL_ID_MARK)) else ""
            if not (yield from text.after_space(formats.ARGS)) and (yield from text.peek()) != "{":
                return
            self.output.call(name, own_id)
            marker = yield from self.arguments()
            self.called()
            if marker != formats.TOOL_CALLS:
                return
            text.record(marker)


class DeepSeekReader(CallReader):
    """V3's calls have a type before the separator and fenced arguments. V3.1's have the name there."""

    def read(self, bare: bool = False) -> Steps[None]:
        text, called = self.text, False
        while (yield from text.after_space(formats.CALL_BEGIN)):
            name = yield from self.name()
            if not name or not (yield from text.after_space(formats.SEPARATOR)):
                return
            if name == "function" and (yield from text.peek()) != "{":
                name = yield from self.name()
            yield from text.after_space("```json", "```")
            if not name or not (yield from text.peek()):
                return
            self.output.call(name)
            yield from self.arguments()
            self.called()
            called = True
            yield from self.expect("```")
            yield from self.expect(formats.CALL_END)
        if called:
            yield from self.expect(formats.CALLS_END)


def _string(quoted: str) -> str | None:
    try:
        value = json.loads(quoted) if quoted.startswith('"') else None
        return value if value is None else str(value.encode().decode())  # a lone surrogate could not be sent
    except ValueError:
        return None


def _unquoted(arguments: str) -> str:
    """Some models write the arguments as a string of JSON, as the API does, or write nothing for none."""
    inner = _string(arguments)
    return "{}" if arguments in ("", "null") or inner == "" else inner or arguments
