"""OpenAI's /v1/chat/completions."""

from typing import Any

from qrun._options import BadValue, whole_number
from qrun._request import MOST_LOGPROBS, Finish, Logprobs
from qrun._server.answer import compact, quoted, spliced
from qrun._server.calls import EFFORTS, Call, Model, finish_reading, template_variables, token_limit
from qrun._server.choices import OTHER_NAMES, Choices, read_generation, read_structure, read_usage_options
from qrun._server.fields import Fields
from qrun._server.logprobs import chat_entry
from qrun._text.chat import Chat, read_chat
from qrun._text.parser import Delta
from qrun._text.reply import ChatReply

_AS_THEY_ARE = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls"),
    *("add_generation_prompt", "continue_final_message"),
)


def read_conversation(fields: Fields, model: Model) -> dict[str, Any]:
    """Arguments for read_chat."""
    variables = template_variables(fields, model, fields.one_of("reasoning_effort", None, *EFFORTS))
    if documents := fields.take("documents", list):
        variables["documents"] = documents
    return {name: fields.take(name) for name in _AS_THEY_ARE} | {"variables": variables}


def read(fields: Fields, model: Model) -> "ChatAnswer":
    generation, usage = read_generation(fields, model), read_usage_options(fields)
    max_tokens = token_limit(fields, "max_completion_tokens", "max_tokens")
    top = whole_number("top_logprobs", fields.take("top_logprobs", default=0), 0, MOST_LOGPROBS)
    logprobs = top if fields.take("logprobs", bool) else None
    if top and logprobs is None:
        raise BadValue("top_logprobs needs logprobs to be true.", "top_logprobs")
    conversation, constraint = read_conversation(fields, model), read_structure(fields)
    finish_reading(fields, OTHER_NAMES | {"prompt": "messages, or /v1/completions"})
    chat = read_chat(model.codec, **conversation, constraint=constraint, context=model.context, images=model.images)
    request = generation.request(chat.prompt, "messages", max_tokens)._replace(logprobs=logprobs, grammar=chat.grammar)
    return ChatAnswer(generation.call([request], chat.images), chat, usage)


class ChatAnswer(Choices):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    replies: list[ChatReply]

    def __init__(self, call: Call, chat: Chat, usage: tuple[bool, bool]) -> None:
        super().__init__(call, [chat.reply(call.stops) for _ in call.requests], usage)
        self._logprobs: list[list[str]] = [[] for _ in call.requests]
        self._reasons = chat.expected.reasoning is not None
        # For a token whose text is held back. Some clients take any content to end the reasoning or the call.
        self._nothing = "" if self._reasons or chat.expected.form else '"content":""'

    def add(self, index: int, token: int, finish: Finish | None, logprobs: Logprobs | None) -> str:
        reply = self.replies[index]
        deltas = reply.add(token, finish)
        entry = logprobs and chat_entry(self.call.model.codec.pieces, token, logprobs)
        if not self.call.stream:
            if entry:
                self._logprobs[index].append(entry)
            return ""
        members = _members(deltas[0]) if deltas else self._nothing
        if reply.tokens == 1:
            members = f'"role":"assistant",{members}'.removesuffix(",")
        chunks = self.chunk(index, f'"delta":{{{members}}}', _listed(entry) if entry else "null")
        for delta in deltas[1:]:
            chunks += self.chunk(index, f'"delta":{{{_members(delta)}}}')
        if reply.finish:
            chunks += self.chunk(index, '"delta":{}', finish=_finish_reason(reply))
        return chunks

    def usage(self) -> dict[str, Any]:
        details = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in self.replies)}
        return super().usage() | ({"completion_tokens_details": details} if self._reasons else {})

    def whole(self) -> str:
        return self.with_choices(
            [
                spliced(
                    {"index": index, "message": _message(reply), "finish_reason": _finish_reason(reply)},
                    logprobs=_listed(",".join(entries)) if entries else "null",
                )
                for index, (reply, entries) in enumerate(zip(self.replies, self._logprobs, strict=True))
            ]
        )


def _members(delta: Delta) -> str:
    text = quoted(delta.text)
    if delta.kind == "content":
        return f'"content":{text}'
    if delta.kind == "reasoning":
        return f'"reasoning_content":{text},"reasoning":{text}'
    if delta.kind == "arguments":
        return f'"tool_calls":[{{"index":{delta.index},"function":{{"arguments":{text}}}}}]'
    return f'"tool_calls":[{compact({"index": delta.index} | _tool_call(delta.id, delta.text, ""))}]'


def _message(reply: ChatReply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reasoning := reply.reasoning:
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := reply.calls:
        message |= {"content": reply.content or None, "tool_calls": [_tool_call(*call) for call in calls]}
    return message


def _tool_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _finish_reason(reply: ChatReply) -> str | None:
    return "tool_calls" if reply.finish == "stop" and reply.calls else reply.finish


def _listed(entries: str) -> str:
    return f'{{"content":[{entries}],"refusal":null}}'
