"""Fit what clients send to what a template takes. A chat that it takes as it is goes through unchanged."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from qrun._artifact import TextSettings
from qrun._options import BadValue
from qrun._text import formats
from qrun._text.habits import Habits
from qrun._text.image_prompts import ImagePrompt
from qrun._text.messages import REASONING_FIELDS, Content, Message
from qrun._text.output import IS_SHORT_ID, spell_id
from qrun._text.template import ChatTemplate
from qrun._vision.images import ImagePart

_INSTRUCTING = ("system", "developer")
_CUT = "CONTINUE_FINAL_MESSAGE_TAG "  # transformers' own, since a template may treat other text differently
_REMEDY = "Compile the model again with a --chat-template that does."


class FittedTemplate:
    def __init__(self, source: str, settings: TextSettings) -> None:
        self._template = ChatTemplate(source, settings.special_tokens)
        self._habits = Habits(self._template, source)
        self._form = formats.TOOL_FORMATS[settings.tool_format] if settings.tool_format else None

    def render(
        self,
        messages: list[Message],
        tools: Sequence[dict[str, Any]] = (),
        variables: Mapping[str, Any] = {},
        continues: bool = False,
        images: ImagePrompt | None = None,
    ) -> str:
        """`messages` come from chat_messages. With `continues`, the text stops at the end of the last one's content."""
        if continues:
            if not isinstance(messages[-1]["content"], str):
                raise BadValue("A message with an image cannot be continued.", "continue_final_message")
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _CUT}]
        messages = self._fit_questions(self._fit_instructions(messages))
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = self._fit_calls(messages)
        if any(message.get("reasoning_content") for message in messages):
            messages = [self._fit_reasoning(message) for message in messages]
        if tools:
            messages, variables = self._offer(tools, messages, variables)
        if images:
            takes_parts = partial(self._habits.takes_images, marker=images.marker)
            messages, variables = [images.show(each, takes_parts) for each in messages], images.hide_markers(variables)
        text = self._template.render(messages, variables)
        if not continues:
            return text
        if (cut := text.rfind(_CUT.strip())) < 0:
            raise BadValue("The chat template leaves out the last message, so it cannot be continued.", "messages")
        return text[:cut] if text.startswith(_CUT, cut) else text[:cut].rstrip()  # as the template trims it

    def _fit_instructions(self, messages: list[Message]) -> list[Message]:
        habits = self._habits
        if not habits.knows_developer:  # OpenAI's newer name for the system role
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        first = messages[0]["role"] if messages[0]["role"] in _INSTRUCTING else None
        merged, kept, leading = [], [], True
        for index, message in enumerate(messages):
            role = message["role"]
            leading &= role in _INSTRUCTING
            before = () if index == 0 else (first,) if leading else (first, "user", "assistant")
            if role in _INSTRUCTING and not (index and habits.takes(*filter(None, before), role, "user")):
                merged.append(message)
            else:
                kept.append(message)
        if not merged:
            return messages
        content = "\n\n".join(message["content"] for message in merged if message["content"])
        if habits.takes(merged[0]["role"], "user") or not habits.takes("user"):
            return [merged[0] | {"content": content}, *kept]
        if kept and kept[0]["role"] == "user":  # it has no such role at all
            return [kept[0] | {"content": _paragraphs(list(filter(None, (content, kept[0]["content"]))))}, *kept[1:]]
        return [{"role": "user", "content": content}, *kept]

    def _fit_questions(self, messages: list[Message]) -> list[Message]:
        """Codex starts with two messages of the user, and Mistral's and Gemma's templates want roles to alternate."""
        repeats = [before["role"] == after["role"] == "user" for before, after in pairwise(messages)]
        if not any(repeats) or self._habits.takes("user", "user") or not self._habits.takes("user"):
            return messages
        runs = [[messages[0]]]
        for message, repeat in zip(messages[1:], repeats, strict=True):
            if repeat:
                runs[-1].append(message)
            else:
                runs.append([message])
        return [run[0] | {"content": _paragraphs([each["content"] for each in run])} for run in runs]

    def _fit_calls(self, messages: list[Message]) -> list[Message]:
        habits = self._habits
        if not habits.shows_results or not (habits.arguments or self._form):
            raise BadValue(f"The model's chat template does not show tool calls and results. {_REMEDY}", "messages")
        if habits.arguments and not habits.takes_parallel_calls:
            messages = list(_one_call_a_turn(messages))
        fitted = []
        for message in messages:
            if "tool_calls" in message:
                message = self._fit_caller(message)
            elif message["role"] == "tool" and habits.needs_short_ids:
                message = message | {"tool_call_id": _short_id(message.get("tool_call_id", ""))}
            fitted.append(message)
        return fitted

    def _fit_caller(self, message: Message) -> Message:
        habits, calls = self._habits, []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            if habits.arguments == "mapping":
                arguments = _as_mapping(arguments)
            elif habits.arguments != "either" and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
            calls.append(call | {"id": _short_id(call.get("id", ""))} if habits.needs_short_ids else call)
        if self._form and not habits.arguments:
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            return rest | {"content": _written(self._form, message["content"], calls)}
        if message["content"] and message.get("thinking") and not habits.takes_content_with_reasoning:
            thought = f"{message['thinking']}\n\n{message['content']}"
            message = message | {"content": "", "thinking": thought, "reasoning_content": thought}
        return message | {"content": message["content"] or habits.empty_content, "tool_calls": calls}

    def _fit_reasoning(self, message: Message) -> Message:
        if not message.get("reasoning_content") or not self._habits.wants_reasoning_as_part:
            return message
        thought = {"type": "thinking", "thinking": message["reasoning_content"]}
        return message | {"content": [thought, {"type": "text", "text": message["content"] or ""}]}

    def _offer(
        self, tools: Sequence[dict[str, Any]], messages: list[Message], variables: Mapping[str, Any]
    ) -> tuple[list[Message], Mapping[str, Any]]:
        if self._habits.tools is None:
            raise BadValue(f"The model's chat template does not show it any tools. {_REMEDY}", "tools")
        if self._form is None:
            raise BadValue(
                "The artifact has no parser for the tool calls of its chat template. Compile the model again, with a "
                "--chat-template in a supported format if its report names none.",
                "tools",
            )
        if self._habits.tools == "system":
            listing = {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            return [messages[0] | listing, *messages[1:]], variables
        if self._habits.needs_whole_tools:
            tools = [tool | {"function": _whole(tool["function"])} for tool in tools]
        return messages, {**variables, "tools": list(tools)}


def _paragraphs(contents: list[Content]) -> Content:
    if len(texts := [each for each in contents if isinstance(each, str)]) == len(contents):
        return "\n\n".join(texts)
    parts: list[str | ImagePart] = []
    for content in contents:
        first, *rest = [content] if isinstance(content, str) else content
        if parts and isinstance(parts[-1], str) and isinstance(first, str):  # Gemma's template trims each part
            first = f"{parts.pop()}\n\n{first}"
        parts += [first, *rest]
    return parts


def _whole(function: dict[str, Any]) -> dict[str, Any]:
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return function | {key: value for key, value in defaults.items() if key not in function}


def _short_id(call_id: str) -> str:
    return call_id if IS_SHORT_ID(call_id) else spell_id(hashlib.sha256(ascii(call_id).encode()).digest()[:9])


def _as_mapping(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """A model's malformed call comes back in every later turn, so refusing it would end the conversation."""
    try:
        parsed = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, Mapping) else {"arguments": arguments}


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call of a message becomes a turn of its own, followed by its result."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if len(message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while index < len(messages) and messages[index]["role"] == "tool":
            results.setdefault(messages[index].get("tool_call_id"), []).append(messages[index])
            index += 1
        for call in message["tool_calls"]:
            yield message | {"tool_calls": [call]}
            if matching := results.get(call.get("id")) or results.get(None):
                yield matching.pop(0)
            message = {key: value for key, value in message.items() if key not in REASONING_FIELDS} | {"content": ""}
        yield from (result for unmatched in results.values() for result in unmatched)


def _written(form: formats.ToolFormat, content: str, calls: list[dict[str, Any]]) -> str:
    """The message as the model would have written it, for a template that shows only content."""
    written = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if form.syntax == "xml":
            values = _as_mapping(arguments).items()
            texts = ((key, v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)) for key, v in values)
            arguments = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts)
        head = form.head.replace(formats.CALL_ID, _short_id(call.get("id", ""))).replace(formats.NAME, name)
        written.append(head + arguments + form.tail)
    start = (form.trigger if form.bare != "{" else "") + form.opening.replace(formats.MAYBE_SPACE, "")
    between = "; " if form.between is None else form.between
    return (content and content + form.gap) + start + between.join(written) + form.closing
