"""What a parser makes of a reply: deltas as they come, and the whole so far."""

import os
import re
import string
from collections.abc import Set
from typing import Literal, NamedTuple

from qrun._text.formats import SHORT_ID

IS_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{SHORT_ID}}}").fullmatch
Kind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    kind: Kind
    text: str  # for a call, the function's name
    index: int = 0  # type: ignore[assignment]  # of the call
    id: str = ""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless the model was cut off or got it wrong


def spell_id(entropy: bytes) -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(alphabet[byte % len(alphabet)] for byte in entropy)


class Output:
    def __init__(self, short_ids: bool, used_ids: Set[str]) -> None:
        self.reasoning: list[str] = []
        self.content: list[str] = []
        self.calls: list[tuple[str, str, list[str]]] = []
        self._fresh: list[Delta] = []
        self._short_ids = short_ids
        self._used_ids = set(used_ids)

    def think(self, text: str) -> None:
        self._add("reasoning", self.reasoning, text)

    def say(self, text: str) -> None:
        self._add("content", self.content, text)

    def call(self, name: str, own_id: str = "") -> None:
        """The model's own id is kept if it is new, so that the replayed call has the same tokens."""
        if not IS_SHORT_ID(own_id) or own_id in self._used_ids:
            own_id = spell_id(os.urandom(SHORT_ID)) if self._short_ids else "call_" + spell_id(os.urandom(24))
        self._used_ids.add(own_id)
        self._fresh.append(Delta("call", name, len(self.calls), own_id))
        self.calls.append((own_id, name, []))

    def argue(self, text: str) -> None:
        self._add("arguments", self.calls[-1][2], text, len(self.calls) - 1)

    def whole_calls(self) -> list[ToolCall]:
        return [ToolCall(call_id, name, "".join(pieces)) for call_id, name, pieces in self.calls]

    def take(self) -> list[Delta]:
        fresh, self._fresh = self._fresh, []
        return fresh

    def _add(self, kind: Kind, whole: list[str], text: str, index: int = 0) -> None:
        if text:
            whole.append(text)
            if self._fresh and self._fresh[-1].kind == kind:
                text = self._fresh.pop().text + text
            self._fresh.append(Delta(kind, text, index))
