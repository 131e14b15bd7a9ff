"""A sequence's grammar, and the threads that compile it."""

from __future__ import annotations

import copy
from collections import deque
from functools import cached_property
from typing import TYPE_CHECKING

from qrun._options import BadValue
from qrun._request import Request

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from qrun._text.matcher import Grammars, Matcher

_THREADS = 2  # so that one slow grammar does not hold up the rest


class Guide:
    """Always has the mask for the next token. Making or advancing one may raise GrammarFailed."""

    def __init__(self, matcher: Matcher, min_tokens: int) -> None:
        self._matcher = matcher
        self._owed = min_tokens
        self.mask = matcher.mask(may_end=min_tokens <= 0)

    def advance(self, token: int, last: bool) -> bool:
        """Returns whether the token ends the reply."""
        ends = self._matcher.advance(token)
        self._owed -= 1
        if not ends and not last:
            self.mask = self._matcher.mask(may_end=self._owed <= 0)
        return ends

    def after(self, token: int) -> Guide | None:
        """A copy that has taken the token, unless the grammar forbids it or does not go on after it."""
        if not self.mask[token >> 5] >> (token & 31) & 1:
            return None
        twin = copy.copy(self)
        twin._matcher = self._matcher.copy()
        try:
            return None if twin.advance(token, last=False) else twin
        except BadValue:
            return None


class GuideMaker:
    def __init__(self, grammars: Grammars) -> None:
        self.prepared = False
        self._grammars = grammars
        self._making: dict[int, Future[Guide]] = {}
        self._done: deque[int] = deque()

    def __len__(self) -> int:
        return len(self._making)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_THREADS, "qrun-grammar")

    def prepare(self) -> None:
        """Do now what the first grammar would, since parts of it hold the interpreter's lock."""
        self.prepared = True
        self._threads.submit(self._grammars.prepare)

    def add(self, key: int, request: Request) -> None:
        self.prepared = True
        self._making[key] = future = self._threads.submit(self._make, request)
        future.add_done_callback(lambda _: self._done.append(key))

    def cancel(self, key: int) -> None:
        if future := self._making.pop(key, None):
            future.cancel()

    def take(self) -> dict[int, Guide | str]:
        """Those that are ready, or why they cannot be made."""
        made: dict[int, Guide | str] = {}
        while self._done:
            if future := self._making.pop(key := self._done.popleft(), None):
                if error := future.exception():
                    made[key] = str(error) if isinstance(error, BadValue) else f"The grammar failed: {error!r}"
                else:
                    made[key] = future.result()
        return made

    def _make(self, request: Request) -> Guide:
        return Guide(self._grammars.matcher(request.grammar or "", request.stop_ids), request.min_tokens)
