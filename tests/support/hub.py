"""A stand-in for the Hugging Face Hub on the loopback interface. Repositories are folders under its `root`."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

COMMIT = "c0ffee" + "0" * 34
TOKEN = "hf_made_up_for_tests"  # opens the repositories that are named gated or private


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        folder, revision = server.root.joinpath(*parts[:2]), (parts[3:] or ["main"])[0]
        file, name = folder.joinpath(*parts[4:]), "/".join(parts[4:])
        server.saw_token |= "Authorization" in self.headers
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" or server.is_storage
        if server.down:
            self.reply(503)
        elif not folder.is_dir() or (folder.name == "private" and not allowed):
            self.reply(404, error="RepoNotFound")
        elif revision not in ("main", "v2", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api"):
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            self.reply(200, json.dumps(listing).encode())
        elif folder.name == "gated" and not allowed:
            self.reply(401, error="GatedRepo")
        elif not file.is_file():
            self.reply(404, error="EntryNotFound")
        elif server.storage and file.suffix == ".safetensors":  # as the Hub does for large files
            linked = {
                "X-Linked-Size": file.stat().st_size,
                "X-Linked-Etag": hashlib.sha1(file.read_bytes()).hexdigest(),
            }
            self.reply(302, Location=server.storage + self.path, **linked)
        else:
            status, body = 200, file.read_bytes()
            if server.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
                status, body = 206, body[int(wanted[1]) : int(wanted[2]) + 1]
            server.fetched.add(name)
            server.revisions.add(revision)
            server.sent[name] += len(body) * (self.command == "GET")
            self.reply(status, body)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=None, **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(root, is_storage=False):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched, server.revisions, server.sent = root, set(), set(), Counter()
        server.down, server.ranges, server.saw_token, server.storage, server.is_storage = (
            False,
            True,
            False,
            None,
            is_storage,
        )
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def in_place_of_the_hub(folder, monkeypatch):
    """The client sees only this server, a fresh cache, and no token but one that a test puts in HF_TOKEN."""
    constants = pytest.importorskip("huggingface_hub.constants")
    with serving(folder / "hub") as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(folder / "cache"),
            "HF_TOKEN_PATH": str(folder / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(folder)
        yield server
