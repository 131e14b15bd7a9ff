"""From a multimodal checkpoint to the logits after an image, against transformers."""

import json
import runpy
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file

import qcompile
import qrun
from qcompile import CompileError, _dry_run, _pipeline, _split
from qcompile._fuse import fuse
from qcompile._stages import PatchAttendStage, PlaceStage
from qrun._artifact import Artifact
from qrun._plan import TEXT, VISION
from qrun._split import Split
from support import gguf_towers, towers
from support.bundles import snapshot
from support.checkpoints import relative_errors
from support.editing import edit_tensors
from support.marks import slow

pytestmark = pytest.mark.usefixtures("one_instruction_set")

MIXED = "checkpoints/architectures/ct-mixed-qwen35-moe"
FAMILIES = {"gemma3": towers.gemma3, "qwen3.5": towers.qwen35}
SPLITS = [Split(), Split(2), Split(1, 2)]
IMAGES = [towers.picture(30, 50), towers.picture(41, 22, seed=1)]


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    return cache(lambda family: FAMILIES[family](tmp_path_factory.mktemp("model")))


def check_mixed(shared, engine, steps):
    compare, folder = runpy.run_path(str(shared / "conformance.py"))["compare"], shared / MIXED
    case, expected = json.loads((folder / "case.json").read_text()), np.load(folder / "expected.npz")
    for step in steps:
        got = engine.logits(expected["image_tokens"].tolist(), step, images=[folder / "image.png"])
        compare(got, expected["image_logits"], case | {"bf16_error": case["image_bf16_error"]})


def check_tiny(case, engine, steps, limit):
    tokens = case.prompt("Look: ", IMAGES[0], " and at ", IMAGES[1], " and then tell me")
    want = case.oracle(tokens, IMAGES)
    for step in steps:
        assert relative_errors(engine.logits(tokens, step, images=IMAGES), want).max() < limit
    others = [towers.picture(30, 50, seed=2), IMAGES[1]]
    assert relative_errors(case.oracle(tokens, others), want).max() > 10 * limit  # another image would not pass


@pytest.mark.parametrize("split", [Split(), *(pytest.param(each, marks=slow) for each in SPLITS[1:])], ids=str)
def test_the_mixed_checkpoint_matches_on_the_cpu(shared, split, tmp_path):
    path = qcompile.compile(shared / MIXED / "model", target="cpu", output=tmp_path / "out", **split._asdict())
    with qrun.load(path) as engine:
        check_mixed(shared, engine, (None, 7, 1))


@pytest.mark.parametrize(
    ("family", "split"),
    [
        pytest.param(family, split, marks=() if family == "gemma3" and split.pp == 1 else slow)
        for family in FAMILIES
        for split in (*SPLITS, Split(3, 2))
    ],
    ids=str,
)
def test_a_tiny_model_matches_on_the_cpu(case_of, family, split, tmp_path):
    case = case_of(family)
    with qrun.load(qcompile.compile(case.path, target="cpu", output=tmp_path / "out", **split._asdict())) as engine:
        check_tiny(case, engine, (None, 7, 1), 0.005)


@slow
@pytest.mark.parametrize("split", SPLITS, ids=str)
def test_the_mixed_checkpoint_matches_on_a_gpu(shared, split, compile_for_gpu):
    with qrun.load(*compile_for_gpu(shared / MIXED / "model", **split._asdict()), max_num_seqs=2) as engine:
        check_mixed(shared, engine, (None, 7, 1))


@slow
@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_matches_on_a_gpu(case_of, family, split, compile_for_gpu):
    case = case_of(family)
    with qrun.load(*compile_for_gpu(case.path, **split._asdict()), max_num_seqs=2) as engine:
        check_tiny(case, engine, (None, 7), 0.05)


@slow
@pytest.mark.parametrize("target", ["sm70", "sm75", "sm86"])
def test_a_tower_that_overflows_f16_matches_on_a_gpu(case_of, target, compile_for_gpu, tmp_path):
    """Its normed rows and values grow by a power of two, and the weights that read them make up for it."""
    case, large = case_of("gemma3"), 2.0**18
    model = shutil.copytree(case.path, tmp_path / "model")
    factors = {"layer_norm2.weight": large, "layer_norm2.bias": large, "mlp.fc1.weight": 1 / large}
    factors |= {"v_proj.weight": large, "v_proj.bias": large, "out_proj.weight": 1 / large}
    names = [name for name in load_file(model / "model.safetensors") if "vision_tower" in name]
    ends = ((name, by) for name in names for end, by in factors.items() if name.endswith(end))
    edit_tensors(model, {name: lambda weights, by=by: weights * by for name, by in ends})
    path, device = compile_for_gpu(model, target, dtype="fp16")
    reasons = {each["what"]: each["reason"] for each in Artifact(path).report()["targets"][target]["dtypes"]}
    assert " reaches " in reasons["tower's normed activations (bf16 weights)"]
    with qrun.load(path, device, max_num_seqs=2) as engine:
        check_tiny(case, engine, (None,), 0.05)


