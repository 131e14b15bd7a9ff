"""Hugging Face ids, through the real client, against a stand-in for the Hub on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from qcompile._checkpoint import load
from support import checkpoints
from support.editing import assert_matches, assert_refused, edit_json

constants = pytest.importorskip("huggingface_hub.constants")
COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        folder, revision = self.server.root.joinpath(*parts[:2]), (parts[3:] or ["main"])[0]
        file = folder.joinpath(*parts[4:])
        if self.server.down:
            self.reply(503)
        elif not folder.is_dir():
            self.reply(404, error="RepoNotFound")
        elif revision not in ("main", "v2", COMMIT):
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api"):
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": [{"rfilename": name} for name in names]}
            self.reply(200, json.dumps(listing).encode())
        elif folder.name == "gated":
            self.reply(401, error="GatedRepo")
        elif not file.is_file():
            self.reply(404, error="EntryNotFound")
        else:
            self.server.fetched.add("/".join(parts[4:]))
            self.server.revisions.add(revision)
            self.reply(200, file.read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", error=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.fetched, server.revisions, server.down = tmp_path / "hub", set(), set(), False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_only_the_needed_files_are_fetched(hub, shard_size):
    case = checkpoints.safetensors(hub.root / "org/tiny", shard_size=shard_size)
    needed = {path.name for path in case.path.iterdir()}
    (case.path / "original").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "original/config.json", "tiny.gguf", "model.py"):
        (case.path / name).write_text("unwanted")
    checkpoint = assert_matches(case, "org/tiny")
    assert hub.fetched == needed
    assert (checkpoint.name, checkpoint.source["repository"], checkpoint.source["revision"]) == (
        "tiny",
        "org/tiny",
        COMMIT,
    )


def test_revision(hub):
    checkpoints.safetensors(hub.root / "org/tiny")
    load("org/tiny", revision="v2")
    assert "v2" in hub.revisions and "main" not in hub.revisions
    assert_refused("org/tiny", "no revision 'v3'", revision="v3")


def test_choosing_a_gguf(hub):
    pytest.importorskip("gguf")
    folder = hub.root / "org/tiny-GGUF"
    case = checkpoints.gguf(folder / "Q8_0", types="Q8_0", shards=2)
    (folder / "mmproj-F16.gguf").touch()
    assert_matches(case, "org/tiny-GGUF")  # the only model there
    checkpoints.gguf(folder, types="F16").path.rename(folder / "tiny.f16.gguf")
    for name in ("tiny-BF16.gguf", "tiny-Q8_0_L.gguf"):
        (folder / name).touch()
    assert_matches(case, "org/tiny-GGUF:q8_0")
    assert hub.fetched == {"Q8_0/tiny-00001-of-00002.gguf", "Q8_0/tiny-00002-of-00002.gguf"}
    assert load("org/tiny-GGUF:F16").name == "tiny.f16"
    assert_refused("org/tiny-GGUF", "several", "tiny-BF16.gguf", ":Q4_0")
    assert_refused("org/tiny-GGUF:Q2_K", "no GGUF model for Q2_K", "tiny.f16.gguf")


@pytest.mark.parametrize("change", [{"model_type": "novel"}, {"quantization_config": {"quant_method": "novel"}}])
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, change):
    edit_json(checkpoints.safetensors(hub.root / "org/tiny").path / "config.json", **change)
    assert_refused("org/tiny", "novel", "not supported")
    assert "model.safetensors" not in hub.fetched


def test_missing_gated_and_incomplete_repositories(hub):
    checkpoints.safetensors(hub.root / "org/gated")
    assert_refused("org/gated", "is gated", "HF_TOKEN")
    assert_refused("org/absent", "local path", "Hugging Face offers no model")
    shard = min(checkpoints.safetensors(hub.root / "org/cut", shard_size="200KB").path.glob("*.safetensors"))
    shard.unlink()
    assert_refused("org/cut", "lacks", shard.name)


def test_a_mistyped_path_that_looks_like_an_id(hub, tmp_path):
    (tmp_path / "models/tiny-llama").mkdir(parents=True)
    assert_refused("models/tiny-lama", "PATH does not exist as a local path. Did you mean", "tiny-llama?")


def test_without_the_hub_the_cache_answers(hub, monkeypatch):
    case = checkpoints.safetensors(hub.root / "org/tiny")
    online = load("org/tiny")
    hub.down = True
    cached = assert_matches(case, "org/tiny")
    assert cached.source == online.source and "cached copy" in cached.notes[0]
    assert_refused("org/other", "Cannot fetch", "network")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_matches(case, "org/tiny")
    assert_refused("org/other", "HF_HUB_OFFLINE")
