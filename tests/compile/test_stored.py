"""Artifacts of every format still serve. tests/stored/store.py stores one, with transformers' answers."""

import json
import platform
import tarfile
from pathlib import Path

import numpy as np
import pytest

import qrun
from qrun._artifact import FORMAT
from support import serving
from support.checkpoints import relative_errors

STORED = sorted((Path(__file__).parents[1] / "stored").glob("format-*.tar.xz"))
FIRST_FORMAT = 2


def unpack(archive, folder):
    with tarfile.open(archive) as file:
        file.extractall(folder, filter="data")
    return folder / "artifact"


def test_every_format_has_a_stored_artifact(tmp_path):
    manifests = (unpack(archive, tmp_path / archive.name) / "manifest.json" for archive in STORED)
    stored = {json.loads(manifest.read_text())["format"] for manifest in manifests}
    assert stored == set(range(FIRST_FORMAT, FORMAT + 1)), f"run tests/stored/store.py format-{FORMAT}"


@pytest.mark.parametrize("archive", STORED, ids=lambda archive: archive.name)
def test_a_stored_artifact_gives_the_oracles_answers(archive, tmp_path):
    artifact, answers = unpack(archive, tmp_path), json.loads((tmp_path / "answers.json").read_text())
    if platform.machine() not in (artifact / "report.json").read_text():
        pytest.skip(f"it has no kernels for {platform.machine()}")
    with qrun.load(artifact) as engine:
        for step in (None, 1):
            want = np.load(tmp_path / "logits.npy").astype(np.float32)
            assert np.median(relative_errors(engine.logits(answers["prompt"], step), want)) < 0.03
    with serving.Server(artifact) as server:
        request = {"prompt": answers["prompt"], "max_tokens": answers["reply_tokens"], "temperature": 0}
        assert server.ask("/v1/completions", request)[1]["choices"][0]["text"] == answers["reply"]
    assert [serving.qrun(artifact, mode).returncode for mode in ("--check", "--info")] == [0, 0]
