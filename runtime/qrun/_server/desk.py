"""The engine's end of its connection to the server: messages into the scheduler, and reports out of it."""

import time
from dataclasses import dataclass

from qrun._guides import GuideMaker
from qrun._request import Event, Request
from qrun._scheduler import Scheduler
from qrun._server.wire import Add, Cancel, Message, Pause, Progress, frame

_STATS_SECONDS = 0.1  # between reports of the cache's use, while no sequence starts or ends


@dataclass
class _Compiling:
    request: Request
    arrived: float
    paused: bool = False


class Desk:
    def __init__(self, scheduler: Scheduler, guides: GuideMaker) -> None:
        self._scheduler = scheduler
        self._guides = guides
        self._compiling: dict[int, _Compiling] = {}
        self._counts: tuple[int, int, int] | None = None  # as last reported
        self._stats_due = 0.0

    def receive(self, message: Message) -> None:
        scheduler = self._scheduler
        self._counts = None
        if isinstance(message, Add):
            for key, request in message.requests.items():
                if request.grammar is None or not request.max_tokens:
                    scheduler.add(key, request)
                else:
                    self._compiling[key] = _Compiling(request, time.monotonic())
                    self._guides.add(key, request)
        elif isinstance(message, Cancel):
            self._compiling.pop(message.key, None)
            self._guides.cancel(message.key)
            scheduler.cancel(message.key)
        elif isinstance(message, Pause):
            for key in reversed(message.keys):  # each resumes at the head of the queue
                if key in self._compiling:
                    self._compiling[key].paused = message.paused
                elif message.paused:
                    scheduler.pause(key)
                else:
                    scheduler.resume(key)

    def add_guided(self) -> None:
        """Pass on the requests whose grammars are ready."""
        for key, guide in self._guides.take().items():
            waited = self._compiling.pop(key)
            if isinstance(guide, str):
                self._scheduler.notes.failures[key] = guide
                continue
            self._scheduler.add(key, waited.request, guide, waited.arrived)
            if waited.paused:
                self._scheduler.pause(key)

    def report(self, events: list[Event]) -> bytes:
        """A frame for the server, or nothing if there is no news."""
        scheduler, now, stats = self._scheduler, time.monotonic(), None
        counts = scheduler.running, scheduler.waiting, len(self._compiling)
        if counts != self._counts or now >= self._stats_due:
            self._counts, self._stats_due = counts, now + _STATS_SECONDS
            stats = scheduler.stats()._replace(waiting=counts[1] + counts[2])
        notes = scheduler.take_notes()
        return frame(Progress(now, events, notes, stats)) if events or notes or stats else b""
