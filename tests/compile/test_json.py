"""`qcompile --json` prints one object, however the build ends, and the exit status says how."""

import errno
import json
import os
import signal

import pytest
from click.testing import CliRunner

from qcompile import _cli, _writer
from qrun._artifact import Artifact
from support import hub
from support.bundles import python


def run(*words):
    result = CliRunner().invoke(_cli.main, [*map(str, words), "--json"])
    assert not {"\x1b", "\r"} & set(result.stderr)
    return result, json.loads(result.stdout)


def test_a_build_says_what_it_made_and_reused(tiny, pristine, tmp_path):
    for weights in ("packed", "reused"):
        result, outcome = run(tiny.path, "--target", "cpu", "-o", tmp_path / "out")
        artifact = Artifact(outcome["output"])
        assert (result.exit_code, outcome["ok"], outcome["report"]) == (0, True, artifact.report())
        assert outcome["sha256"] == Artifact(pristine).manifest["sha256"]
        assert outcome["weights"] == {"weights/cpu-panel32.safetensors": weights}
        assert ("reused   weights/" in result.stderr) == (weights == "reused")


def test_a_build_counts_the_kernels_that_the_cache_had(tiny, pristine, tmp_path):
    files = len(list(pristine.glob("targets/cpu/kernels/*")))
    result, outcome = run(tiny.path, "--target", "cpu", "-o", tmp_path / "out")
    assert outcome["kernels"] == {"built": 0, "reused": files} and f"{files} of {files} kernel files" in result.stderr


def test_a_download_draws_no_bar_off_a_terminal(tmp_path):
    (repository := tmp_path / "hub/org/name").mkdir(parents=True)
    (repository / "config.json").write_text('{"model_type": "unheard_of"}')
    (repository / "model.safetensors").touch()
    with hub.serving(tmp_path / "hub") as server:
        settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        settings |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_POSITION": "-1"}  # the client's way to force its bars
        done = python("-m", "qcompile", "org/name", "--target", "cpu", "--json", env=settings, cwd=tmp_path)
    assert "config.json" in server.fetched and "unheard_of" in json.loads(done.stdout)["error"]
    assert "%|" not in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["./no/model"], 1, "does not exist"),
        (["./no/model", "--dry-run"], 1, "does not exist"),
        (["model", "--no-such-flag"], 2, "--no-such-flag"),
        (["model", "--max-model-len", 9], 2, "--dry-run"),
        ([], 2, "MODEL"),
    ],
)
def test_bad_input(words, status, cause):
    result, outcome = run(*words)
    assert (result.exit_code, outcome["exit_code"], outcome["ok"]) == (status, status, False)
    assert cause in outcome["error"] and outcome["error"] in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("accident", "status", "cause"),
    [
        (KeyboardInterrupt(), 130, "interrupted"),
        (signal.SIGTERM, 143, "terminated"),
        (MemoryError(), 1, "Memory ran out"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), 1, "TMPDIR"),
        (KeyError("a bug"), 70, "a bug"),
    ],
)
def test_accidents(tiny, tmp_path, monkeypatch, accident, status, cause):
    def fail(*_):
        if accident is signal.SIGTERM:
            signal.raise_signal(accident)
        raise accident

    monkeypatch.setattr(_writer, "space_needed", fail)
    result, outcome = run(tiny.path, "--target", "cpu", "-o", tmp_path / "out")
    assert (result.exit_code, outcome["exit_code"], outcome["ok"]) == (status, status, False)
    assert cause in outcome["error"] and ("Traceback" in result.stderr) == (status == 70)
