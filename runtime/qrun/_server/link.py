"""The server's end of its connection to the engine process."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import cast

from qrun._notes import NO_TOKEN, Notes, Prefill, Stats
from qrun._request import Finish, Logprobs, Request
from qrun._server.connections import read_buffer
from qrun._server.errors import ApiError
from qrun._server.metrics import Metrics, Timeline
from qrun._server.wire import Add, Cancel, Failed, Inbox, Message, Pause, Progress, Ready, frame

# A request's index in its job, its next token, why it ended if it did, and the token's Logprobs if it asked for them.
JobEvent = tuple[int, int, Finish | None, Logprobs | None]

MOST_UNREAD = 1 << 15  # tokens and log probabilities of one job, at about 100 bytes each
_NO_NOTES = Notes({}, {}, {})


class Job:
    """The sequences of one HTTP request. The engine sets them aside while more than MOST_UNREAD is unread."""

    def __init__(self, keys: list[int], send: Callable[[Message], None]) -> None:
        self.keys = keys
        self.prefills = [Prefill()] * len(keys)  # each is final by its request's first event
        self._send = send
        self._events: list[JobEvent] = []
        self._unread = 0
        self._reading = self._paused = False
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, event: JobEvent, size: int) -> None:
        self._events.append(event)
        self._unread += size
        if self._unread > MOST_UNREAD and not self._reading and not self._paused:
            self._paused = True
            self._send(Pause(self.keys, True))
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def take(self) -> list[JobEvent]:
        """Everything that came since the last call; at least one event."""
        while not self._events:
            if self._error:
                raise self._error
            self._news.clear()
            self._reading = True
            try:
                await self._news.wait()
            finally:
                self._reading = False
        if self._paused:
            self._paused = False
            self._send(Pause(self.keys, False))
        events, self._events, self._unread = self._events, [], 0
        return events


class EngineLink(asyncio.BufferedProtocol):
    def __init__(self, changed: Callable[[], None]) -> None:
        """`changed` is called when the engine becomes ready or is lost."""
        self.ready: Ready | None = None
        self.lost = False
        self.failure: str | None = None  # the engine's own account, if it could give one
        self.stats = Stats(0, 0, 0, 0, 0, 0.0, {})
        self.metrics = Metrics()
        self._changed = changed
        self._buffer = read_buffer()
        self._inbox = Inbox()
        self._keys = count()
        self._live: dict[int, tuple[Job, int, Timeline]] = {}

    @property
    def sequences(self) -> int:
        """Running or waiting."""
        return len(self._live)

    @contextmanager
    def run(self, requests: Sequence[Request], arrived: float | None = None) -> Iterator[Job]:
        """However the block ends, a disconnect included, its sequences are freed. `arrived` is by time.monotonic."""
        job, arrived = Job([next(self._keys) for _ in requests], self._send), arrived or time.monotonic()
        for index, (key, request) in enumerate(zip(job.keys, requests, strict=True)):
            self._live[key] = job, index, Timeline(arrived, len(request.prompt))
        self._send(Add(dict(zip(job.keys, requests, strict=True))))
        if self.lost:
            self._fail_all()
        try:
            yield job
        finally:
            for key in job.keys:
                self.cancel(key)

    def stop(self, key: int) -> None:
        """End a sequence whose reply is complete, as at a stop string."""
        self._end(key, "stop")

    def cancel(self, key: int) -> None:
        self._end(key, "abort")

    def abort(self, error: ApiError) -> None:
        for key, (job, *_) in list(self._live.items()):
            job.fail(error)
            self.cancel(key)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        for message in self._inbox.feed(self._buffer[:nbytes]):
            if isinstance(message, Progress):
                self._deliver(message)
            elif isinstance(message, Ready):
                self.ready = message
                self._changed()
            elif isinstance(message, Failed):
                self.failure = message.message

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._fail_all()
        self._changed()

    def _fail_all(self) -> None:
        self.abort(ApiError(500, self.failure or "The engine process ended.", code="engine_failed"))

    def _deliver(self, progress: Progress) -> None:
        live, metrics, now = self._live, self.metrics, progress.time
        prefills, all_logprobs, failures = progress.notes or _NO_NOTES
        self.stats = progress.stats or self.stats
        for key, token, finish in progress.events:
            if not (owner := live.get(key)):
                continue
            job, index, timeline = owner
            logprobs = all_logprobs[key].pop(0) if all_logprobs.get(key) else None
            size = 2 + len(logprobs.top) if logprobs else 1
            if prefill := prefills.get(key):
                job.prefills[index] = timeline.prefill = prefill
                metrics.prompt_tokens += timeline.prompt_tokens
                size += len(prefill.logprobs) * (1 + prefill.logprobs.width) if prefill.logprobs else 0
            if token != NO_TOKEN:
                metrics.add_token(timeline, now)
            if finish:
                del live[key]
                metrics.finish(timeline, "error" if finish == "not_finite" else finish)
            job.put((index, token, finish, logprobs), size)
        for key, cause in failures.items():
            if owner := live.pop(key, None):
                metrics.finish(owner[2], "error")
                owner[0].fail(ApiError(400, cause, code="grammar_failed"))
                for sibling in owner[0].keys:
                    self.cancel(sibling)

    def _end(self, key: int, reason: str) -> None:
        if owner := self._live.pop(key, None):
            self.metrics.finish(owner[2], reason)
            self._send(Cancel(key))

    def _send(self, message: Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
