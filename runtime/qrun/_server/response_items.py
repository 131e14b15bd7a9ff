"""Turn the input items and tools of OpenAI's Responses API into those of a chat."""

from collections.abc import Iterable
from typing import Any

from qrun._options import BadValue
from qrun._server.fields import Fields, not_supported, unsupported_type
from qrun._text.messages import Content, content_of
from qrun._vision.images import ImagePart

Message = dict[str, Any]

_ONLY_FUNCTIONS = 'Only function tools work, alone or in a namespace. In Codex, set web_search = "disabled".'


def read_input(fields: Fields) -> list[Message]:
    instructions = fields.take("instructions", str)
    messages: list[Message] = [{"role": "system", "content": instructions}] if instructions else []
    if isinstance(fields.peek("input"), str):
        return [*messages, {"role": "user", "content": fields.take("input")}]
    if not fields.peek("input"):
        raise BadValue("input must be a string, or a list of at least one item.", "input")
    for item in fields.each("input"):
        kind = item.take("type", default="message")
        if kind == "message":
            role = item.one_of("role", "user", "assistant", "system", "developer")
            if role == "assistant":
                text = _parts(_blocks(item, "content"))
                turn = _assistant(messages)  # text on both sides of a call was one text
                turn["content"] += f"\n{text}" if turn["content"] and "tool_calls" not in turn else text
            else:
                messages.append({"role": role, "content": _with_images(item, "content")})
        elif kind == "reasoning":
            # What OpenAI encrypted we cannot read, so such an item gives its summary, or nothing.
            if thought := _parts(item.each("content")) or _parts(item.each("summary")):
                turn = _assistant(messages)
                turn["reasoning_content"] = f"{turn.get('reasoning_content', '')}\n{thought}".removeprefix("\n")
        elif kind == "function_call":
            function = {"name": _flat_name(item), "arguments": item.need("arguments", str)}
            call = {"id": item.need("call_id", str), "type": "function", "function": function}
            _assistant(messages).setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            result = {"tool_call_id": item.need("call_id", str), "content": _with_images(item, "output")}
            messages.append({"role": "tool", **result})
        else:
            remedy = "It stores nothing, and takes message, reasoning, function_call and function_call_output."
            raise unsupported_type(item, kind, remedy)
    return messages


def read_tools(fields: Fields) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
    """A chat's tools, and the name and namespace of those whose names were joined for the model."""
    tools, namespaced = [], {}
    for tool in fields.each("tools"):
        if tool.peek("type") != "namespace":
            tools.append(_function(tool, tool.peek("name")))
            continue
        namespace = tool.need("name", str)
        for inner in tool.each("tools"):
            name = inner.need("name", str)
            namespaced[_joined(namespace, name)] = {"name": name, "namespace": namespace}
            tools.append(_function(inner, _joined(namespace, name)))
    return tools, namespaced


def read_tool_choice(fields: Fields) -> Any:
    if not isinstance(fields.peek("tool_choice"), dict):
        return fields.one_of("tool_choice", None, "none", "auto", "required")
    choice = fields.part("tool_choice")
    if choice.peek("type") != "allowed_tools":
        return _chosen(choice)
    allowed = {"mode": choice.one_of("mode", "auto", "required"), "tools": list(map(_chosen, choice.each("tools")))}
    return {"type": choice.take("type"), "allowed_tools": allowed}


def _assistant(messages: list[Message]) -> Message:
    """A turn's reasoning, text and calls are items apart, but one message."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _blocks(item: Fields, key: str) -> Iterable[Fields]:
    if key not in item:
        item.need(key)
    return item.blocks(key, "input_text")


def _with_images(item: Fields, key: str) -> Content:
    return content_of(
        _image(part) if part.peek("type") == "input_image" else _parts([part]) for part in _blocks(item, key)
    )


def _image(part: Fields) -> ImagePart:
    if "file_id" in part and "image_url" not in part:
        raise not_supported("file_id", part.path("file_id"), "It stores nothing: send a data URL as image_url.")
    return ImagePart(part.need("image_url", str), part.name)


def _parts(parts: Iterable[Fields]) -> str:
    texts = []
    for part in parts:
        kind = part.take("type")
        if kind not in ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"):
            raise unsupported_type(part, kind, "A model reads only text, and the input_image parts of users and tools.")
        texts.append(part.need("refusal" if kind == "refusal" else "text", str))
    return "\n".join(texts)


def _function(tool: Fields, name: object) -> dict[str, Any]:
    if (kind := tool.take("type")) != "function":
        raise unsupported_type(tool, kind, _ONLY_FUNCTIONS)
    rest = {key: tool.take(key) for key in ("description", "parameters", "strict")}
    return {"type": "function", "function": {"name": name, **rest}}


def _chosen(choice: Fields) -> dict[str, Any]:
    if (kind := choice.take("type")) != "function":
        raise unsupported_type(choice, kind, _ONLY_FUNCTIONS)
    return {"type": "function", "function": {"name": _flat_name(choice)}}


def _flat_name(item: Fields) -> str:
    return _joined(item.take("namespace", str), item.need("name", str))


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
