"""Write llguidance's Lark grammars for what a request asks of its reply, and check them."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from qrun._options import BadValue
from qrun._text import formats, schemas
from qrun._text.formats import CHANNEL, CONSTRAIN, END, MESSAGE, START, ReasoningFormat, ToolFormat
from qrun._text.parser import Expected
from qrun._text.schemas import Schema
from qrun._text.tools import Tool
from qrun._text.xml_calls import PARAMETER, PARAMETER_END

LONGEST_REGEX = 8192
MOST_SPACE = 40  # characters between two of JSON's tokens: enough to indent, too few to pad for ever
_JSON_OPTIONS = {"whitespace_pattern": rf"[ \t\r\n]{{1,{MOST_SPACE}}}"}
_ANY_TEXT = "/(?s:.*)/"
_PLACEHOLDERS = {formats.CALL_ID: f"/[A-Za-z0-9]{{{formats.SHORT_ID}}}/", formats.MAYBE_SPACE: '" "?'}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", "$id"}


class Constraint(NamedTuple):
    """On the answer, which is the reply without its reasoning."""

    rule: str
    field: str
    size: int
    terminal: bool = False  # as one, choices are the lexer's work, and it takes any number of them


def read_constraint(response_format: object = None, regex: object = None, choice: object = None) -> Constraint | None:
    schema = _format_schema(response_format)
    fields = {"response_format": schema, "regex": regex, "choice": choice}
    if len(given := [name for name, value in fields.items() if value is not None]) > 1:
        raise BadValue(f"{' and '.join(given)} cannot be combined. Give one.", given[-1])
    if schema is not None:
        size = _within_limit(schemas.checked_size(schema, "response_format"), "response_format")
        return Constraint(_json(schema), "response_format", size)
    if regex is not None:
        from llguidance import regex_to_lark

        if not isinstance(regex, str) or len(regex) > LONGEST_REGEX:
            raise BadValue(f"regex must be a string of at most {LONGEST_REGEX} characters.", "regex")
        size = schemas.checked_size(regex, "regex")
        return Constraint(f"/{regex_to_lark(regex, 'dw')}/" if regex else '""', "regex", size)
    if choice is not None:
        if not isinstance(choice, list | tuple) or not choice or not all(isinstance(each, str) for each in choice):
            raise BadValue("choice must be a list of at least one string.", "choice")
        size = _within_limit(schemas.checked_size(choice, "choice"), "choice")
        return Constraint(_either(map(_literal, choice)), "choice", size, terminal=True)
    return None


def text_grammar(constraint: Constraint | None) -> str | None:
    """For a reply with no reasoning and no calls."""
    return chat_grammar({}, Expected(), constraint)


def chat_grammar(tokens: Mapping[str, int], expected: Expected, constraint: Constraint | None) -> str | None:
    """`tokens` are the markers that the tokenizer has as one token."""
    tools = list(expected.tools.callable.values())
    if constraint is None and not (tools and expected.tools.limited):
        return None
    size = constraint.size if constraint else 0
    for tool in tools:
        if expected.tools.required or tool.strict:
            size = _within_limit(size + schemas.checked_size(tool.parameters, tool.field), tool.field)
    grammar = _Writer(tokens, expected).reply(constraint, tools)
    if not (problem := _problem(grammar)):
        return grammar
    if constraint and (not tools or _problem(_Writer(tokens, expected).reply(constraint, []))):
        raise BadValue(f"{constraint.field} cannot be enforced: {problem}", constraint.field)
    culprits = (tool.field for tool in tools if _problem(_Writer(tokens, expected).reply(None, [tool])))
    field = next(culprits, "tools")
    raise BadValue(f"{field} cannot be enforced: {problem}", field)


def _format_schema(response_format: object) -> Schema | None:
    if response_format is None:
        return None
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if not isinstance(response_format, Mapping) or kind not in ("text", "json_object", "json_schema"):
        raise BadValue(
            f"response_format must have the type text, json_object or json_schema, not {reprlib.repr(kind)}.",
            "response_format",
        )
    if kind == "text":
        return None
    holder = response_format.get("json_schema") if kind == "json_schema" else response_format
    schema = holder.get("schema") if isinstance(holder, Mapping) else None
    if schema is None and kind == "json_object":  # llama.cpp's clients put a schema beside this type
        return {"type": "object"}
    if not isinstance(schema, Mapping):
        raise BadValue("response_format needs json_schema.schema, an object.", "response_format")
    return schema


def _within_limit(size: int, field: str) -> int:
    if size > schemas.MOST_BYTES:
        limit = f"the limit of {schemas.MOST_BYTES:,} bytes for a request's schemas"
        raise BadValue(f"{field} is over {limit}. Shorten it.", field)
    return size


@lru_cache(maxsize=32)
def _problem(grammar: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return cause(messages[0]) if failed else ""


def cause(message: str) -> str:
    """llguidance's message, without its listing of a grammar that the client never saw."""
    message = re.split(r"\n *\d+ \||\n<state>", message)[0]
    message = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |\. Enable '\w+' option.*", "", message)
    lines = [line.strip() for line in message.splitlines() if line.strip(" ^")]
    return " ".join(line if len(line) < 200 else line[:200] + "..." for line in lines[:6]).rstrip(".") + "."


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def _json(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def _nested(schema: Any, pointer: str) -> Any:
    """The schema with its references moved, for a place within another."""
    if isinstance(schema, list):
        return [_nested(item, pointer) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _nested(value, pointer) for key, value in schema.items() if not (key == "$id" and type(value) is str)}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = pointer + target[1:]
    return moved


class _Writer:
    def __init__(self, tokens: Mapping[str, int], expected: Expected) -> None:
        self._tokens = tokens
        self._expected = expected
        self._lines: list[str] = []
        self._split = re.compile(f"({'|'.join(map(re.escape, [*tokens, *_PLACEHOLDERS]))})").split

    def reply(self, constraint: Constraint | None, tools: list[Tool]) -> str:
        expected, form = self._expected, self._expected.form
        answer = ""
        if constraint and not (tools and expected.tools.required):
            answer = self._terminal(constraint.rule) if constraint.terminal else self._rule(constraint.rule)
        if expected.harmony:
            body = self._channels(answer, tools)
        else:
            body = self._tagged(form, answer, tools) if form and tools else answer
            if expected.reasoning and expected.start not in ("answer", "continuing"):
                body = self._after_thought(expected.reasoning, body)
        return "\n".join([f"start: {body}", *self._lines])

    def _after_thought(self, reasoning: ReasoningFormat, body: str) -> str:
        (opener, closer), body = reasoning.markers, self._rule(body)
        thought = rf"{self._text_then(closer)} /\n{{1,2}}/? {body}"
        if self._expected.start != "fresh":
            return thought
        return f"{self._spell(opener)} {thought} | {body}"

    def _tagged(self, form: ToolFormat, answer: str, tools: list[Tool]) -> str:
        if form.bare == "{":
            # As whole schemas, because the lexer could not tell literal text from the start of a JSON answer.
            calls = _either(self._rule(_json(self._call_object(tool))) for tool in tools)
            triggered = f"{self._spell(form.trigger)}? {calls}" if form.trigger in self._tokens else calls
            if self._expected.tools.required or answer:
                return _either(filter(None, [triggered, answer]))
            prose = self._terminal(rf"{self._without(form.trigger)} & ~/\s*\{{(?s:.*)/")
            no_call = {"type": "object", "properties": {"parameters": False, "arguments": False}}
            return _either([triggered, prose, self._rule(_json(no_call))])
        call = self._rule(_either(self._call(form, tool) for tool in tools))
        more = f"({self._spell(form.between or '')} {call})*" if self._expected.tools.parallel else ""
        calls = self._rule(f"{self._spell(form.opening)} {call} {more} {self._spell(form.closing)}")
        if self._expected.tools.required or answer:
            return _either(filter(None, [f"{self._spell(form.trigger)} {calls}", answer]))
        return f"{self._terminal(self._without(form.trigger))} | {self._text_then(form.trigger)} {calls}"

    def _channels(self, answer: str, tools: list[Tool]) -> str:
        expected, options = self._expected, []
        if not (tools and expected.tools.required):
            final = answer or self._terminal(self._without(START, END))
            if expected.start == "continuing":
                return final
            headers = [f"{CHANNEL}final{MESSAGE}", *([f"{CHANNEL}final {CONSTRAIN}json{MESSAGE}"] if answer else [])]
            options.append(f"{_either(map(self._spell, headers))} {final}")
        if expected.form:
            form = expected.form._replace(head=CHANNEL + expected.form.head)
            options += [self._call(form, tool) for tool in tools]
        last, again = self._rule(_either(options)), self._spell(f"{START}assistant")
        if expected.start == "continuing":
            return f"{self._spell(END)} {again} {last}"
        return f"({self._spell(f'{CHANNEL}analysis{MESSAGE}')} {self._text_then(END, START)} {again})? {last}"

    def _call(self, form: ToolFormat, tool: Tool) -> str:
        schema = self._arguments(tool)
        arguments = self._parameters(schema, tool) if form.syntax == "xml" else self._rule(_json(schema))
        return f"{self._spell(form.head.replace(formats.NAME, tool.name))} {arguments} {self._spell(form.tail)}"

    def _call_object(self, tool: Tool) -> Schema:
        parts = {"name": {"const": tool.name}, "parameters": _nested(self._arguments(tool), "#/properties/parameters")}
        return {"type": "object", "properties": parts, "required": list(parts), "additionalProperties": False}

    def _arguments(self, tool: Tool) -> Schema:
        """A schema that lists its properties gets no others, unless it asks for them: a tool could not use them."""
        if not (self._expected.tools.required or tool.strict):
            return {"type": "object"}
        schema = {"type": "object", **tool.parameters}
        if schema["type"] not in ("object", ["object"]):
            raise BadValue(f"{tool.field} must describe an object.", tool.field)
        listed, required = schema.get("properties"), schema.get("required", [])
        plain = schema.keys() <= _OBJECT_KEYWORDS | schemas.ANNOTATIONS
        plain &= isinstance(required, list) and isinstance(listed, Mapping) and set(map(str, required)) <= set(listed)
        if plain:
            schema.setdefault("additionalProperties", False)
        return schema

    def _parameters(self, schema: Schema, tool: Tool) -> str:
        """Qwen's XML: the listed parameters in order, and then any others that the schema allows."""
        if problem := _problem(f"start: {_json(schema)}"):
            raise BadValue(f"{tool.field} cannot be enforced: {problem}", tool.field)
        top = schemas.resolved(schema, schema)
        if unusual := sorted(key for key in top.keys() - _OBJECT_KEYWORDS - schemas.ANNOTATIONS if key[:2] != "x-"):
            raise BadValue(f"{tool.field} has {unusual[0]!r}, which this model's XML calls cannot enforce.", tool.field)
        required, listed, steps = top.get("required", []), schemas.properties(schema), []
        for key in dict.fromkeys([*listed, *required]):
            if ">" in key or "\n" in key:
                raise BadValue(f"{tool.field} has the property {key!r}, which XML calls cannot name.", tool.field)
            if (wanted := schemas.of_property(schema, key)) is not False:
                step = f"{_literal(f'{PARAMETER}{key}>')} {self._value(wanted, schema)}"
                steps.append(step if key in required else f"({step})?")
        if not listed and (extra := top.get("additionalProperties", {})) is not False:
            steps.append(rf"(/{PARAMETER}[^>\n]{{1,128}}>/ {self._value(extra, schema)})*")
        return self._rule(" ".join(steps) or '""')

    def _value(self, wanted: object, root: Schema) -> str:
        """Text is bare if any will do or the schema lists it. Other strings are quoted, for llguidance to check."""
        branches, end = schemas.branches(wanted, root), _literal(f"\n{PARAMETER_END}\n")
        if any(map(schemas.is_free_text, branches)):
            return rf'"\n" {self._text_then(PARAMETER_END)} "\n"'
        if all(map(schemas.choices, branches)):
            options = (choice for branch in branches for choice in schemas.choices(branch))
            return _either(_literal(f"\n{choice}\n{PARAMETER_END}\n") for choice in options)
        schema = _nested(wanted, "#/$defs/all")
        if '"$ref"' in json.dumps(schema):
            schema = {"allOf": [schema], "$defs": {"all": _nested(root, "#/$defs/all")}}
        return rf'"\n" {self._rule(_json(schema))} {end}'

    def _spell(self, text: str) -> str:
        parts = [part for part in self._split(text) if part]
        rules = (f"<[{self._tokens[p]}]>" if p in self._tokens else _PLACEHOLDERS.get(p) or _literal(p) for p in parts)
        return " ".join(rules)

    def _without(self, *markers: str) -> str:
        """Any text that does not spell one out, as the parser would take that for the marker."""
        return f"{_ANY_TEXT} & ~({_ANY_TEXT} {_either(map(_literal, markers))} {_ANY_TEXT})"

    def _text_then(self, marker: str, *others: str) -> str:
        if marker in self._tokens:
            return f"{self._terminal(self._without(marker, *others))} {self._spell(marker)}"
        return self._rule(f"{_ANY_TEXT} {_literal(marker)}", "[lazy]")

    def _rule(self, body: str, options: str = "") -> str:
        self._lines.append(f"r{len(self._lines)}{options}: {body}")
        return f"r{len(self._lines) - 1}"

    def _terminal(self, body: str) -> str:
        self._lines.append(f"T{len(self._lines)}: {body}")
        return f"T{len(self._lines) - 1}"
