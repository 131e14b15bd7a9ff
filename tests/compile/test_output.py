"""The output folder is a whole artifact or is left as it was."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

import qcompile
from qcompile import CompileError, _staging, _swap, _weights_file
from qrun._artifact import Artifact
from support.bundles import snapshot


def test_an_older_artifact_is_replaced_even_if_damaged(tiny, pristine, artifact):
    (artifact / "report.json").unlink()
    (artifact / "text" / ".DS_Store").touch()
    qcompile.compile(tiny.path, target="cpu", output=artifact)
    assert snapshot(artifact) == snapshot(pristine)
    assert os.listdir(artifact.parent) == [artifact.name]


def test_new_parents_empty_folders_and_links_work(tiny, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    for name in ("a/b/é c", "link"):
        Artifact(qcompile.compile(tiny.path, target="cpu", output=tmp_path / name)).verify()
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "a/b/é c").stat().st_mode == (tmp_path / "a").stat().st_mode


@pytest.mark.parametrize(
    ("files", "output", "message"),
    [
        ({"out/notes.txt": "mine"}, "out", "exists and is not an artifact"),
        ({"out/manifest.json": '{"format": 1, "files": []}'}, "out", "exists and is not an artifact"),
        ({"artifact/text/notes.txt": "mine"}, "artifact", "holds text/notes.txt"),
        ({"artifact/__pycache__/mine.pyc": "mine"}, "artifact", "holds __pycache__/mine.pyc"),
        ({"out": "mine"}, "out", "is a file"),
        ({"out": "mine"}, "out/inside", "is not a folder that you can write to"),
        ({}, "x" * 300, "name too long"),
    ],
)
def test_nothing_else_is_ever_replaced(tiny, artifact, tmp_path, files, output, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = snapshot(tmp_path)
    with pytest.raises(CompileError, match=message):
        qcompile.compile(tiny.path, target="cpu", output=tmp_path / output)
    assert snapshot(tmp_path) == before


def test_the_current_folder_is_not_pulled_from_under_the_shell(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CompileError, match="the current folder"):
        qcompile.compile(tiny.path, target="cpu", output=".")


def test_a_full_disk_is_found_before_any_work(tiny, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    with pytest.raises(CompileError, match=r"needs .* MB and its disk has 0.1 MB free"):
        qcompile.compile(tiny.path, target="cpu", output=tmp_path / "out")
    assert not os.listdir(tmp_path)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("accident", "raised"),
    [
        (fill_the_disk, CompileError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
    ids=["full disk", "SIGINT", "SIGTERM"],
)
def test_an_accident_while_writing_keeps_the_older_artifact(tiny, artifact, tmp_path, monkeypatch, accident, raised):
    def contents(tensors):
        yield b"the first piece"
        accident()

    monkeypatch.setattr(_staging.Folder, "adopt", lambda *_: False)
    before, interrupt = snapshot(tmp_path), signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(_weights_file, "contents", contents)
    try:
        with pytest.raises(raised):
            qcompile.compile(tiny.path, target="cpu", output=artifact)
    finally:
        signal.signal(signal.SIGINT, interrupt)
    assert snapshot(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_interrupt_between_the_two_renames_restores_the_older_artifact(artifact, tmp_path, monkeypatch):
    rename, before = Path.rename, snapshot(tmp_path)

    def interrupted(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(_swap, "_exchange", lambda *_: False)
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), _staging.staged(artifact) as folder:
        folder.write("file", "newer")
    assert snapshot(tmp_path) == before


def test_a_killed_build_is_cleared_away_and_a_running_one_is_not(tmp_path):
    abandoned = tmp_path / ".out.qcompile-0badf00d"
    (abandoned / "new").mkdir(parents=True)
    with _staging.staged(tmp_path / "out") as running:
        running.write("file", "kept")
        _staging.check_space(tmp_path / "out", 1)
        assert not abandoned.exists()
    assert (tmp_path / "out" / "file").read_text() == "kept"


def test_a_tilde_that_names_no_user_is_a_plain_name(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qcompile.compile(tiny.path, target="cpu", output="~no such user")
    Artifact(tmp_path / "~no such user").verify()
