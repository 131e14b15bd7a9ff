"""The server's end of its connection to the engine process."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import cast

from qrun._request import Event, Request
from qrun._server.errors import ApiError
from qrun._server.wire import Add, Cancel, Failed, Inbox, Message, Ready, frame


class Job:
    """The sequences of one HTTP request. A slow reader costs only their unread token ids."""

    def __init__(self, keys: list[int]) -> None:
        self.keys = keys
        self._events: list[Event] = []  # each with a prompt's index in place of its key
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def take(self) -> list[Event]:
        """Everything that came since the last call; at least one event."""
        while not self._events:
            if self._error:
                raise self._error
            self._news.clear()
            await self._news.wait()
        events, self._events = self._events, []
        return events


class EngineLink(asyncio.Protocol):
    def __init__(self, changed: Callable[[], None]) -> None:
        """`changed` is called when the engine becomes ready or is lost."""
        self.ready: Ready | None = None
        self.lost = False
        self.failure: str | None = None  # the engine's own account, if it could give one
        self._changed = changed
        self._inbox = Inbox()
        self._keys = count()
        self._live: dict[int, tuple[Job, int]] = {}

    @property
    def sequences(self) -> int:
        """Running or waiting."""
        return len(self._live)

    @contextmanager
    def run(self, requests: Sequence[Request]) -> Iterator[Job]:
        """However the block ends, a disconnect included, its sequences are freed."""
        job = Job([next(self._keys) for _ in requests])
        self._live |= {key: (job, index) for index, key in enumerate(job.keys)}
        self._send(Add(dict(zip(job.keys, requests, strict=True))))
        try:
            yield job
        finally:
            for key in job.keys:
                self.cancel(key)

    def cancel(self, key: int) -> None:
        if self._live.pop(key, None):
            self._send(Cancel(key))

    def abort(self, error: ApiError) -> None:
        for key, (job, _) in list(self._live.items()):
            job.fail(error)
            self.cancel(key)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._inbox.feed(data):
            if isinstance(message, list):
                for key, token, finish in message:
                    if owner := (self._live.pop(key, None) if finish else self._live.get(key)):
                        owner[0].put((owner[1], token, finish))
            elif isinstance(message, Ready):
                self.ready = message
                self._changed()
            elif isinstance(message, Failed):
                self.failure = message.message

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self.abort(ApiError(500, self.failure or "The engine process ended.", code="engine_failed"))
        self._changed()

    def _send(self, message: Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
