"""The engine process. It has an interpreter to itself, so HTTP and tokenizing never hold up the device."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from qrun._artifact import Artifact
from qrun._errors import RunError, ending_text
from qrun._options import Options
from qrun._server.wire import READ_SIZE, Failed, Inbox, Ready, frame

if TYPE_CHECKING:
    from qrun._guides import GuideMaker
    from qrun._ranks.team import Team
    from qrun._runner import Runner

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRAMMAR_POLL_MS = 1
_PREPARE_AFTER_MS = 3000  # once idle for so long, grammars are prepared: later that would stall running streams
_SWITCH_SECONDS = 1e-4  # how long a grammar's thread may keep the interpreter from a step, each time it asks


class Worker:
    """Forks, so it must be made before this process has threads or touches a GPU, with STOP_SIGNALS blocked."""

    def __init__(self, artifact: Artifact, options: Options, listener: socket.socket) -> None:
        self.connection, theirs = socket.socketpair()
        self._status: int | None = None
        sys.stdout.flush()
        server = os.getpid()
        self._pid = os.fork()
        if self._pid == 0:
            listener.close()
            self.connection.close()
            _live(artifact, options, theirs, server)
        theirs.close()

    def end(self, patience: float) -> str:
        """Hang up, which tells it to exit; kill it if it has not after `patience` seconds. Says how it ended."""
        self.connection.close()
        deadline = time.monotonic() + patience
        while self._status is None:
            if late := time.monotonic() >= deadline:
                os.kill(self._pid, signal.SIGKILL)
            pid, status = os.waitpid(self._pid, 0 if late else os.WNOHANG)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.005)
        return ending_text(self._status)


def _live(artifact: Artifact, options: Options, connection: socket.socket, server: int) -> NoReturn:
    def pass_on(number: int, _: object) -> None:
        if os.getppid() == server:
            os.kill(server, number)

    status = 1
    try:
        # The server decides when to stop, since it may have streams to finish.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, pass_on)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        from qrun._guides import GuideMaker
        from qrun._start import start
        from qrun._text.codec import Codec
        from qrun._text.matcher import Grammars

        codec = Codec(artifact)
        runner, _ = start(artifact, options)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # a full collection over the plan and the modules would take several steps' time
        with suppress(ConnectionError):
            run(runner, GuideMaker(Grammars(codec, runner.vocabulary)), connection)
        runner.device.close()
        status = 0
    except BaseException as error:
        expected = isinstance(error, RunError | OSError | MemoryError)
        if not expected:
            traceback.print_exc()
        with suppress(OSError):
            connection.sendall(
                frame(Failed(str(error) if expected and str(error) else f"The engine failed: {error!r}"))
            )
    finally:
        os._exit(status)


def run(runner: Runner, guides: GuideMaker, connection: socket.socket) -> None:
    """Step until the server hangs up. Requests are read between steps, and waited for only when idle."""
    from qrun._server.desk import Desk

    scheduler, inbox, desk = runner.scheduler, Inbox(), Desk(runner.scheduler, guides)
    description, sequences = runner.device.description, runner.limits.sequences
    sizes = runner.vocabulary, runner.context, sequences, runner.cache.describe(), runner.limits.image_tokens
    ready = Ready(description, runner.target, *sizes)
    connection.sendall(desk.report([]) + frame(ready))
    buffer = memoryview(bytearray(READ_SIZE))  # recv would allocate and shrink one each time, fragmenting the heap
    incoming = select.poll()
    incoming.register(connection, select.POLLIN)
    team: Team | None = getattr(runner.device, "team", None)
    for descriptor in team.ranks if team else ():  # a rank may die while there is no step to notice it
        incoming.register(descriptor, select.POLLRDHUP)
    while True:
        if guides:
            desk.add_guided()
        if not scheduler.busy:
            connection.sendall(desk.report([]))
            wait = _GRAMMAR_POLL_MS if guides else None if guides.prepared else _PREPARE_AFTER_MS
            if not incoming.poll(wait):
                if not guides.prepared:
                    guides.prepare()
                continue
        elif not incoming.poll(0):
            if report := desk.report(runner.advance()):
                connection.sendall(report)
            continue
        if team:
            team.check()
        if not (received := connection.recv_into(buffer)):
            runner.drop_all()
            return
        for message in inbox.feed(buffer[:received]):
            desk.receive(message)
