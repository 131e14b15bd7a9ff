"""Check chat messages, and put them in one plain form."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from qrun._options import BadValue
from qrun._vision.images import ImagePart

Message = dict[str, Any]
Content = str | list[str | ImagePart]  # a list only if it has an image

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def chat_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BadValue("messages must be a list of at least one message.", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def images_of(messages: list[Message]) -> list[ImagePart]:
    lists = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part for content in lists for part in content if isinstance(part, ImagePart)]


def content_of(parts: Iterable[str | ImagePart]) -> Content:
    listed = list(parts)
    texts = [part for part in listed if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(listed) else listed


def _message(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise BadValue(f"{name} must be an object with a role and content.", name)
    role = message.get("role")
    if role == "function" or message.get("function_call"):
        raise BadValue(f"{name} uses the deprecated function calls. Use tool_calls and the role tool.", name)
    if role not in ROLES:
        raise BadValue(f"{name}.role must be one of {', '.join(ROLES)}, not {reprlib.repr(role)}.", f"{name}.role")
    # Clients send replies back with their empty fields, which templates test for by presence.
    fields = {key: value for key, value in message.items() if value is not None and value != []}
    content = message.get("content")
    empty = content is None and role in ("assistant", "tool")
    fields["content"] = "" if empty else _content(content, f"{name}.content")
    if role not in ("user", "tool") and (images := images_of([fields])):
        name = images[0].name
        raise BadValue(f"{name} is an image in a message of the {role}. Only users and tools can send them.", name)
    for key in ("tool_call_id", *REASONING_FIELDS):
        if not isinstance(fields.get(key, ""), str):
            raise BadValue(f"{name}.{key} must be a string.", f"{name}.{key}")
    if given := [fields[key] for key in REASONING_FIELDS if key in fields]:
        fields = {"thinking": given[0], **fields, "reasoning_content": given[0]}  # as transformers passes it
    if "tool_calls" in fields:
        calls, name = fields["tool_calls"], f"{name}.tool_calls"
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise BadValue(f"{name} must be a list, in a message of the assistant.", name)
        fields["tool_calls"] = [_call(call, f"{name}[{index}]") for index, call in enumerate(calls)]
    return fields


def _call(call: object, name: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadValue(f"{name} must have a function with a name and arguments.", name)
    arguments, call_id = function.get("arguments"), call.get("id")
    if arguments is not None and not isinstance(arguments, str | Mapping):
        raise BadValue(f"{name}.function.arguments must be a string of JSON.", f"{name}.function.arguments")
    if call_id is not None and not isinstance(call_id, str):
        raise BadValue(f"{name}.id must be a string.", f"{name}.id")
    # Some templates print the function whole, so it keeps no other field, and these in the model's order.
    plain = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return plain if call_id is None else {"id": call_id, **plain}


def _content(content: object, name: str) -> Content:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and any(isinstance(part, ImagePart) for part in content):
        return content  # another API's reader has checked it
    if not isinstance(content, list | tuple):
        raise BadValue(f"{name} must be a string or a list of parts.", name)
    return content_of(_part(part, name, index) for index, part in enumerate(content))


def _part(part: Any, name: str, index: int) -> str | ImagePart:
    kind = part.get("type", part) if isinstance(part, Mapping) else None
    if kind == "image_url":
        url = part.get(kind)
        if isinstance(url := url.get("url") if isinstance(url, Mapping) else url, str):
            return ImagePart(url, f"{name}[{index}]")
    if kind == "image":  # as transformers takes it
        return ImagePart(part.get("image", part.get("path", part.get("url"))), f"{name}[{index}]", is_url=False)
    if kind not in ("text", "refusal") or not isinstance(text := part.get(kind), str):
        raise BadValue(
            f"{name} has a part {reprlib.repr(kind or part)}, but a model reads only parts like "
            '{"type": "text", "text": "..."} and {"type": "image_url", "image_url": {"url": "data:..."}}.',
            name,
        )
    return text
