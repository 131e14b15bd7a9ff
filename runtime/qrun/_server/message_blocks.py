"""Turn Anthropic's messages and content blocks into chat messages."""

import base64
import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from qrun._options import BadValue
from qrun._server.fields import Fields, unsupported_type
from qrun._text.messages import Content, content_of
from qrun._vision.images import ImagePart

Message = dict[str, Any]

_SIGNED = "qrun:"
# Claude Code starts its system prompt with a stamp that differs in each request, and would defeat the prefix cache.
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: ?\w+=[^;\n]*;)*\s*")


def signature(omitted_thinking: str) -> str:
    """Nothing is signed. It carries the thinking that the client asked not to see, for the next turn."""
    return _SIGNED + base64.b64encode(omitted_thinking.encode()).decode()


def read_messages(fields: Fields) -> tuple[list[Message], bool]:
    """The messages, and whether the reply continues the last one."""
    system = _BILLING_STAMP.sub("", _text(fields.blocks("system", "text")))
    turns = [(turn.one_of("role", "user", "assistant", "system"), turn) for turn in fields.each("messages")]
    messages: list[Message] = []
    for role, run in groupby(turns, lambda turn: turn[0]):  # neighbours with one role are one turn
        blocks = [block for _, turn in run for block in _content(turn)]
        if role == "assistant":
            messages.append(_assistant(blocks))
        else:
            messages += _user(blocks) if role == "user" else [{"role": role, "content": _text(blocks)}]
    if messages[-1:] == [{"role": "assistant", "content": ""}]:  # there is nothing to continue
        messages.pop()
    if not messages:
        raise BadValue("messages must be a list of at least one message.", "messages")
    continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return [{"role": "system", "content": system}] * bool(system) + messages, continues


def _content(turn: Fields) -> Iterable[Fields]:
    if "content" not in turn:
        turn.need("content")
    return turn.blocks("content", "text")


def _text(blocks: Iterable[Fields]) -> str:
    texts = []
    for block in blocks:
        if (kind := block.take("type")) != "text":
            raise unsupported_type(block, kind, "Instructions can have only text.")
        texts.append(block.need("text", str))
    return "\n".join(texts)


def _with_images(blocks: Iterable[Fields]) -> Content:
    parts: list[str | ImagePart] = []
    for block in blocks:
        if (kind := block.take("type")) == "text":
            parts.append(block.need("text", str))
        elif kind == "image" and "source" in block:
            parts.append(ImagePart(_image_url(block.part("source")), block.name))
        else:
            raise unsupported_type(block, kind, "A model reads only text, and images that have a source.")
    return content_of(parts)


def _image_url(source: Fields) -> str:
    if source.one_of("type", "base64", "url") == "url":
        return str(source.need("url", str))
    return f"data:;base64,{source.need('data', str)}"  # the file itself tells its type


def _user(blocks: list[Fields]) -> list[Message]:
    """Results come first, since templates want them straight after their calls."""
    messages, rest = [], []
    for block in blocks:
        if block.peek("type") != "tool_result":
            rest.append(block)
            continue
        content = _with_images(block.blocks("content", "text"))
        if block.take("is_error", bool):  # templates have no such flag
            content = _as_error(content)
        messages.append({"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content})
    return [*messages, {"role": "user", "content": _with_images(rest)}] if rest or not messages else messages


def _as_error(content: Content) -> Content:
    start = content if isinstance(content, str) else content[0]
    if isinstance(start, str) and "error" in start[:32].lower():
        return content
    return f"Error: {content}" if isinstance(content, str) else ["Error: ", *content]


def _assistant(blocks: list[Fields]) -> Message:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        kind = block.take("type")
        if kind == "text":
            texts.append(block.need("text", str))
        elif kind == "thinking":
            thoughts.append(block.need("thinking", str) or _omitted_thinking(block))
        elif kind == "tool_use":
            function = {"name": block.need("name", str), "arguments": block.need("input", dict)}
            calls.append({"id": block.need("id", str), "type": "function", "function": function})
        elif kind != "redacted_thinking":  # which only Anthropic can read
            raise unsupported_type(block, kind, "An assistant's blocks may be text, thinking and tool_use.")
    more = {"reasoning_content": "\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": "assistant", "content": "".join(texts)} | {key: value for key, value in more.items() if value}


def _omitted_thinking(block: Fields) -> str:
    signed = block.take("signature", str, "")
    try:
        return base64.b64decode(signed[len(_SIGNED) :]).decode() if signed.startswith(_SIGNED) else ""
    except ValueError:
        name = block.path("signature")
        raise BadValue(f"{name} is damaged. Send the block back as it came.", name) from None
