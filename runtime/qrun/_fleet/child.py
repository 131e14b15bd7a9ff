"""A replica's server: the ordinary one, in a process of its own, on a socket that the replica has opened."""

import ctypes
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping

from qrun._artifact import Artifact
from qrun._errors import RunError
from qrun._fleet.loopback import ADDRESS
from qrun._fleet.spec import Spec
from qrun._server.start import listen, serve

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 5


class Child:
    def __init__(self, spec: Spec, environment: Mapping[str, str]) -> None:
        """The server dies with the thread that calls this. Requests wait until it has passed its self-test."""
        self._said = ""
        with listen(ADDRESS, 0) as listener:
            self.url = f"http://{ADDRESS}:{listener.getsockname()[1]}"
            # The event loop's own way would fork, which is not safe beside Ray's threads.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **environment},
            )
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps((spec, listener.fileno(), os.getpid())))  # argv would show the key
            self._process.stdin.flush()

    def last_words(self) -> str:
        """Why it has ended, once it no longer answers."""
        try:
            self._said = self._said or self._process.communicate(timeout=_STOP_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return "The server does not answer."
        self._said = self._said.strip() or f"The server ended with status {self._process.returncode}."
        return self._said

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()


def _without_address(record: logging.LogRecord) -> bool:
    """The address for clients is the fleet's."""
    record.msg = str(record.msg).partition("\nServing on ")[0]
    return True


def _main() -> None:
    spec, descriptor, parent = pickle.load(sys.stdin.buffer)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that
        return
    log = logging.getLogger("qrun")
    log.addHandler(logging.StreamHandler())
    log.addFilter(_without_address)
    log.setLevel(logging.INFO)
    try:
        serve(Artifact(spec.path), spec.options, socket.socket(fileno=descriptor), *spec.front)
    except (RunError, OSError) as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    _main()
