"""The leader's hold on its ranks: it sends them commands, and ends them all when one fails."""

import select
import socket
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NoReturn

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._ranks import placement, wire
from qrun._ranks.placement import Member


class Team:
    def __init__(self, artifact: Artifact, device: str | None) -> None:
        self.members: list[Member] = []
        self.end = weakref.finalize(self, _end, self.members)
        self._failure = "The ranks have been ended."
        try:
            placement.gather(artifact, device, self.members)
        except BaseException:
            self.end()
            raise
        self.ranks = {member.connection.fileno(): rank for rank, member in enumerate(self.members)}  # by descriptor
        self._incoming = select.poll()
        for member in self.members:
            member.connection.settimeout(wire.SILENCE_SECONDS)
            self._incoming.register(member.connection, select.POLLIN)

    def send(self, rank: int, framed: bytes) -> None:
        if not self.end.alive:
            raise RunError(self._failure)
        try:
            self.members[rank].connection.sendall(framed)
        except TimeoutError:
            self._silent(rank)
        except OSError:
            while True:  # it may have said why
                self._receive(rank)

    def ask(self, commands: dict[int, object]) -> list[Any]:
        """Each of these ranks' answers."""
        for rank, command in commands.items():
            self.send(rank, wire.frame(command))
        answers = self._answers(commands)
        return [answers[rank] for rank in commands]

    def check(self) -> None:
        """Raise RunError if a rank has gone. No answer may be due."""
        while events := self._incoming.poll(0):
            self._receive(self.ranks[events[0][0]])

    def _answers(self, ranks: Collection[int]) -> dict[int, Any]:
        answers, silences, before = {}, dict.fromkeys(ranks, 0.0), time.monotonic()
        while silences:
            events = self._incoming.poll(1000 * wire.BEAT_SECONDS)
            now = time.monotonic()
            waited, before = min(now - before, 2 * wire.BEAT_SECONDS), now  # more means that this process was stopped
            silences = {rank: seconds + waited for rank, seconds in silences.items()}
            for rank in (self.ranks[descriptor] for descriptor, _ in events):
                if not isinstance(message := self._receive(rank), wire.Busy):
                    answers[rank] = message
                    del silences[rank]
                elif rank in silences:
                    silences[rank] = 0
            for rank in (rank for rank, seconds in silences.items() if seconds > wire.SILENCE_SECONDS):
                self._silent(rank)
        return answers

    def _receive(self, rank: int) -> Any:
        member = self.members[rank]
        try:
            message = wire.receive(member.connection)
        except TimeoutError:
            self._silent(rank)
        except OSError:
            ending = member.process and member.process.ending(patience=2)
            self._fail(rank, f"{ending or 'hung up'}, so all the ranks were ended.")
        if isinstance(message, wire.Failed):
            self._fail(rank, f"failed: {message.message}")
        return message

    def _silent(self, rank: int) -> NoReturn:
        self._fail(rank, f"has not answered for {wire.SILENCE_SECONDS} s, so all the ranks were ended.")

    def _fail(self, rank: int, how: str) -> NoReturn:
        self._failure = f"Rank {rank} ({self.members[rank].where}) {how}"
        self.end()
        raise RunError(self._failure)


def _end(members: list[Member]) -> None:
    """A rank has nothing to save, and one that waits in a collective would never leave it."""
    processes = [member.process for member in members if member.process]
    for process in processes:
        process.kill()
    for member in members:
        with member.connection, suppress(OSError):
            member.connection.shutdown(socket.SHUT_RDWR)
    for process in processes:
        process.end()
