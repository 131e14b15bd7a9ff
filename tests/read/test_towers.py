"""Vision towers from safetensors, against transformers."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._graph import Attention, Linear, Rope
from qcompile._reference import evaluate_tower
from support import towers
from support.checkpoints import relative_errors
from support.editing import assert_matches, assert_refused, edit_json, edit_tensors
from support.hub import in_place_of_the_hub

PICTURE = towers.picture(30, 50)
PROCESSOR = "preprocessor_config.json"
UP = "model.visual.blocks.1.mlp.linear_fc1"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {make.__name__: make(tmp_path_factory.mktemp("tower")) for make in (towers.gemma3, towers.qwen35)}


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda family: replace(saved[family], path=shutil.copytree(saved[family].path, tmp_path / "model"))


def error_of(case, checkpoint):
    got = evaluate_tower(checkpoint.graph.tower, *case.patches(PICTURE)).embeddings
    return relative_errors(got, case.features(PICTURE)).max()


def assert_sees(case, path=None, **options):
    checkpoint = load(path or case.path, **options)
    assert error_of(case, checkpoint) < 1e-5
    return checkpoint


def edit_vision(case, *removed, **changed):
    stated = json.loads((case.path / "config.json").read_text())["vision_config"]
    edit_json(case.path / "config.json", vision_config={k: v for k, v in stated.items() if k not in removed} | changed)


def rewrite(case, change):
    file = case.path / "model.safetensors"
    save_file(dict(change(name, tensor.clone()) for name, tensor in load_file(file).items()), file)


def of_kind(graph, kind):
    return [step for step in graph.operations if isinstance(step, kind)]


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_towers(saved, family):
    case = saved[family]
    assert_matches(case)
    checkpoint = assert_sees(case)
    settings = checkpoint.graph.tower.settings
    assert not checkpoint.ignored and not checkpoint.notes
    assert (settings.mean, settings.deviation, settings.token) == (*towers.COLOURS.values(), towers.IMAGE)
    assert {step.mutual for step in of_kind(checkpoint.graph, Attention)} == {case.is_gemma}
    assert {step.axes is None for step in of_kind(checkpoint.graph, Rope)} == {case.is_gemma}
    text, marker = "<image_soft_token>" * 9, towers.OPENING if case.is_gemma else towers.IMAGE
    assert settings.marker == marker and (settings.before + text + settings.after == text) != case.is_gemma


def test_the_shared_checkpoint_with_experts(shared):
    graph = load(shared / "checkpoints/architectures/ct-mixed-qwen35-moe/model").graph
    settings = graph.tower.settings
    assert (settings.patch, settings.least_pixels, settings.most_pixels, settings.token) == (4, 64, 4096, 315)


@pytest.mark.parametrize("sections", [[3, 3, 2], [6, 1, 1], [2, 5, 1], None])
def test_axes_are_those_of_transformers(copy_of, sections):
    case = copy_of("qwen35")
    text = json.loads((case.path / "config.json").read_text())["text_config"]
    text["rope_parameters"]["mrope_section"] = sections
    edit_json(case.path / "config.json", text_config=text)
    turning = type(case.model.model.language_model.rotary_emb)(case.model.config.text_config)
    turning.mrope_section = sections or [11, 11, 10]
    wanted = turning.recomposition_frequencies(torch.arange(3)[:, None].repeat(1, 8))[:8].tolist()
    for overrides in (None, {"rope_scaling": {"rope_type": "yarn", "factor": 2}}):
        assert of_kind(load(case.path, hf_overrides=overrides).graph, Rope)[0].axes.tolist() == wanted


@pytest.mark.parametrize("prefix", ["vision_tower.", "vision_tower.vision_model.", "model.vision_tower.vision_model."])
def test_prefixes_and_a_config_without_defaults(copy_of, prefix):
    case = copy_of("gemma3")
    edit_vision(case, "model_type", "hidden_act", "layer_norm_eps", "num_channels", "intermediate_size", "hidden_size")
    edit_json(case.path / "config.json", "boi_token_index", "eoi_token_index", "image_token_index")
    edit_tensors(case.path, {"vision_tower.head.probe": torch.ones(1)})

    def renamed(name, tensor):
        name = name.replace("vision_model.", "").replace("vision_tower.", prefix)
        return name.replace("multi_modal", "model.multi_modal") if prefix.startswith("model.") else name, tensor

    rewrite(case, renamed)
    assert list(assert_sees(case).ignored) == [f"{prefix}head.probe"]


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_kernels_with_their_channels_last(copy_of, family):
    def as_mlx(name, tensor):
        return name.replace("model.visual", "vision_tower"), tensor.movedim(1, -1).contiguous()

    case = copy_of(family)
    rewrite(case, lambda name, tensor: as_mlx(name, tensor) if tensor.ndim > 3 else (name, tensor))
    assert_sees(case)


def test_a_quantized_tower(tmp_path):
    case = towers.qwen35(tmp_path, vision={"hidden_act": "gelu"})
    weight = case.model.get_parameter(f"{UP}.weight")
    scales = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scales).to(torch.float8_e4m3fn)
    weight.copy_(codes.float() * scales)
    edit_tensors(tmp_path, {f"{UP}.weight": codes, f"{UP}.weight_scale": scales})
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    linears = of_kind(assert_sees(case).graph.tower, Linear)
    assert sum(step.weight.encoding.quantized for step in linears) == 1


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_quantize_reaches_the_tower(saved, family):
    assert 1e-4 < error_of(saved[family], load(saved[family].path, quantize="int8")) < 0.03
    bits = [
        step.weight.encoding.bits for step in of_kind(load(saved[family].path, quantize="int4").graph.tower, Linear)
    ]
    assert bits == [8, *[4] * (len(bits) - 2), 8]


@pytest.mark.parametrize(
    "stated",
    [
        {"min_pixels": 300, "max_pixels": 900},
        {"size": {"shortest_edge": 1, "longest_edge": 2}, "min_pixels": 300, "max_pixels": 900},
        {"do_normalize": False, "resample": 2},
        {"rescale_factor": 0.01, "image_mean": 0.25, "image_std": 2},
        {"do_rescale": False},
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_processor_settings(copy_of, stated, nested):
    from transformers import Qwen2VLImageProcessorPil

    case, stated = copy_of("qwen35"), stated | {"patch_size": 4, "image_processor_type": "Qwen2VLImageProcessor"}
    written = {"image_processor": stated} if nested else stated
    (case.path / ("processor_config.json" if nested else PROCESSOR)).write_text(json.dumps(written))
    settings, wanted = load(case.path).graph.tower.settings, Qwen2VLImageProcessorPil.from_pretrained(case.path)
    assert (settings.least_pixels, settings.most_pixels) == (wanted.size.shortest_edge, wanted.size.longest_edge)
    assert settings.resample == {2: "bilinear", 3: "bicubic"}[wanted.resample]
    colour = np.uint8([10, 100, 250])
    pixel = wanted(np.broadcast_to(colour, (64, 64, 3)).copy())["pixel_values"][0][::32]
    np.testing.assert_allclose((colour / 255 - settings.mean) / settings.deviation, pixel, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "resample", "most"), [("gemma3", "bilinear", 42**2), ("qwen35", "bicubic", 1 << 20)]
)
def test_without_a_processor(copy_of, family, resample, most):
    folder = copy_of(family).path
    (folder / PROCESSOR).unlink()
    settings = load(folder).graph.tower.settings
    assert (settings.mean + settings.deviation, settings.resample, settings.most_pixels) == ([0.5] * 6, resample, most)


def assert_text_alone(case, *words, **options):
    checkpoint = assert_matches(case, **options)
    graph, (note,) = checkpoint.graph, checkpoint.notes
    assert graph.tower is None and all(word in note for word in ("text alone", *words))
    assert not any(step.mutual for step in of_kind(graph, Attention))
    assert all(step.axes is None for step in of_kind(graph, Rope))
    stored = load_file(case.path / "model.safetensors")
    assert checkpoint.ignored.keys() == {name for name in stored if "vis" in name or "projector" in name}
    return checkpoint


@pytest.mark.parametrize("family", ["gemma3", "qwen35"])
def test_text_only_and_a_tower_that_was_not_saved(copy_of, family):
    case = copy_of(family)
    (case.path / PROCESSOR).write_text("{")
    checkpoint = assert_text_alone(case, "--text-only", text_only=True)
    assert checkpoint.source["flags"] == {"text_only": True}
    edit_tensors(case.path, dict.fromkeys(checkpoint.ignored))
    assert_text_alone(case, "no vision tower")


@pytest.mark.parametrize(
    ("family", "vision", "outer", "word"),
    [
        ("qwen35", {"deepstack_visual_indexes": [1]}, {}, "deepstack"),
        ("qwen35", {"hidden_act": "silu"}, {}, "silu"),
        ("qwen35", {}, {"image_token_id": 300}, "image_token_id"),
        ("gemma3", {"model_type": "clip_vision_model"}, {}, "SigLIP"),
        ("gemma3", {}, {"mm_tokens_per_image": 16}, "mm_tokens_per_image"),
        ("gemma3", {}, {"model_type": "llava"}, "only the vision towers"),
    ],
)
def test_towers_that_are_not_implemented(copy_of, family, vision, outer, word):
    case = copy_of(family)
    edit_vision(case, **vision)
    edit_json(case.path / "config.json", **outer)
    assert_text_alone(case, word)


@pytest.mark.parametrize(
    ("tensors", "vision", "processor", "word"),
    [
        ({f"{UP}.bias": None}, {}, {}, "linear_fc1.bias is missing"),
        ({f"{UP}.weight": torch.ones(86, 40)}, {}, {}, "86 x 40"),
        ({"model.visual.merger.norm.bias": torch.full((48,), torch.nan)}, {}, {}, "NaN"),
        ({}, {"depth": 1}, {}, "no place"),
        ({}, {"num_heads": 5}, {}, "num_heads"),
        ({}, {"num_position_embeddings": 36}, {}, "pos_embed"),
        ({}, {}, {"patch_size": 14}, "patch_size"),
        ({}, {}, {"image_std": [1, 0, 1]}, "image_std"),
    ],
)
def test_a_damaged_tower_names_the_way_round(copy_of, tensors, vision, processor, word):
    case = copy_of("qwen35")
    edit_tensors(case.path, tensors)
    edit_vision(case, **vision)
    edit_json(case.path / PROCESSOR, **processor)
    assert_refused(case.path, word, "--text-only")
    assert load(case.path, text_only=True).graph.tower is None


def test_a_nan_that_shows_only_when_it_is_read(copy_of):
    case = copy_of("qwen35")
    edit_tensors(case.path, {f"{UP}.weight": lambda weight: weight * torch.nan})
    with pytest.raises(CompileError, match=r"NaN.*--text-only"):
        error_of(case, load(case.path))


def test_from_the_hub_with_the_tower_in_a_file_of_its_own(saved, tmp_path, monkeypatch):
    with in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        folder = shutil.copytree(saved["qwen35"].path, hub.root / "org/tiny")
        tensors = load_file(folder / "model.safetensors")
        apart = {name: tensor.clone() for name, tensor in tensors.items() if "visual" in name}
        save_file(apart, folder / "model_visual.safetensors")
        edit_tensors(folder, dict.fromkeys(apart))
        places = {name: "model_visual.safetensors" if name in apart else "model.safetensors" for name in tensors}
        edit_json(folder / "model.safetensors.index.json", weight_map=places)
        wanted = load(saved["qwen35"].path).graph.tower.settings
        assert load("org/tiny", dry_run=True).graph.tower.settings == wanted
        assert assert_sees(saved["qwen35"], "org/tiny").graph.tower.settings == wanted
    (folder / "model_visual.safetensors").write_bytes(b"cut")
    checkpoint = load(folder)
    assert checkpoint.graph.tower is None and "model_visual.safetensors was left out" in checkpoint.notes[0]
