"""Put the engine's tokens into the shapes of OpenAI's API, streamed or whole."""

import json
import os
import time
from typing import Any

from qrun._request import NOT_FINITE_MESSAGE, Finish
from qrun._server.calls import Call
from qrun._server.errors import ApiError
from qrun._text.codec import Codec
from qrun._text.reply import Reply

DONE = "data: [DONE]\n\n"
_compact = json.JSONEncoder(separators=(",", ":")).encode


def server_event(payload: dict[str, Any]) -> str:
    return f"data: {_compact(payload)}\n\n"


class Answer:
    def __init__(self, call: Call, codec: Codec, model: str) -> None:
        self.replies = [Reply(codec, () if call.chat else each.prompt, call.stops) for each in call.requests]
        self.unfinished = len(self.replies)
        self.first_token_time: float | None = None
        self._call = call
        self._texts: list[list[str]] = [[] for _ in self.replies]
        chat_object = "chat.completion.chunk" if call.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": ("chatcmpl-" if call.chat else "cmpl-") + os.urandom(12).hex(),
            "object": chat_object if call.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        # All of a chunk but its choice is the same for every token.
        fixed = self._head | ({"usage": None} if call.include_usage else {})
        self._chunk_start = f'data: {_compact(fixed)[:-1]},"choices":['

    def add(self, index: int, token: int, finish: Finish | None) -> str:
        """Take a prompt's next token. When streaming, returns its chunk, even if it brings no text yet."""
        reply = self.replies[index]
        if reply.finish:  # the engine ran on past a stop string
            return ""
        if finish == "not_finite":
            raise ApiError(500, NOT_FINITE_MESSAGE, code="logits_not_finite")
        self.first_token_time = self.first_token_time or time.monotonic()
        text = reply.add(token, finish)
        self.unfinished -= reply.finish is not None
        if not self._call.stream:
            self._texts[index].append(text)
            return ""
        if not self._call.chat:
            return self._chunk(index, {"text": text}, reply.finish)
        delta = {"role": "assistant", "content": text} if reply.tokens == 1 else {"content": text}
        last = self._chunk(index, {"delta": {}}, reply.finish) if reply.finish else ""
        return self._chunk(index, {"delta": delta}, None) + last

    def usage(self) -> dict[str, int]:
        prompt = sum(len(request.prompt) for request in self._call.requests)
        completion = sum(reply.tokens for reply in self.replies)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def end_of_stream(self) -> str:
        usage = server_event(self._head | {"choices": [], "usage": self.usage()})
        return (usage if self._call.include_usage else "") + DONE

    def whole(self) -> dict[str, Any]:
        choices = []
        for index, (reply, pieces) in enumerate(zip(self.replies, self._texts, strict=True)):
            text = "".join(pieces)
            content = {"message": {"role": "assistant", "content": text}} if self._call.chat else {"text": text}
            choices.append(_choice(index, content, reply.finish))
        return self._head | {"choices": choices, "usage": self.usage()}

    def _chunk(self, index: int, content: dict[str, Any], finish: Finish | None) -> str:
        return f"{self._chunk_start}{_compact(_choice(index, content, finish))}]}}\n\n"


def _choice(index: int, content: dict[str, Any], finish: Finish | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish}