@slow
@pytest.mark.parametrize("split", [Split(), Split(2)], ids=str)
def test_a_quantized_tower_stays_near_on_the_cpu_and_a_gpu(case_of, split, compile_for_gpu, tmp_path):
    case, options = case_of("qwen3.5"), {"quantize": "int8", **split._asdict()}
    path = qcompile.compile(case.path, target="cpu", output=tmp_path / "out", **options)
    tokens = case.prompt("Look: ", IMAGES[0], " and tell me")
    for given in ((path, "cpu"), compile_for_gpu(case.path, **options)):
        with qrun.load(*given, max_num_seqs=2) as engine:
            errors = relative_errors(engine.logits(tokens, images=IMAGES[:1]), case.oracle(tokens, IMAGES[:1]))
        assert np.median(errors) < 0.06


@slow
def test_a_gguf_with_its_mmproj_matches_and_another_mmproj_is_packed_afresh(tmp_path):
    case = towers.gemma3(tmp_path / "twin", query_pre_attn_scalar=64)  # the head size: a GGUF has no other
    model, tower = gguf_towers.language_model(case, tmp_path), tmp_path / "tower.gguf"
    for factor in (1, -1):
        case.model.model.multi_modal_projector.mm_input_projection_weight.mul_(factor)
        path = qcompile.compile(model, target="cpu", output=tmp_path / "out", mmproj=gguf_towers.mmproj(case, tower))
        with qrun.load(path) as engine:
            check_tiny(case, engine, (None,), 0.005)


def swap_the_tables_axes(stage):
    return replace(stage, table=stage.table.swapaxes(0, 1)) if isinstance(stage, PlaceStage) else stage


def blunt_the_attention(stage):
    return replace(stage, scale=stage.scale * 0.7) if isinstance(stage, PatchAttendStage) else stage


@pytest.mark.parametrize("spoil", [swap_the_tables_axes, blunt_the_attention])
def test_a_fault_in_the_tower_fails_the_self_test(case_of, spoil, tmp_path, monkeypatch):
    monkeypatch.setattr(_split, "fuse", lambda *arguments: [spoil(stage) for stage in fuse(*arguments)])
    path = qcompile.compile(case_of("gemma3").path, target="cpu", output=tmp_path / "out")
    with pytest.raises(qrun.RunError, match="in the vision tower: the embeddings are"):
        qrun.load(path)


def test_a_tower_is_rebuilt_reused_and_tuned_to_the_same_bytes(case_of, tmp_path):
    model = case_of("gemma3").path
    first = snapshot(path := qcompile.compile(model, target="cpu", output=tmp_path / "out"))
    weights = path / Artifact(path).manifest["targets"]["cpu"]["weights"]
    inode = weights.stat().st_ino
    assert snapshot(qcompile.compile(model, target="cpu", output=path)) == first and weights.stat().st_ino == inode
    assert snapshot(qcompile.compile(path, tune="auto")) == first


def test_the_dry_run_counts_the_tower_unless_it_is_left_out(case_of):
    model = case_of("qwen3.5").path
    seeing, blind = (_dry_run.survey(model, _pipeline.Options.parse("sm86", text_only=each)) for each in (False, True))
    stored = load_file(model / "model.safetensors")
    matrices = [each for name, each in stored.items() if "visual" in name and each.ndim > 1 and "pos_embed" not in name]
    assert seeing["tower"]["parameters"] == seeing["parameters"] - blind["parameters"]
    assert seeing["tower"]["parameters"] == sum(each.numel() for each in matrices) and blind["tower"] is None
    assert "the vision tower's" in _dry_run.describe(seeing)
    seeing, blind = (facts["targets"]["sm86"] for facts in (seeing, blind))
    assert seeing["memory"]["weight_bytes"] >= blind["memory"]["weight_bytes"] + seeing["tower_weight_bytes"]
    assert seeing["memory"]["buffer_bytes"] > blind["memory"]["buffer_bytes"]
    assert 0 <= seeing["weight_bytes_per_token"] - blind["weight_bytes_per_token"] <= 512  # the rope's axes


def test_text_only_leaves_no_trace_of_images_in_a_plan(case_of):
    def plan(**flags):
        options = _pipeline.Options.parse("sm90", **flags)
        checkpoint = _pipeline.read(case_of("gemma3").path, options)
        return _pipeline.program_for(checkpoint, "sm90", options).ranks[0].plan()

    seeing, blind, inputs = plan(), plan(text_only=True), {"splices", "sights", "patch_places"}
    assert (list(seeing.programs), list(blind.programs)) == ([TEXT, VISION], [TEXT])
    assert inputs <= seeing.inputs() and not inputs & blind.inputs()
    assert not any(launch.kernel.startswith("gemv") for launch in seeing.programs[VISION])
    with pytest.raises(CompileError, match="no use for --mmproj"):
        plan(text_only=True, mmproj="mmproj.gguf")
