"""Choose the parsers for a model's reasoning and tool calls, by what its chat template spells out."""

import re
from dataclasses import replace

from qcompile._text import Text
from qrun._text import formats

_JSON_NAME = r'\\?"name\\?": ?'
# The first whose patterns are all in the template. Many families share a marker, so each needs its inner syntax too.
_TOOL_SIGNS = {
    "harmony": (re.escape(formats.CHANNEL), r"functions\."),
    "qwen_xml": ("<tool_call>", "<function=", "<parameter="),
    "deepseek_v3": (formats.CALLS_BEGIN, formats.SEPARATOR, "```json"),
    "deepseek_v31": (formats.CALLS_BEGIN, formats.SEPARATOR),
    "mistral_ids": (r"\[TOOL_CALLS]", r"\[CALL_ID]", r"\[ARGS]"),
    "mistral_args": (r"\[TOOL_CALLS]", r"\[ARGS]"),
    "mistral_list": (r"\[TOOL_CALLS]",),
    "hermes": ("<tool_call>", r"\A(?!.*<(arg_key>|invoke|tool_calls>))", rf"{_JSON_NAME}|\.function *\| *tojson"),
    "functools": (r"functools\[",),
    "phi4_mini": (r"<\|/tool\|>",),
    "llama3": (_JSON_NAME, r'\\?"parameters\\?": ?', r"<\|start_header_id\|>|<\|python_tag\|>|ipython"),
}
_REASONING_SIGNS = {"harmony": (formats.CHANNEL,), "think": ("<think>", "</think>"), "mistral": ("[THINK]",)}


def with_formats(text: Text) -> Text:
    templates = text.settings.chat_templates
    plain = templates.get("default", "")
    for_tools = templates.get("tool_use", plain)
    tools = next((name for name, signs in _TOOL_SIGNS.items() if _has_all(for_tools, signs)), None)
    both = plain + for_tools
    reasoning = next((name for name, signs in _REASONING_SIGNS.items() if any(sign in both for sign in signs)), None)

    found = [f"tool calls as {formats.TOOL_FORMATS[tools].title}"] if tools else []
    found += [f"reasoning in {formats.REASONING_FORMATS[reasoning].title}"] if reasoning else []
    notes = [f"Replies are parsed for {' and '.join(found)}."] if found else []
    lists_tools = re.search(r"\btools\b", for_tools)
    if tools and not lists_tools:
        notes.append("The chat template never lists tools, so requests with tools need another --chat-template.")
    elif lists_tools and not tools:
        notes.append("The chat template's format for tool calls is not supported, so requests with tools are refused.")
    settings = replace(text.settings, tool_format=tools, reasoning_format=reasoning)
    return replace(text, settings=settings, notes=[*text.notes, *notes])


def _has_all(template: str, patterns: tuple[str, ...]) -> bool:
    return all(re.search(pattern, template, re.DOTALL) for pattern in patterns)
