"""A GGUF model with its mmproj file is the same model as its safetensors twin."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest

from qcompile._checkpoint import load
from qcompile._graph import Attention, Linear, Rope
from qcompile._reference import evaluate_tower
from support import checkpoints, towers
from support.checkpoints import relative_errors
from support.editing import assert_matches, assert_refused
from support.hub import in_place_of_the_hub

pytest.importorskip("gguf")
from support.gguf_towers import language_model, mmproj

PICTURE = towers.picture(30, 50)
MAKERS = {
    "gemma3": lambda folder, **more: towers.gemma3(folder, query_pre_attn_scalar=64, **more),
    "qwen35": towers.qwen35,
    "qwen35moe": lambda folder, **more: towers.qwen35(folder, experts=True, **more),
}


def assert_sees(case, checkpoint):
    got = evaluate_tower(checkpoint.graph.tower, *case.patches(PICTURE)).embeddings
    assert relative_errors(got, case.features(PICTURE)).max() < 1e-5


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    case = towers.qwen35(folder / "twin")
    return case, language_model(case, folder), mmproj(case, folder / "tower.gguf")


@pytest.mark.parametrize("family", MAKERS)
def test_twins(tmp_path, family):
    case = MAKERS[family](tmp_path / "twin")
    model = language_model(case, tmp_path)
    mmproj(case, tmp_path / "mmproj-F32.gguf")
    checkpoint, twin = assert_matches(case, model), load(case.path).graph
    assert_sees(case, checkpoint)
    assert "mmproj-F32.gguf" in checkpoint.notes[0] and not checkpoint.ignored
    assert list(checkpoint.source["files"]) == [model.name, "mmproj-F32.gguf"]
    for ours, theirs in zip(checkpoint.graph.operations, twin.operations, strict=True):
        assert not isinstance(ours, Rope) or np.array_equal(ours.axes, theirs.axes)
        assert not isinstance(ours, Attention) or ours.mutual == theirs.mutual
    bounds = {} if case.is_gemma else {"least_pixels": 64 * 8**2, "most_pixels": 16384 * 8**2}  # the file has none
    wanted = asdict(twin.tower.settings) | bounds
    assert asdict(checkpoint.graph.tower.settings) == {key: pytest.approx(value) for key, value in wanted.items()}


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_a_quantized_tower_from_an_older_converter(tmp_path, family):
    case = MAKERS[family](tmp_path / "twin", vision={"hidden_size": 64})
    model = language_model(case, tmp_path, markers=2 if case.is_gemma else 3)
    checkpoint = load(model, mmproj=mmproj(case, tmp_path / "tower.gguf", kind="Q8_0", swapped=case.is_gemma))
    assert_sees(case, checkpoint)
    tower = checkpoint.graph.tower
    assert sum(isinstance(step, Linear) and step.weight.encoding.quantized for step in tower.operations) >= 10
    assert (tower.settings.token, checkpoint.source["flags"]) == (0 if case.is_gemma else towers.IMAGE, {"mmproj": ""})


@pytest.mark.parametrize(
    ("model", "others", "chosen"),
    [
        ("A-4B-Q4_K_M", ["mmproj-F32", "mmproj-BF16", "mmproj-F16", "mmproj-Q8_0", "A-4B-UD-IQ2_XXS"], "mmproj-F16"),
        ("A-4B.i1-Q4_0", ["A-4B.mmproj-Q8_0", "A-4B.mmproj-bf16", "B-4B-Q4_0", "mmproj-f16"], "A-4B.mmproj-bf16"),
        ("org_A-4B-tuned-Q4_0", ["mmproj-A-4B-f16", "mmproj-A-4B-tuned-f32", "B"], "mmproj-A-4B-tuned-f32"),
        ("UD-Q4_K_XL/A-UD-Q4_K_XL", ["mmproj-model-f16"], "mmproj-model-f16"),
        ("A-4B-Q4_0", ["mmproj-F16", "B-4B-Q4_0"], None),
        ("A-4B-Q4_0", ["mmproj-B-4B-F16"], None),
    ],
)
def test_which_file_beside_the_model_is_used(converted, tmp_path, model, others, chosen):
    (path := tmp_path / f"{model}.gguf").parent.mkdir(exist_ok=True)
    path.symlink_to(converted[1])
    for name in others:
        (tmp_path / f"{name}.gguf").symlink_to(converted[2 if "mmproj" in name else 1])
    checkpoint = load(path)
    assert list(checkpoint.source["files"])[1:] == ([f"{chosen}.gguf"] if chosen else [])
    assert bool(checkpoint.graph.tower) == bool(chosen) and "--mmproj" in checkpoint.notes[0]
    assert load(path, text_only=True).graph.tower is None


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"projector_type": "gemma3"}, "'gemma3'"),
        ({"vision.projection_dim": 256}, "256 wide"),
        ({"vision.is_deepstack_layers": [False, True]}, "deepstack"),
    ],
)
def test_the_tower_of_another_model(converted, tmp_path, changes, word):
    model = shutil.copy(converted[1], tmp_path)
    tower = mmproj(converted[0], tmp_path / "mmproj.gguf", edit=lambda keys, tensors: keys.update(changes))
    assert_refused(model, "is not the vision tower", word, mmproj=tower)
    checkpoint = load(model)
    assert checkpoint.graph.tower is None and word in checkpoint.notes[0]


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (lambda keys, tensors: tensors.pop("v.patch_embd.weight.1"), "v.patch_embd.weight.1 is missing"),
        (lambda keys, tensors: tensors.pop("mm.2.bias"), "mmproj.gguf"),
        (lambda keys, tensors: tensors.update({"v.pre_ln.weight": np.ones(48, np.float32)}), "v.pre_ln.weight"),
        (lambda keys, tensors: keys.pop("vision.block_count"), "clip.vision.block_count"),
    ],
)
def test_a_damaged_tower(converted, tmp_path, edit, word):
    model = shutil.copy(converted[1], tmp_path)
    mmproj(converted[0], tmp_path / "mmproj.gguf", edit=edit)
    assert_refused(model, word, "--text-only")


def test_files_in_the_wrong_place(converted, tmp_path):
    case, model, tower = converted
    assert_refused(tower, "is an mmproj file", "--mmproj")
    shutil.copy(tower, tmp_path / "mmproj-F16.gguf")
    assert_refused(tmp_path, "no language model")
    assert_refused(model, "not an mmproj file", mmproj=model)
    assert_refused(model, "does not exist", mmproj=tmp_path / "absent.gguf")
    assert_refused(case.path, "for a GGUF model", mmproj=tower)
    assert_refused(checkpoints.gguf(tmp_path).path, "llama model is not supported", mmproj=tower)
    assert_refused(language_model(case, tmp_path, markers=0), "--mmproj cannot", "<|image_pad|>", mmproj=tower)


def test_from_the_hub(converted, tmp_path, monkeypatch):
    case, model, tower = converted
    with in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        (folder := hub.root / "org/tuned-GGUF").mkdir(parents=True)
        shutil.copy(model, folder / "tuned-Q4_0.gguf")
        for kind in ("F32", "BF16", "Q8_0"):
            shutil.copy(tower, folder / f"mmproj-base-{kind}.gguf")
        assert load("org/tuned-GGUF", dry_run=True).graph.tower
        hub.fetched.clear()
        assert load("org/tuned-GGUF", text_only=True).graph.tower is None and hub.fetched == {"tuned-Q4_0.gguf"}
        assert_sees(case, load("org/tuned-GGUF"))
        assert hub.fetched == {"tuned-Q4_0.gguf", "mmproj-base-BF16.gguf"}
        assert load("org/tuned-GGUF", mmproj="mmproj-base-F32.gguf").source["flags"]["mmproj"] == "mmproj-base-F32.gguf"
        assert_refused("org/tuned-GGUF", "does not exist", "mmproj-base-Q8_0.gguf", mmproj="mmproj.gguf")
        hub.down = True
        assert "mmproj-base-BF16.gguf" in load("org/tuned-GGUF").source["files"]
