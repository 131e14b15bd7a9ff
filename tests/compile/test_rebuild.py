"""A rebuild reuses what it safely can, and its bytes are those of a fresh build."""

import json
import os
import platform
import shutil

import pytest

import qcompile
from qcompile import CompileError, _bundle, _pipeline, _reuse, _weights_file
from qcompile._progress import Progress
from qcompile._targets import cpu
from qrun._artifact import MAIN, MANIFEST, Artifact, sealed
from support.bundles import flip_byte, python, snapshot
from support.editing import edit_json, edit_quantization

WEIGHTS = "weights/cpu-panel32.safetensors"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / tiny.path.name)


def reuses(model, output, **flags):
    """Whether it reused the weights. Either way, the result must be a fresh build's."""
    progress = Progress()
    _pipeline.compile_model(model, _pipeline.Options.parse("cpu", output, **flags), progress)
    fresh = qcompile.compile(model, target="cpu", output=output.with_name("fresh"), **flags)
    assert snapshot(output) == snapshot(fresh)
    shutil.rmtree(fresh)
    return progress.weights_reused[WEIGHTS]


def test_unchanged_weights_are_not_packed_again(model, artifact, pristine, monkeypatch):
    assert reuses(model, artifact, chat_template="{{ messages }}")
    monkeypatch.setattr(_weights_file, "contents", None)
    assert snapshot(qcompile.compile(model, target="cpu", output=artifact)) == snapshot(pristine)


def test_where_there_are_no_links_they_are_copied(model, artifact, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert reuses(model, artifact)


def test_one_changed_bit_of_a_checkpoint_is_seen_whatever_its_date(model, artifact):
    file, before = model / "model.safetensors", (artifact / WEIGHTS).read_bytes()
    status = file.stat()
    flip_byte(file, -2)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not reuses(model, artifact) and (artifact / WEIGHTS).read_bytes() != before


def test_a_config_that_reads_the_same_files_otherwise_is_seen(model, artifact):
    edit_json(model / "config.json", rms_norm_eps=1e-3)
    assert not reuses(model, artifact)
    edit_quantization(model, sym=False)
    assert not reuses(model, artifact)


@pytest.mark.usefixtures("one_instruction_set")
def test_a_flag_or_another_compiler_is_seen(model, artifact, monkeypatch):
    assert not reuses(model, artifact, quantize="int8")
    assert reuses(model, artifact, quantize="int8")
    monkeypatch.setattr(_reuse, "_CODE", "edited")
    assert not reuses(model, artifact, quantize="int8")


@pytest.mark.parametrize("damage", [lambda path: flip_byte(path, -300), os.remove], ids=["changed", "missing"])
def test_a_damaged_old_file_is_neither_trusted_nor_written_through(model, artifact, tmp_path, damage):
    os.link(artifact / WEIGHTS, tmp_path / "in use")
    damage(artifact / WEIGHTS)
    held = (tmp_path / "in use").read_bytes()
    assert not reuses(model, artifact) and (tmp_path / "in use").read_bytes() == held


def test_a_checkpoint_that_changes_during_the_build_is_refused(model, tmp_path):
    options = _pipeline.Options.parse("cpu", tmp_path / "out")
    checkpoint = _pipeline.read(model, options)
    flip_byte(model / "model.safetensors", -2)
    with pytest.raises(CompileError, match=r"model\.safetensors changed during the build"):
        _pipeline.compile_checkpoint(checkpoint, options, Progress())
    assert not (tmp_path / "out").exists()


def test_running_an_artifact_leaves_it_replaceable(tiny, pristine, artifact):
    assert python("-I", artifact, "--version").returncode == 0  # -I: whatever the settings for bytecode
    assert (artifact / "__pycache__").exists()
    assert snapshot(qcompile.compile(tiny.path, target="cpu", output=artifact)) == snapshot(pristine)


@pytest.mark.parametrize(("machine", "flags", "cores"), [("x86_64", "avx2 fma f16c", 1), ("aarch64", "asimddp", 64)])
def test_the_cpu_target_is_the_same_from_any_machine(tiny, pristine, tmp_path, monkeypatch, machine, flags, cores):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu, "processor_flags", lambda: set(flags.split()))
    monkeypatch.setattr(cpu, "usable_cores", lambda: cores)
    assert snapshot(qcompile.compile(tiny.path, target="cpu", output=tmp_path / "out")) == snapshot(pristine)


def test_tuning_gives_an_artifact_this_runtime_and_keeps_the_rest(pristine, artifact):
    manifest = json.loads((artifact / MANIFEST).read_text())
    older = "runtime/qrun-0.0.1-py3-none-any.whl"
    (artifact / _bundle.WHEEL).rename(artifact / older)
    (artifact / MAIN).unlink()
    manifest["files"][older] = manifest["files"].pop(_bundle.WHEEL)
    del manifest["files"][MAIN]
    (artifact / MANIFEST).write_text(json.dumps(sealed(manifest)))
    assert snapshot(qcompile.compile(artifact, tune="auto")) == snapshot(pristine)

    flip_byte(artifact / WEIGHTS, -300)
    with pytest.raises(CompileError, match=f"{WEIGHTS}: it is damaged"):
        qcompile.compile(artifact, tune="auto")
    assert Artifact(artifact).manifest == Artifact(pristine).manifest
