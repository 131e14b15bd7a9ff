"""Check chat messages, and put them in the form that text models' templates expect."""

import reprlib
from collections.abc import Mapping
from typing import Any

from qrun._options import BadValue

ROLES = ("system", "developer", "user", "assistant")


def chat_messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BadValue("messages must be a list of at least one message.", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: object, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise BadValue(f"{name} must be an object with a role and content.", name)
    role = message.get("role")
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise BadValue(f"{name} is part of a tool call, and tools are not supported.", name)
    if role not in ROLES:
        raise BadValue(f"{name}.role must be one of {', '.join(ROLES)}, not {reprlib.repr(role)}.", f"{name}.role")
    content = message.get("content")
    if content is None and role == "assistant":
        content = ""
    # Clients send replies back with their empty fields, which templates test for by presence.
    fields = {key: value for key, value in message.items() if value is not None and value != []}
    return fields | {"content": _text(content, f"{name}.content")}


def _text(content: object, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise BadValue(f"{name} must be a string or a list of text parts.", name)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            found = reprlib.repr(part.get("type", part) if isinstance(part, Mapping) else part)
            raise BadValue(
                f'{name} has a part {found}, but the model reads only parts like {{"type": "text", "text": "..."}}.',
                name,
            )
    return "\n".join(part["text"] for part in content)
