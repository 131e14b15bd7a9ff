"""`qcompile --json` prints one object, however the build ends, and the exit status says how."""

import errno
import json
import os
import signal

import pytest
from click.testing import CliRunner

from qcompile import _cli, _writer
from qrun._artifact import Artifact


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
