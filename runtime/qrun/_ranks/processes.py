"""Start a rank's process, and end it. It also ends itself, when its leader hangs up or its parent is gone."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from qrun._artifact import WHEEL
from qrun._errors import RunError, ending_text
from qrun._ranks import wire

KEY_VARIABLE = "QRUN_RANK_KEY"
# A new interpreter, because a fork could not use a GPU that this one has seen. It imports the same qrun.
# Ctrl-C is for the leader to deal with.
_MAIN = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:0] = sys.argv[3:]; "
    "from qrun._ranks.member import main; main(*map(int, sys.argv[1:3]))"
)


class Process:
    def __init__(self, given: socket.socket, environment: dict[str, str]) -> None:
        """`given` is its end of a connection to the leader, or a listener for one. It is closed here."""
        paths = [*map(str, filter(None, sys.path))]
        paths[:0] = [_home()] * (_home() not in paths)
        with given:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _MAIN, str(given.fileno()), str(os.getpid()), *paths],
                stdin=subprocess.DEVNULL,
                stdout=2,  # NCCL prints there
                pass_fds=[given.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"} | environment,
            )
        self.pid = self._process.pid

    def ending(self, patience: float) -> str | None:
        """How it ended, if it does so in time."""
        try:
            return ending_text(self._process.wait(patience))
        except subprocess.TimeoutExpired:
            return None

    def kill(self) -> None:
        self._process.kill()

    def end(self) -> None:
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # a driver that has failed can keep a process for ever
            self._process.wait(10)


class Listening(Process):
    """A rank that waits for a leader on another host."""

    def __init__(self, host: str, key: str) -> None:
        try:
            listener = wire.listen(host)
        except OSError as error:
            raise RunError(f"A rank cannot listen on {host}: {error}.") from None
        self.address = f"{host}:{listener.getsockname()[1]}"
        super().__init__(listener, {KEY_VARIABLE: key})


def listening(host: str, key: str) -> Listening:
    if not (host and key):
        raise RunError("A rank that listens needs an address and a key.")
    return Listening(host, key)


def _home() -> str:
    """The folder or wheel that this qrun came from."""
    if artifact := getattr(__spec__.loader, "artifact", None):  # under `python ARTIFACT`
        return os.path.join(artifact, WHEEL)
    return str(Path(__file__).parents[2])
