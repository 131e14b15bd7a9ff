"""The engine process. It has an interpreter to itself, so HTTP and tokenizing never hold up the device."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._options import Options
from qrun._server.wire import READ_SIZE, Add, Cancel, Failed, Inbox, Progress, Ready, frame

if TYPE_CHECKING:
    from qrun._runner import Runner

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
        if self._status < 0:
            return f"was ended by signal {-self._status} ({signal.strsignal(-self._status)})"
        return f"exited with status {self._status}"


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
        from qrun._start import start

        runner, _ = start(artifact, options)
        gc.freeze()  # a full collection over the plan and the modules would take several steps' time
        with suppress(ConnectionError):
            run(runner, connection)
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


def run(runner: Runner, connection: socket.socket) -> None:
    """Step until the server hangs up. Requests are read between steps, and waited for only when idle."""
    scheduler, inbox = runner.scheduler, Inbox()
    description, sequences = runner.device.description, runner.limits.sequences
    ready = Ready(description, runner.target, runner.vocabulary, runner.context, sequences, runner.cache.describe())
    connection.sendall(frame(ready))
    while True:
        try:
            received = connection.recv(READ_SIZE, socket.MSG_DONTWAIT if scheduler.busy else 0)
        except BlockingIOError:
            if events := runner.advance():
                connection.sendall(frame(Progress(time.monotonic(), events, None, None)))
            continue
        if not received:
            runner.drop_all()
            return
        for message in inbox.feed(received):
            if isinstance(message, Add):
                for key, request in message.requests.items():
                    scheduler.add(key, request)
            elif isinstance(message, Cancel):
                scheduler.cancel(message.key)
