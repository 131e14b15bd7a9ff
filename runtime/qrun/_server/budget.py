"""A limit on a reply's reasoning. The engine knows nothing of it, so steps overlap as for any other request."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from qrun._request import Request
from qrun._server.link import Job, JobEvent
from qrun._text.reply import ChatReply


class Budget(NamedTuple):
    tokens: int
    closing: list[int]  # ends the reasoning
    grammar: str | None  # for what follows that


class BudgetedJob:
    """Stands for the job of one reply. Once the budget is spent, another carries on from the closing tokens."""

    def __init__(
        self, job: Job, request: Request, reply: ChatReply, budget: Budget, replace: Callable[[Job, Request], Job]
    ) -> None:
        self._job, self._request, self._reply, self._budget, self._replace = job, request, reply, budget, replace
        self._tokens: list[int] = []
        self._cut = False

    @property
    def keys(self) -> list[int]:
        return self._job.keys

    async def take(self) -> Iterator[JobEvent]:
        """The reply must be given each token before the next is drawn."""
        events = await self._job.take()
        return iter(events) if self._cut else self._within_budget(events)

    def _within_budget(self, events: list[JobEvent]) -> Iterator[JobEvent]:
        reply, request, (most, closing, grammar) = self._reply, self._request, self._budget
        for event in events:
            yield event
            self._tokens.append(event[1])
            used = len(self._tokens) + len(closing)
            if reply.reasoning_tokens >= most and reply.may_close_thought and used < request.max_tokens:
                self._cut = True
                rest = request._replace(
                    prompt=request.prompt + self._tokens + closing,
                    max_tokens=request.max_tokens - used,
                    min_tokens=max(request.min_tokens - used, 0),
                    grammar=grammar,
                )
                self._job = self._replace(self._job, rest)
                yield from ((0, token, None, None) for token in closing)
                return  # the engine's later tokens followed another text
