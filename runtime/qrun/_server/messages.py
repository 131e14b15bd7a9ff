"""Anthropic's /v1/messages."""

import json
import time
from typing import Any, NamedTuple

from qrun._options import BadValue, whole_number
from qrun._server import message_blocks
from qrun._server.answer import AnswerInParts, compact, quoted, spliced
from qrun._server.budget import Budget
from qrun._server.calls import (
    EFFORTS,
    Call,
    Generation,
    Model,
    counted_chat,
    finish_reading,
    other_limits,
    template_variables,
    token_limit,
)
from qrun._server.errors import ApiError
from qrun._server.fields import Fields, not_supported, unsupported_type
from qrun._text.chat import Chat, read_chat
from qrun._text.grammar import Constraint, read_constraint
from qrun._text.parser import Delta
from qrun._text.reply import stop_strings

PING_TOKENS = 32  # between pings while a block's text is held back
_OTHER_NAMES = other_limits("max_tokens") | {
    "stop": "stop_sequences",
    "instructions": "system",
    **dict.fromkeys(("response_format", "text"), "output_config.format"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Thinking(NamedTuple):
    on: bool | None = None  # None leaves it to the template
    hidden: bool = False
    budget: int | None = None


def read(fields: Fields, model: Model) -> "MessageAnswer":
    generation, max_tokens = Generation(fields, model, _read_stops(fields)), token_limit(fields, "max_tokens", least=0)
    if max_tokens is None:
        raise BadValue("max_tokens is required.", "max_tokens")
    conversation, thinking, eager = _read_conversation(fields, model)
    chat = read_chat(model.codec, **conversation, context=model.context, images=model.images)
    # As Anthropic does: its clients send a max_tokens that is more than many a model's whole context.
    request = generation.request(chat.prompt, "messages", None, max_tokens)._replace(grammar=chat.grammar)
    at_length = "max_tokens" if request.max_tokens == max_tokens else "model_context_window_exceeded"
    answer = MessageAnswer(generation.call([request], chat.images), chat, at_length, thinking.hidden, eager)
    if (reasoning := chat.expected.reasoning) and thinking.budget is not None and thinking.budget < request.max_tokens:
        answer.budget = Budget(thinking.budget, *chat.end_of_thought(reasoning))
    return answer


def count_tokens(fields: Fields, model: Model) -> dict[str, Any]:
    fields.drop("max_tokens")
    return {"input_tokens": len(counted_chat(model, _read_conversation(fields, model)[0]).prompt)}


def describe(model: Model, created: int) -> dict[str, Any]:
    date = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    names = {"id": model.name, "type": "model", "display_name": model.name}
    return names | {"created_at": date, "lifecycle": "active", "max_input_tokens": model.context}


def error_body(error: ApiError) -> dict[str, Any]:
    # Clients know this fault by its words, and shorten their history.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    details = {"type": kind, "message": start + str(error), "param": error.param, "code": error.code}
    return {"type": "error", "error": details}


def _read_conversation(fields: Fields, model: Model) -> tuple[dict[str, Any], _Thinking, set[str]]:
    """Arguments for read_chat, the options for thinking, and the tools whose input is not held back."""
    fields.known_as |= {".function.parameters": ".input_schema", ".function": ""}
    fields.refuse({"container": (), "mcp_servers": ([],), "compaction": (), "thread": (), "resumption": ()})
    fields.refuse({"parallel_tool_calls": (True,)})  # OpenAI's; here it is a part of tool_choice
    fields.drop("cache_control", "inference_geo", "speed", "diagnostics")
    for edit in fields.part("context_management").each("edits"):
        if not edit.need("type", str).startswith("clear_thinking") or edit.take("keep") not in ("all", {"type": "all"}):
            raise not_supported(edit.name, "context_management", "Edit the history in the client.")
    thinking, output = _read_thinking(fields), fields.part("output_config")
    messages, continues = message_blocks.read_messages(fields)
    tools, eager = _read_tools(fields)
    conversation = {
        "messages": messages,
        "continue_final_message": continues,
        "tools": tools,
        "constraint": _read_format(output, "format") or _read_format(fields, "output_format"),
        "variables": template_variables(fields, model, output.one_of("effort", None, *EFFORTS), thinking.on),
        **_read_tool_choice(fields),
    }
    finish_reading(fields, _OTHER_NAMES)
    return conversation, thinking, eager


def _read_thinking(fields: Fields) -> _Thinking:
    if "thinking" not in fields:
        return _Thinking()
    thinking, budget = fields.part("thinking"), None
    on = thinking.one_of("type", "enabled", "adaptive", "between_tools", "disabled") != "disabled"
    if on and "budget_tokens" in thinking:
        budget = whole_number(thinking.path("budget_tokens"), thinking.take("budget_tokens"), 0)
    return _Thinking(on, thinking.one_of("display", None, "summarized", "omitted") == "omitted", budget)


def _read_stops(fields: Fields) -> tuple[str, ...]:
    try:
        return stop_strings(fields.take("stop_sequences"))
    except BadValue as error:
        raise BadValue(str(error).replace("stop", "stop_sequences", 1), "stop_sequences") from None


def _read_tools(fields: Fields) -> tuple[list[dict[str, Any]], set[str]]:
    tools, eager = [], set()
    for tool in fields.each("tools"):
        if (kind := tool.take("type", default="custom")) != "custom":
            raise unsupported_type(tool, kind, "Only tools with their own input_schema work.")
        function = {"name": tool.need("name", str), "description": tool.take("description")}
        function |= {"parameters": tool.need("input_schema", dict), "strict": tool.take("strict")}
        if examples := tool.take("input_examples", list):
            shown = f"Examples of input: {json.dumps(examples, ensure_ascii=False)}"
            function["description"] = f"{function['description'] or ''}\n{shown}".lstrip()
        tools.append({"type": "function", "function": function})
        if tool.take("eager_input_streaming", bool):
            eager.add(function["name"])
    return tools, eager


def _read_tool_choice(fields: Fields) -> dict[str, Any]:
    if "tool_choice" not in fields:
        return {}
    choice = fields.part("tool_choice")
    chosen = choice.one_of("type", "auto", "any", "tool", "none").replace("any", "required")
    if chosen == "tool":
        chosen = {"type": "function", "function": {"name": choice.need("name", str)}}
    return {"tool_choice": chosen, "parallel_tool_calls": not choice.take("disable_parallel_tool_use", bool)}


def _read_format(holder: Fields, key: str) -> Constraint | None:
    if key not in holder:
        return None
    form = holder.part(key)
    wanted = {"type": form.one_of("type", "json_schema"), "json_schema": {"schema": form.need("schema", dict)}}
    try:
        constraint = read_constraint(wanted)
    except BadValue as error:
        raise BadValue(str(error).replace("response_format", form.name, 1), form.name) from None
    return constraint and constraint._replace(field=form.name)


class MessageAnswer(AnswerInParts):
    id_prefix = "msg_"

    def __init__(self, call: Call, chat: Chat, at_length: str, hides_thinking: bool, eager: set[str]) -> None:
        super().__init__(call, chat)
        self._at_length, self._hides_thinking, self._eager = at_length, hides_thinking, eager
        self._blocks: list[str] = []
        self._delta_start = ""  # empty while a block's text is held back

    def begin(self) -> str:
        return _event("message_start", message=self._message() | {"content": []})

    def open(self, part: Delta) -> str:
        block: dict[str, Any]
        if part.kind == "content":
            block, delta, held = {"type": "text", "text": ""}, '"text_delta","text"', False
        elif part.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
            delta, held = '"thinking_delta","thinking"', self._hides_thinking
        else:  # the SDKs raise on input that turns out not to be JSON, so it is sent once it is known
            block = {"type": "tool_use", "id": part.id, "name": part.text, "input": {}}
            delta, held = '"input_json_delta","partial_json"', part.text not in self._eager
        head = f'{{"type":"content_block_delta","index":{len(self._blocks)},"delta":{{"type":{delta}:'
        self._delta_start = "" if held else f"event: content_block_delta\ndata: {head}"
        return _event("content_block_start", index=len(self._blocks), content_block=block)

    def grow(self, text: str) -> str:
        if self._delta_start:
            return f"{self._delta_start}{quoted(text)}}}}}\n\n"
        return "" if self.reply.tokens % PING_TOKENS else _event("ping")

    def close(self, part: Delta, text: str, cut: bool) -> str:
        index, last = len(self._blocks), None
        if part.kind == "content":
            block = compact({"type": "text", "text": text})
        elif part.kind == "reasoning":
            signature = message_blocks.signature(text if self._hides_thinking else "")
            shown = "" if self._hides_thinking else text
            block = compact({"type": "thinking", "thinking": shown, "signature": signature})
            last = {"type": "signature_delta", "signature": signature}
        else:
            given = _as_input(text)
            block = spliced({"type": "tool_use", "id": part.id, "name": part.text}, input=given)
            last = None if self._delta_start else {"type": "input_json_delta", "partial_json": given}
        self._blocks.append(block)
        events = _event("content_block_delta", index=index, delta=last) if last else ""
        return events + _event("content_block_stop", index=index)

    def end(self) -> str:
        return _event("message_delta", delta=self._ending(), usage=self._usage()) + _event("message_stop")

    def fail(self, error: ApiError) -> str:
        return _event("error", error=error_body(error)["error"])

    def whole(self) -> str:
        return spliced(self._message(), content=f"[{','.join(self._blocks)}]")

    def _message(self) -> dict[str, Any]:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.call.model.name}
        return {**head, **self._ending(), "usage": self._usage()}

    def _ending(self) -> dict[str, str | None]:
        reply, reason = self.reply, None
        if reply.finish == "length":
            reason = self._at_length
        elif reply.finish:
            reason = "stop_sequence" if reply.stop else "tool_use" if reply.calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop}

    def _usage(self) -> dict[str, int]:
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,  # Anthropic counts them apart
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.completion_tokens,
        }


def _as_input(arguments: str) -> str:
    """An input must be an object. What was cut off or malformed is wrapped, so that no tool runs on a guess."""
    try:
        if isinstance(value := json.loads(arguments), dict):
            json.dumps(value, ensure_ascii=False).encode()  # strict parsers refuse half a surrogate pair
            return compact(value)
    except (ValueError, RecursionError):
        pass
    return compact({"INVALID_JSON": arguments})


def _event(kind: str, **values: Any) -> str:
    return f"event: {kind}\ndata: {compact({'type': kind, **values})}\n\n"
