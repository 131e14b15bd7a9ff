"""Run the qrun command, and talk to a server that it starts on loopback."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

QRUN = (sys.executable, "-m", "qrun")
PACED_QRUN = (sys.executable, "-P", str(Path(__file__).with_name("paced_qrun.py")))
MARGIN = 0.1  # two logits this close may swap places when a batch changes the rounding


def qrun(*arguments, **options):
    return subprocess.run([*QRUN, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.01)
    return result


class Server:
    def __init__(self, artifact, *flags, command=QRUN, wait=True, environment=None):
        self._clients = {}
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as log:
            arguments = [*command, str(artifact), "--port", "0", *map(str, flags)]
            self.process = subprocess.Popen(arguments, stderr=log, start_new_session=True, env=environment)
        if wait:
            wait_until(lambda: "Serving on" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
            self.port = int(re.search(r"Serving on http://127.0.0.1:(\d+)", self.log)[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        for client in self._clients.values():
            client.close()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def processes(self):
        """The ids of the server and whatever it started, if they still run."""
        found = []
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
                found += [int(stat.parent.name)] * (int(group) == self.process.pid and state != "Z")
        return found

    def client(self, api_key="none"):
        import openai

        return self._client(openai.OpenAI, "/v1", api_key)

    def anthropic(self, api_key="none"):
        import anthropic

        return self._client(anthropic.Anthropic, "", api_key)

    def _client(self, kind, path, api_key):
        if (kind, api_key) not in self._clients:
            url = f"http://127.0.0.1:{self.port}{path}"
            self._clients[kind, api_key] = kind(base_url=url, api_key=api_key, max_retries=0, timeout=120)
        return self._clients[kind, api_key]

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, without waiting for the reply."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        connection = self.send(path, body, headers)
        try:
            response = connection.getresponse()
            return response.status, strict_json(response.read())
        finally:
            connection.close()

    def stream(self, path, body):
        with closing(self.send(path, body | {"stream": True})) as connection:
            return named_events(connection.getresponse())


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def named_events(response):
    """Each event of a stream in any API, as its name or None, and its payload."""
    found = re.findall(r"(?:event: (.*)\n)?data: (\{.*)\n\n", response.read().decode())
    assert response.status == 200
    return [(name or None, strict_json(data)) for name, data in found]


def events(response):
    """The payloads of a stream, which must end in [DONE]."""
    *chunks, done, rest = response.read().decode().split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks]
