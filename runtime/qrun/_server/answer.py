"""What every API's answer has in common. Each API writes its own JSON, as text where that is done for each token."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar

from qrun._notes import NO_TOKEN, Prefill
from qrun._request import Finish, Logprobs
from qrun._server.budget import Budget
from qrun._server.calls import Call
from qrun._server.errors import ApiError
from qrun._text.chat import Chat
from qrun._text.parser import Delta
from qrun._text.reply import ChatReply, Reply

__all__ = ["Answer", "AnswerInParts", "compact", "new_id", "quoted", "spliced"]

compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def spliced(values: Mapping[str, Any], **written: str) -> str:
    """An object of `values`, and then of members that are JSON already."""
    return compact(values)[:-1] + "".join(f',"{name}":{text}' for name, text in written.items()) + "}"


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


class Answer(ABC):
    id_prefix: ClassVar[str]

    def __init__(self, call: Call, replies: Sequence[Reply | ChatReply]) -> None:
        self.call = call
        self.replies = replies
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.prompt_tokens = sum(len(request.prompt) for request in call.requests[:: call.n])
        # Whoever runs the call keeps these.
        self.completion_tokens = 0
        self.prefills: Sequence[Prefill] = ()

    @property
    def cached_tokens(self) -> int:
        """A prompt's later choices find it cached by the first, which saved the client nothing."""
        return sum(prefill.cached_tokens for prefill in self.prefills[:: self.call.n])

    @abstractmethod
    def add(self, index: int, token: int, finish: Finish | None, logprobs: Logprobs | None) -> str:
        """Give a reply its next token. In a stream, returns the events for it."""

    @abstractmethod
    def end(self) -> str:
        """A stream's last events."""

    @abstractmethod
    def fail(self, error: ApiError) -> str:
        """Those that end it after a fault."""

    @abstractmethod
    def whole(self) -> str:
        """The body, if there is no stream."""


class AnswerInParts(Answer):
    """One reply as a list of reasoning, text and calls, each of which opens, grows and closes in turn."""

    budget: Budget | None = None

    def __init__(self, call: Call, chat: Chat) -> None:
        self.reply = chat.reply(call.stops)
        super().__init__(call, [self.reply])
        self._part: Delta | None = None  # the first of the open part
        self._pieces: list[str] = []

    def add(self, index: int, token: int, finish: Finish | None, logprobs: Logprobs | None) -> str:
        reply = self.reply
        events = "" if reply.tokens else self.begin()
        if token == NO_TOKEN:
            reply.finish = finish
            return events
        for delta in reply.add(token, finish):
            if not self._part or delta.kind not in (self._part.kind, "arguments") or delta.kind == "call":
                events += self._close(False) + self.open(delta)
                self._part = delta
            if delta.kind != "call":
                self._pieces.append(delta.text)
                events += self.grow(delta.text)
        if reply.finish:
            if not self._part:  # clients index the first part without looking
                self._part = Delta("content", "")
                events += self.open(self._part)
            events += self._close(reply.finish == "length")
        return events

    def _close(self, cut: bool) -> str:
        text, self._pieces = "".join(self._pieces), []
        return self.close(self._part, text, cut) if self._part else ""

    @abstractmethod
    def begin(self) -> str: ...

    @abstractmethod
    def open(self, part: Delta) -> str: ...

    @abstractmethod
    def grow(self, text: str) -> str: ...

    @abstractmethod
    def close(self, part: Delta, text: str, cut: bool) -> str:
        """`text` is all of the part's, or a call's arguments."""
