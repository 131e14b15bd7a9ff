"""Read Qwen's <function=...><parameter=...> calls. Values are bare text, so the tool's schema gives their types."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from qrun._text import schemas
from qrun._text.json_calls import CallReader
from qrun._text.scan import Steps

PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
_FUNCTION_END, _CALL_END = "</function>", "</tool_call>"
_KEY = re.compile(r"[^>\n]*")
_ENDS = (f"\n{PARAMETER_END}", PARAMETER_END)
_UNCLOSED = (f"\n{PARAMETER}", f"\n{_FUNCTION_END}\n{_CALL_END}")  # models do forget to close a value
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates themselves write them
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class XmlReader(CallReader):
    def read(self, bare: bool = False) -> Steps[None]:
        text, argue = self.text, self.output.argue
        if not (yield from text.after_space("<function=")):
            if (yield from text.peek()) == "{":
                yield from super().read()
            return
        name = yield from self.name()
        if not name or not (yield from text.accept(">")):
            return
        self.output.call(name)
        tool = self.tools.callable.get(name)
        schema = tool.parameters if tool else {}
        argue("{")
        text.record()
        seen: set[str] = set()
        key = yield from self._key()
        while key is not None:
            argue(f"{', ' if seen else ''}{_quoted(key)}: ")
            seen.add(key)
            closed, key = yield from self._parameter(schema, key, seen)
            if not closed:
                text.record()
                return
        if (yield from self.expect(_FUNCTION_END)) or self._over or (yield from text.peek()):
            argue("}")
            if not self.tools.parallel:
                self.called()
            yield from self.expect(_CALL_END)

    _over = False  # whether the call's closing tags ended its last value

    def _key(self) -> Steps[str | None]:
        self._over = False
        if not (yield from self.text.after_space(PARAMETER)):
            return None
        key = yield from self.text.run(_KEY)
        return key if (yield from self.text.accept(">")) else None

    def _parameter(self, schema: Mapping[str, Any], key: str, seen: set[str]) -> Steps[tuple[bool, str | None]]:
        """Read a value. Returns whether it ended, and the next key."""
        text, argue, exact = self.text, self.output.argue, self.tools.limited
        branches = schemas.branches(schemas.of_property(schema, key), schema)
        types = {kind for branch in branches for kind in schemas.types(branch)}
        quoted = exact and not any(map(schemas.is_free_text, branches)) and not all(map(schemas.choices, branches))
        streams = types == {"string"} and not quoted
        pieces: list[str] = []

        def sink(piece: str) -> None:
            argue(_quoted(piece)[1:-1]) if streams else pieces.append(piece)

        argue('"' if streams else "")
        yield from text.accept("\n")
        following = None
        while (end := (yield from text.until(_ENDS if exact else _ENDS + _UNCLOSED, sink))) == _UNCLOSED[0]:
            other = yield from text.run(_KEY)
            if other not in seen and other in schemas.properties(schema) and (yield from text.accept(">")):
                following = other
                break
            sink(end + other)
        value = "".join(pieces)
        if not end:
            argue(_quoted(value)[:-1] if value and types == {"string"} else value)
            return False, None
        argue('"' if streams else _typed(value, types, quoted))
        text.record()
        if end in _ENDS:
            return True, (yield from self._key())
        self._over = following is None
        return True, following


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _typed(value: str, types: set[str], quoted: bool) -> str:
    """The value as JSON. What does not read as one of its types is a string, for the tool to refuse."""
    spelled = value.strip(" \t\r\n")
    spelled = _PYTHON.get(spelled, spelled)
    try:
        parsed = json.loads(spelled, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return _quoted(value)
    if isinstance(parsed, str):
        return spelled if quoted else _quoted(value)
    kind = _JSON_TYPES[type(parsed)]
    fits = kind in types or (kind == "integer" and "number" in types)
    return spelled if fits or "string" not in types else _quoted(value)
