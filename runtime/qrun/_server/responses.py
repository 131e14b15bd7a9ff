"""OpenAI's /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import time
from typing import Any

from qrun._options import BadValue
from qrun._server import response_items
from qrun._server.answer import AnswerInParts, compact, new_id, quoted, spliced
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
from qrun._server.fields import Fields, not_supported
from qrun._text.chat import Chat, read_chat
from qrun._text.grammar import read_constraint
from qrun._text.parser import Delta
from qrun._text.reply import stop_strings

_UNSUPPORTED = {"background": (False,), "truncation": ("disabled",), "context_management": ([],)}
_OTHER_NAMES = other_limits("max_output_tokens") | {
    "messages": "input",
    "system": "instructions",
    "stop_sequences": "stop",
    **dict.fromkeys(("response_format", "output_format"), "text.format"),
    "output_config": "text.format or reasoning.effort",
    "reasoning_effort": "reasoning.effort",
}
# A response repeats these, with these defaults.
_REPEATED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
_FIXED = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}
_EVENTS = {
    "content": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


def read(fields: Fields, model: Model) -> "ResponseAnswer":
    repeated = {name: fields.peek(name) if name in fields else usual for name, usual in _REPEATED.items()}
    generation = Generation(fields, model, stop_strings(fields.take("stop")))
    max_tokens = token_limit(fields, "max_output_tokens")
    if "message.output_text.logprobs" in fields.take("include", list, ()):
        raise not_supported("log probabilities in responses", "include", "Use /v1/chat/completions.")
    conversation, namespaced = _read_conversation(fields, model)
    try:
        settings = compact(repeated | _FIXED)
    except ValueError:
        raise BadValue("The request holds a NaN or an infinity, which JSON does not have.") from None
    chat = read_chat(model.codec, **conversation, context=model.context, images=model.images)
    request = generation.request(chat.prompt, "input", max_tokens)._replace(grammar=chat.grammar)
    return ResponseAnswer(generation.call([request], chat.images), chat, settings, namespaced)


def count_tokens(fields: Fields, model: Model) -> dict[str, Any]:
    fields.drop("max_output_tokens")
    chat = counted_chat(model, _read_conversation(fields, model)[0])
    return {"object": "response.input_tokens", "input_tokens": len(chat.prompt)}


def _read_conversation(fields: Fields, model: Model) -> tuple[dict[str, Any], dict[str, dict[str, str]]]:
    """Arguments for read_chat, and the tools that are in a namespace."""
    fields.known_as |= {"messages": "input", "response_format": "text.format", ".function": ""}
    for name in ("previous_response_id", "conversation", "prompt"):
        if name in fields:
            raise not_supported(name, name, "It stores nothing: send the whole conversation as input.")
    fields.refuse(_UNSUPPORTED)
    fields.drop("stream_options", "max_tool_calls", "client_metadata")  # max_tool_calls is for hosted tools
    reasoning, text = fields.part("reasoning"), fields.part("text")
    reasoning.refuse({"mode": ("standard",), "context": ("auto",)})
    reasoning.drop("summary", "generate_summary")  # the reasoning itself is given
    text.refuse({"verbosity": ("medium",)})
    form = text.take("format", dict)
    tools, namespaced = response_items.read_tools(fields)
    conversation = {
        "messages": response_items.read_input(fields),
        "tools": tools,
        "tool_choice": response_items.read_tool_choice(fields),
        "parallel_tool_calls": fields.take("parallel_tool_calls"),
        "constraint": read_constraint(form and {"type": form.get("type"), "json_schema": form}),
        "variables": template_variables(fields, model, reasoning.one_of("effort", None, *EFFORTS)),
    }
    finish_reading(fields, _OTHER_NAMES)
    return conversation, namespaced


class ResponseAnswer(AnswerInParts):
    id_prefix = "resp_"

    def __init__(self, call: Call, chat: Chat, settings: str, namespaced: dict[str, dict[str, str]]) -> None:
        """`settings` is a JSON object of what the response repeats."""
        super().__init__(call, chat)
        self._settings, self._namespaced = settings, namespaced
        self._output: list[dict[str, Any]] = []
        self._place: dict[str, Any] = {}  # of the open item's text
        self._delta_start = ""
        self._events = 0

    def begin(self) -> str:
        if not self.call.stream:
            return ""
        return self._news("created", "in_progress") + self._news("in_progress", "in_progress")

    def open(self, part: Delta) -> str:
        item_id, index = new_id({"content": "msg_", "reasoning": "rs_", "call": "fc_"}[part.kind]), len(self._output)
        self._place = {"item_id": item_id, "output_index": index} | (
            {} if part.kind == "call" else {"content_index": 0}
        )
        kind = f"{_EVENTS[part.kind]}.delta"
        fixed = {"type": kind, **self._place, **_no_logprobs(part)}
        self._delta_start = f'event: {kind}\ndata: {compact(fixed)[:-1]},"sequence_number":'
        events = self._event("response.output_item.added", output_index=index, item=self._item(part, None))
        if part.kind != "call":
            events += self._event("response.content_part.added", **self._place, part=_content(part, ""))
        return events

    def grow(self, text: str) -> str:
        self._events += 1
        return f'{self._delta_start}{self._events - 1},"delta":{quoted(text)}}}\n\n'

    def close(self, part: Delta, text: str, cut: bool) -> str:
        item = self._item(part, text) | {"status": "incomplete" if cut else "completed"}
        self._output.append(item)
        done = f"{_EVENTS[part.kind]}.done"
        if part.kind == "call":
            events = self._event(done, **self._place, name=item["name"], arguments=text)
        else:
            events = self._event(done, **self._place, text=text, **_no_logprobs(part))
            events += self._event("response.content_part.done", **self._place, part=_content(part, text))
        return events + self._event("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def end(self) -> str:
        return self._news(self._status(), self._status())

    def fail(self, error: ApiError) -> str:
        details = error.body()["error"]
        # The SDK raises only if the event has a member named error. Codex waits for response.failed.
        event = self._event("error", code=error.code, message=str(error), param=error.param, error=details)
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        return event + self._news("failed", "failed", {"code": code, "message": str(error)})

    def whole(self) -> str:
        return self._response(self._status())

    def _status(self) -> str:
        return "incomplete" if self.reply.finish == "length" else "completed"

    def _item(self, part: Delta, text: str | None) -> dict[str, Any]:
        item = {"id": self._place["item_id"], "status": "in_progress"}
        if part.kind == "call":
            named = self._namespaced.get(part.text, {"name": part.text})
            return item | {"type": "function_call", "call_id": part.id, **named, "arguments": text or ""}
        content = [] if text is None else [_content(part, text)]
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _response(self, status: str, error: dict[str, str] | None = None) -> str:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        response = {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self.call.model.name,
            "status": status,
            "error": error,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None if status == "in_progress" else usage,
        }
        return f"{compact(response)[:-1]},{self._settings[1:]}"

    def _news(self, name: str, status: str, error: dict[str, str] | None = None) -> str:
        self._events += 1
        head = {"type": f"response.{name}", "sequence_number": self._events - 1}
        return f"event: response.{name}\ndata: {spliced(head, response=self._response(status, error))}\n\n"

    def _event(self, kind: str, **values: Any) -> str:
        self._events += 1
        return f"event: {kind}\ndata: {compact({'type': kind, 'sequence_number': self._events - 1, **values})}\n\n"


def _content(part: Delta, text: str) -> dict[str, Any]:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _no_logprobs(part: Delta) -> dict[str, Any]:
    return {"logprobs": []} if part.kind == "content" else {}
