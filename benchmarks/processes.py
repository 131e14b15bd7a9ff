"""The processes that benchmarks start."""

import http.client
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import click

START_SECONDS = 600
RECORDS_ONLY = "--tune-budget=0"  # builds as a machine with no GPU does


def python(*arguments: object) -> str:
    """What it printed."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(done.stderr.strip()[-1500:] or f"It ended with status {done.returncode}.")
    return done.stdout


@contextmanager
def serving(artifact: Path, flags: Sequence[str]) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """A qrun server that is ready, and its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "qrun", str(artifact), *flags, "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            _wait_for(server, port)
            yield server, f"http://127.0.0.1:{port}"
        except Exception:
            log.seek(0)
            click.echo(log.read()[-3000:].decode(errors="replace"), err=True)
            raise
        finally:
            server.terminate()
            try:
                server.wait(15)
            except subprocess.TimeoutExpired:
                server.kill()


def _wait_for(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, START_SECONDS)) as connection:
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.01)
    raise click.ClickException("The server did not start.")
