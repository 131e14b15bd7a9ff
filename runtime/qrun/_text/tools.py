"""A request's tools, and what it says about calling them."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qrun._options import BadValue

MOST_TOOLS = 1024
# More than OpenAI allows, as MCP servers use it, but nothing that a format's own syntax needs.
NAME_CHARACTERS = re.compile(r"[\w.:/@-]*")
LONGEST_NAME = 256


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]
    strict: bool
    field: str  # where the request has its schema


class Tools(NamedTuple):
    listed: Sequence[dict[str, Any]] = ()  # for the template
    callable: Mapping[str, Tool] = {}
    required: bool = False
    parallel: bool = True
    limited: bool = False  # a grammar keeps the model to these tools


def read_tools(tools: object, choice: object = None, parallel: object = None) -> Tools:
    if tools is None:
        tools = []
    if not isinstance(tools, list | tuple) or len(tools) > MOST_TOOLS:
        raise BadValue(f"tools must be a list of at most {MOST_TOOLS} tools.", "tools")
    if parallel is not None and not isinstance(parallel, bool):
        raise BadValue("parallel_tool_calls must be true or false.", "parallel_tool_calls")
    known: dict[str, Tool] = {}
    for index, entry in enumerate(tools):
        tool = _tool(entry, f"tools[{index}]")
        if known.setdefault(tool.name, tool) is not tool:
            raise BadValue(f"Two tools are named {tool.name!r}. Rename one.", f"tools[{index}].function.name")
    names, required, single = _choice(choice, known)
    if required and not names:
        raise BadValue("tool_choice asks for a call, but there is no tool to call.", "tool_choice")
    chosen = {name: known[name] for name in names}
    limited = required or 0 < len(chosen) < len(known) or any(tool.strict for tool in chosen.values())
    # Clients write null for what they leave out, and templates would show it to the model or fail on it.
    listed = [
        {**entry, "function": {key: value for key, value in entry["function"].items() if value is not None}}
        for entry in tools
    ]
    return Tools(listed, chosen, required, parallel is not False and not single, limited)


def _tool(entry: object, field: str) -> Tool:
    if not isinstance(entry, Mapping):
        raise BadValue(f"{field} must be an object.", field)
    if (kind := entry.get("type", "function")) != "function":
        raise BadValue(f"{field} has the type {reprlib.repr(kind)}, but only functions are supported.", f"{field}.type")
    function, field = entry.get("function"), f"{field}.function"
    if not isinstance(function, Mapping):
        raise BadValue(f"{field} must be an object with a name.", field)
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not NAME_CHARACTERS.fullmatch(name):
        wanted = f"1 to {LONGEST_NAME} letters, digits and any of _-.:/@"
        raise BadValue(f"{field}.name must be {wanted}, not {reprlib.repr(name)}.", f"{field}.name")
    kinds = (("description", str, "a string"), ("parameters", Mapping, "a JSON schema"), ("strict", bool, "a boolean"))
    for key, kind, wanted in kinds:
        if function.get(key) is not None and not isinstance(function[key], kind):
            raise BadValue(f"{field}.{key} must be {wanted}.", f"{field}.{key}")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return Tool(name, parameters, bool(function.get("strict")), f"{field}.parameters")


def _choice(choice: object, known: Mapping[str, Tool]) -> tuple[list[str], bool, bool]:
    """The tools that may be called, whether one must be, and whether exactly once."""
    if choice in (None, "auto", "required", "none"):
        return [] if choice == "none" else list(known), choice == "required", False
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice.get("allowed_tools")
        mode, entries = (allowed.get("mode"), allowed.get("tools")) if isinstance(allowed, Mapping) else (None, None)
        if mode not in ("auto", "required") or not isinstance(entries, list):
            raise BadValue('tool_choice.allowed_tools needs tools and a mode, "auto" or "required".', "tool_choice")
        return [_named(entry, known) for entry in entries], mode == "required", False
    return [_named(choice, known)], True, True


def _named(choice: object, known: Mapping[str, Tool]) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise BadValue(
            'tool_choice must be "none", "auto", "required" or {"type": "function", "function": {"name": "..."}}, '
            f"not {reprlib.repr(choice)}.",
            "tool_choice",
        )
    if name not in known:
        raise BadValue(f"tool_choice names {reprlib.repr(name)}, which is not among the tools.", "tool_choice")
    return name
