"""Building a split artifact, and planning one from shapes alone."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

import qcompile
import qrun
import random_files
from qcompile import CompileError, _bundle, _cli, _fitting, _pipeline, _program
from qcompile._progress import Progress
from qrun._artifact import Artifact
from qrun._split import Split
from random_model import RandomModel
from support.bundles import snapshot
from support.cubins import resources
from support.marks import slow

CASES = {case.name: case for case in sorted(Path(__file__).resolve().parents[3].glob("shared/checkpoints/*/*/"))}
# Act-order, a global scale on an awkward width, latent attention, and tiled recurrent heads.
COVERING = {
    "ct-w4a16-actorder-asym-qwen2": {"tp": 2},
    "ct-nvfp4-awkward-llama": {"tp": 2},
    "awq-deepseek-v3": {"tp": 8},
    "gguf-qwen35": {"tp": 4, "pp": 2},
}


def command(*arguments):
    return CliRunner().invoke(_cli.main, list(map(str, arguments)), catch_exceptions=False)


def survey(model, target, *flags):
    return json.loads(command(model, "--dry-run", "--json", "--target", target, *flags).stdout)["targets"][target]


def hollow(folder, shape, format, shapes=None):
    random_files.write(RandomModel.make(shape, shapes, format), folder, hollow=True)
    return folder


@pytest.mark.parametrize(("case", "ranks"), COVERING.items())
def test_a_conformance_case_matches_its_oracle_when_split(shared, one_instruction_set, case, ranks):
    assert runpy.run_path(str(shared / "conformance.py"))["check"](CASES[case], target="cpu", **ranks) < 0.03


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ({"tp": 0}, "--tp is 0. Give a whole number"),
        ({"pp": 1.5}, "--pp is 1.5"),
        ({"tp": "2"}, "--tp is '2'"),
        ({"tp": 64, "pp": 8}, "makes 512 ranks, and the most is 256"),
        ({"pp": 3}, "--pp 3 needs a layer for each rank, and this model has 2"),
    ],
)
def test_impossible_splits_are_refused(hybrid, tmp_path, ranks, words):
    with pytest.raises(CompileError, match=words):
        qcompile.compile(hybrid.path, target="cpu", output=tmp_path / "artifact", **ranks)
    assert not (tmp_path / "artifact").exists()


def test_a_rebuild_gives_the_same_bytes_and_reuses_each_ranks_weights(hybrid, split, tmp_path):
    copy = shutil.copytree(split, tmp_path / "artifact")
    flags = ("--tensor-parallel-size", 2, "--pipeline-parallel-size", 2, "--target", "cpu", "--json")
    assert list(json.loads(command(hybrid.path, "-o", copy, *flags).stdout)["weights"].values()) == ["reused"] * 4
    assert snapshot(copy) == snapshot(split)


def test_a_split_artifact_is_tuned_without_its_checkpoint(split, tmp_path):
    tuned = qcompile.compile(split, tune="full", tune_budget=0.01, output=tmp_path / "tuned")
    assert Artifact(tuned).manifest["targets"] == Artifact(split).manifest["targets"]
    with qrun.load(tuned) as engine, qrun.load(split) as before:
        assert engine.logits([1, 2, 3]) == pytest.approx(before.logits([1, 2, 3]), abs=1e-4)


def test_a_dry_run_predicts_each_ranks_bytes(hybrid, split):
    planned, built = survey(hybrid.path, "cpu", "--tp", 2, "--pp", 2), Artifact(split).report()["targets"]["cpu"]
    assert planned["ranks"] == built["ranks"]
    assert [bool(rank["state_bytes"]) for rank in built["ranks"]] == [True, True, False, False]
    assert [rank["cache_bytes_per_token"] for rank in built["ranks"]] == [0, 0, 256, 256]  # one key head of 64, twice


@pytest.mark.parametrize(("targets", "split"), [(["sm86"], Split(2)), (["sm86"], Split()), (["cpu"], Split(2))])
def test_only_split_gpu_bundles_require_nccl(targets, split):
    requirements = _bundle.files("model", targets, split)[_bundle.REQUIREMENTS]
    assert ("nvidia-nccl" in requirements) == (targets == ["sm86"] and split.ranks > 1)


def test_a_dry_run_suggests_the_least_split_that_fits(tmp_path):
    model = hollow(tmp_path, "Llama-3.1-8B", "bf16")
    short, whole = (survey(model, "sm86", *flags)["cards"] for flags in (["--max-model-len", 4096], []))
    # The weights take 16 GB, and 131,072 tokens of cache take 17 GB more.
    assert [card["fits"] or card["suggestion"]["tp"] for card in short] == [2, True, True]
    assert [card["fits"] or card["suggestion"]["tp"] for card in whole] == [4, 2, True]
    assert survey(model, "sm86", "--tp", 2)["memory"]["total_bytes"] == whole[1]["suggestion"]["total_bytes"]
    assert "On 24 GB cards it does not fit. Use --tp 2" in command(model, "--dry-run", "--target", "sm86").stdout


@slow
@pytest.mark.parametrize(
    ("shape", "format", "target", "tp", "context", "gigabytes"),
    [("Qwen3.6-35B-A3B", "nvfp4-mxfp8", "sm86", 2, 32768, 24), ("DeepSeek-R1", "awq", "sm90", 8, 163840, 80)],
)
def test_a_large_model_builds_from_its_shapes_and_fits(shared, tmp_path, shape, format, target, tp, context, gigabytes):
    options = _pipeline.Options.parse(target, tp=tp)
    checkpoint = _pipeline.read(hollow(tmp_path, shape, format, shared / "model-shapes.json"), options, dry_run=True)
    program = _pipeline.program_for(checkpoint, target, options)
    binaries = _program.build_kernels([program], Progress())
    images = {source.file: binary.image for source, binary in binaries.items()}
    for kernel in (kernel for rank in program.ranks for kernel in rank.plan(binaries).kernels.values()):
        assert resources(images[kernel.file], kernel.symbol).stack_bytes <= 32 * ("rope" in kernel.symbol), kernel.file
    assert all(rank["total_bytes"] < 0.9e9 * gigabytes for rank in _fitting.memory(program, context))
