"""Run a call of any API on the engine, and send its answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from aiohttp import web

from qrun._notes import NO_TOKEN
from qrun._request import NOT_FINITE_MESSAGE, Request
from qrun._server.answer import Answer, AnswerInParts
from qrun._server.budget import BudgetedJob
from qrun._server.errors import ApiError
from qrun._server.link import EngineLink, Job
from qrun._server.logprobs import MOST_KEPT

STALL_SECONDS = 300  # that one write may wait for its reader
_NEVER_WAITS = 16 << 10  # asyncio's low-water mark
_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@dataclass
class Record:
    """What the log says of a request."""

    started: float
    status: int = 499  # stays so if the client hangs up
    answer: Answer | None = None
    first_token: float | None = None
    remark: str = ""

    def __str__(self) -> str:
        parts = [f"{self.status} {time.monotonic() - self.started:.3f}s"]
        if answer := self.answer:
            parts += [answer.id, f"prompt={answer.prompt_tokens} completion={answer.completion_tokens}"]
            parts.append(f"cached={answer.cached_tokens}")
            if self.first_token:
                parts.append(f"first_token={self.first_token - self.started:.3f}s")
            parts.append("finish=" + ",".join(sorted({reply.finish or "cancelled" for reply in answer.replies})))
        return " ".join([*parts, self.remark]).rstrip()


async def run(
    link: EngineLink, answer: Answer, request: web.BaseRequest, headers: dict[str, str], record: Record
) -> web.StreamResponse:
    with link.run(answer.call.requests, arrived=record.started) as job, ExitStack() as later_jobs:
        record.answer, answer.prefills = answer, job.prefills
        feed = _Feed(link, _with_budget(link, job, answer, later_jobs), answer)
        events = await feed.next()  # until a token exists, a fault can still be a status
        record.first_token = time.monotonic()
        if answer.call.stream:
            response = web.StreamResponse(headers=headers | _STREAM)
            await response.prepare(request)
            try:
                while feed.unfinished:
                    if events:
                        await _write(request, response.write, events)
                    events = await feed.next()
                status, events = 200, events + answer.end()
            except ApiError as error:
                status, record.remark, events = error.status, f"{str(error)!r:.300}", answer.fail(error)
        else:
            while feed.unfinished:
                await feed.next()
            status, events = 200, answer.whole()
            response = web.StreamResponse(headers=headers | {"Content-Type": "application/json; charset=utf-8"})
            response.content_length = len(events)  # it is ASCII
            await response.prepare(request)
    await _write(request, response.write_eof, events)
    record.status = status
    return response


def _with_budget(link: EngineLink, job: Job, answer: Answer, later_jobs: ExitStack) -> Job | BudgetedJob:
    if not isinstance(answer, AnswerInParts) or not answer.budget:
        return job

    def replace(spent: Job, request: Request) -> Job:
        link.stop(spent.keys[0])
        return later_jobs.enter_context(link.run([request]))

    return BudgetedJob(job, answer.call.requests[0], answer.reply, answer.budget, replace)


async def _write(request: web.BaseRequest, write: Callable[[bytes], Awaitable[None]], text: str) -> None:
    transport = request.transport
    if transport is None or transport.get_write_buffer_size() + len(text) < _NEVER_WAITS:  # spare it the timer
        await write(text.encode())
        return
    try:
        async with asyncio.timeout(STALL_SECONDS):
            await write(text.encode())
    except TimeoutError:
        transport.abort()
        raise ConnectionResetError from None


class _Feed:
    """Gives the engine's tokens to an answer."""

    def __init__(self, link: EngineLink, job: Job | BudgetedJob, answer: Answer) -> None:
        self.unfinished = len(answer.replies)
        self._link, self._job, self._answer = link, job, answer
        self._fault: ApiError | None = None
        self._kept = 0

    async def next(self) -> str:
        """The events for all that has come, which is at least one token."""
        if self._fault:
            raise self._fault
        answer, events = self._answer, ""
        for index, token, finish, logprobs in await self._job.take():
            reply = answer.replies[index]
            if reply.finish:  # the engine ran on past a stop string
                continue
            if finish == "not_finite":
                self._fault = ApiError(500, NOT_FINITE_MESSAGE, code="logits_not_finite")
                if events:  # the tokens that came with it go out first
                    break
                raise self._fault
            if logprobs and not answer.call.stream:
                self._keep(1 + len(logprobs.top))
            scored = not reply.tokens and answer.prefills[index].logprobs
            answer.completion_tokens += token != NO_TOKEN
            events += answer.add(index, token, finish, logprobs)
            if reply.finish:
                self.unfinished -= 1
                self._link.stop(self._job.keys[index])
            if scored:  # that was a whole prompt's work, so let other streams go on
                await asyncio.sleep(0)
        return events

    def _keep(self, count: int) -> None:
        self._kept += count
        if self._kept > MOST_KEPT:
            message = f"The answer has over {MOST_KEPT:,} log probabilities. Stream it, or ask for fewer."
            raise ApiError(400, message, "logprobs")
