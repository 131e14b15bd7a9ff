import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import qcompile
import qrun
from qcompile import CompileError, _checkpoint, _pipeline, _program, _targets
from qcompile._progress import Progress
from qcompile_kernels.source import ToolchainError
from qrun._artifact import MANIFEST, Artifact
from qrun._devices import cuda_driver
from support import checkpoints
from support.graphs import random_graph


def command(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, "-m", "qcompile", *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )


def test_the_command_gives_the_same_bytes_from_anywhere(tiny, pristine, tmp_path):
    model = shutil.copytree(tiny.path, tmp_path / "elsewhere" / tiny.path.name)
    done = command(model, "--target", "CPU", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "qrun artifacts/tiny-llama-cpu" in done.stderr
    assert "\x1b" not in done.stderr
    assert "expect gibberish" in done.stderr
    artifact = tmp_path / "artifacts" / "tiny-llama-cpu"
    Artifact(artifact).verify()
    assert (artifact / MANIFEST).read_bytes() == (pristine / MANIFEST).read_bytes()  # it holds every file's hash
    for path in filter(Path.is_file, artifact.rglob("*")):
        assert not any(str(place).encode() in path.read_bytes() for place in (tmp_path, Path(qcompile.__file__).parent))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/model"], "no/such/model"),
        (["MODEL", "--target", "tpu"], "Unknown target 'tpu'"),
        (["MODEL", "--target", "cpu,sm61"], "sm61"),
        (["MODEL", "--dtype", "fp8"], "Unknown dtype 'fp8'"),
        (["MODEL", "--quantize", "int3"], "Use int8 or int4"),
        (["MODEL", "--tp", "0"], "--tp is 0"),
    ],
)
def test_bad_input_gets_a_short_message_and_leaves_nothing(tiny, tmp_path, arguments, message):
    done = command(*(tiny.path if argument == "MODEL" else argument for argument in arguments), cwd=tmp_path)
    assert done.returncode != 0
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) <= 4
    assert not list(tmp_path.iterdir())


def test_help_and_errors_do_not_wait_for_heavy_imports():
    script = (
        "import sys, qcompile._cli; assert 'numpy' not in sys.modules;"
        "import qcompile._pipeline, qcompile._console; assert not {'torch', 'triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert command("--version").stdout.startswith("qcompile ")


@pytest.mark.parametrize("name", ["sm90", "sm_90", "SM_90a", "9.0", "90", "h100", " H200"])
def test_names_for_hopper(name):
    assert _targets.parse(name) == ("sm90",)


def test_target_lists():
    assert _targets.parse("h100,cpu,sm90") == _targets.parse(["cpu", "9.0"]) == ("cpu", "sm90")
    for nothing in ("", [], "cpu,"):
        with pytest.raises(CompileError, match="Unknown target ''"):
            _targets.parse(nothing)


@pytest.mark.parametrize(("gpus", "target"), [([], "cpu"), ([90], "sm90"), ([61], "cpu"), ([61, 86], "sm86")])
def test_the_default_target_is_a_supported_gpu_or_the_cpu(monkeypatch, gpus, target):
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: gpus)
    assert _targets.parse(None) == (target,)


@pytest.mark.parametrize("failing", ["toolchain_version", "build"])
def test_a_missing_or_failing_toolchain_is_a_compile_error(tiny, tmp_path, monkeypatch, failing):
    def fail(*arguments):
        raise ToolchainError("install it")

    monkeypatch.setattr(_program, failing, fail)
    with pytest.raises(CompileError, match="install it"):
        qcompile.compile(tiny.path, target="cpu", output=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_library_is_quiet(tiny, tmp_path, capfd, recwarn):
    assert qcompile.compile(str(tiny.path), target="cpu", output=str(tmp_path / "out")) == tmp_path / "out"
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


def test_the_report_counts_what_a_token_reads(tiny, pristine):
    report, sizes = Artifact(pristine).report(), checkpoints.SIZES
    matrices = {name: weight.size for name, weight in tiny.weights.items() if weight.ndim == 2}
    projections = sum(size for name, size in matrices.items() if "_proj" in name)
    assert report["parameters"] == sum(matrices.values())
    target = report["targets"]["cpu"]
    least = projections * (0.5 + 2 / 64) + 2 * matrices["lm_head.weight"]
    assert least <= target["weight_bytes_per_token"] <= 1.1 * least
    assert target["weight_bytes"] - target["weight_bytes_per_token"] == 2 * matrices["model.embed_tokens.weight"]
    assert target["cache_bytes_per_token"] == sizes["num_hidden_layers"] * 2 * sizes["num_key_value_heads"] * 32 * 2


@pytest.mark.usefixtures("one_instruction_set")
def test_values_beyond_f16_get_a_wider_cache_and_a_warning(tiny, tmp_path):
    checkpoint = replace(_checkpoint.load(tiny.path), graph=random_graph(gains={"v": 1e5}))
    options = _pipeline.Options.parse("cpu", tmp_path / "out", dtype="fp16")
    compiled = _pipeline.compile_checkpoint(checkpoint, options, Progress())
    assert any("using f32 despite --dtype fp16" in warning for warning in compiled.report["warnings"])
    assert Artifact(compiled.path).image("cpu").plan.caches["kv"].dtype == "f32"
    with qrun.load(compiled.path) as engine:
        assert np.isfinite(engine.logits([1, 2, 3])).all()


def test_a_model_compiled_over_one_that_this_process_ran(tiny, artifact, tmp_path):
    with qrun.load(artifact):
        other = checkpoints.safetensors(tmp_path / "other", "qwen3", head_dim=64)
        qcompile.compile(other.path, target="cpu", output=artifact)
        with qrun.load(artifact) as engine:
            assert checkpoints.relative_errors(engine.logits(other.tokens), other.logits).max() < 0.01


def test_one_artifact_for_two_targets(tiny, tmp_path):
    artifact = Artifact(qcompile.compile(tiny.path, target="sm90,cpu", output=tmp_path / "both"))
    assert artifact.targets == ["cpu", "sm90"]
    assert json.loads(artifact.read(MANIFEST))["toolchain"].keys() == {"qcompile", "zig", "nvrtc"}
    image = artifact.image("sm90")
    assert all((image.kernels / kernel.file).read_bytes()[:4] == b"\x7fELF" for kernel in image.plan.kernels.values())
    assert list(image.kernels.glob("*.cu"))
    with qrun.load(artifact.path, device="cpu") as engine:
        assert np.median(checkpoints.relative_errors(engine.logits(tiny.tokens), tiny.logits)) < 0.03
