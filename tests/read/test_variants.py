"""Checkpoints as people have them give the same graph and text as the tidy original."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile._checkpoint import load
from support import checkpoints
from support.checkpoints import BOS, EOS, SIZES, Case
from support.editing import assert_matches, assert_refused, edit_json, edit_tensors, outcome

INDEX = "model.safetensors.index.json"
QWEN_VISION = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
CLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CLIP |= {"image_size": 28, "patch_size": 14}
THREE_AXES = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 6, 6]}
WRAPPERS = {
    "llava": ({"model_type": "llama"}, CLIP),
    "idefics3": ({"model_type": "llama", "pad_token_id": 0}, CLIP),
    "llava_onevision": ({"model_type": "qwen2"}, CLIP),
    "qwen2_vl": ({"rope_parameters": THREE_AXES}, QWEN_VISION),
    "qwen2_5_vl": ({"rope_parameters": THREE_AXES}, QWEN_VISION),
    "qwen3_vl": ({"rope_parameters": THREE_AXES | {"mrope_interleaved": True}, "head_dim": 32}, QWEN_VISION),
}


def multimodal(folder, kind, **options):
    """Saved by transformers, whose own forward pass on text is the oracle."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    text, vision = json.loads(json.dumps(WRAPPERS[kind]))
    text = SIZES | {"bos_token_id": BOS, "eos_token_id": EOS} | text
    config = AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn(parameter.shape) * 0.1
    checkpoints.safetensors(folder)
    model.save_pretrained(folder, **options)
    case = Case(folder, model)
    case.tokens = list(range(1, 256, 6))
    return case


def rename(folder, body, head="lm_head."):
    tensors = load_file(folder / "model.safetensors")
    names = {name: name.replace("model.", body, 1).replace("lm_head.", head) for name in tensors}
    save_file({names[name]: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def wrap(folder, **outer):
    inner = json.loads((folder / "config.json").read_text())
    kept = {key: inner.pop(key) for key in ("quantization_config", "dtype", "eos_token_id") if key in inner}
    config = {"model_type": "novel_vl", "architectures": ["NovelForConditionalGeneration"], "text_config": inner}
    (folder / "config.json").write_text(json.dumps(config | kept | outer))


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_multimodal_models_on_text(tmp_path, kind, original_names):
    checkpoint = assert_matches(multimodal(tmp_path, kind, save_original_format=original_names))
    assert checkpoint.ignored and all("images" in reason for reason in checkpoint.ignored.values())
    assert any("text alone" in note for note in checkpoint.notes)


def test_the_flat_config_of_qwen2_vl(tmp_path):
    case = multimodal(tmp_path, "qwen2_vl")
    old = {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"], "rope_theta": 1000.0}
    old["rope_scaling"] = {"type": "mrope", "mrope_section": [4, 6, 6]}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | old))
    assert_matches(case)


@pytest.mark.parametrize("kind", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_class_defaults_of_a_wrapped_model(tmp_path, kind):
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(kind).text_config
    left_out = {key: getattr(defaults, key) for key in ("rope_parameters", "rms_norm_eps", "max_position_embeddings")}
    checkpoints.safetensors(tmp_path, "qwen3" if kind == "qwen3_vl" else "qwen2", **left_out)
    before = outcome(load(tmp_path))
    text = {"num_hidden_layers": 2, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "text_config": text}))
    assert outcome(load(tmp_path)) == before


@pytest.mark.parametrize("write", [checkpoints.safetensors, checkpoints.gptq])
@pytest.mark.parametrize(
    ("body", "head"),
    [
        ("model.language_model.", "lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("_orig_mod.model.", "_orig_mod.lm_head."),
        ("", "lm_head."),
    ],
)
def test_prefixes(tmp_path, write, body, head):
    write(tmp_path, "qwen3")
    before = load(tmp_path)
    wanted = outcome(before)
    rename(tmp_path, body, head)
    assert outcome(load(tmp_path)) == wanted
    wrap(tmp_path)
    edit_tensors(tmp_path, {"model.visual.blocks.0.attn.qkv.weight": torch.ones(2, 2)})
    after = load(tmp_path)
    assert (outcome(after), after.dtype) == (wanted, before.dtype)
    assert list(after.ignored) == ["model.visual.blocks.0.attn.qkv.weight"]


@pytest.mark.parametrize(
    ("inner", "outer", "tensor", "words"),
    [
        ({"rope_parameters": THREE_AXES}, {}, None, ["mrope_section"]),
        ({"rope_scaling": {"type": "mrope"}}, {}, None, ["'mrope'"]),
        ({"rope_scaling": {"long_factor": [2]}}, {}, None, ["no rope_type"]),
        ({}, {"rope_scaling": {"type": "linear", "factor": 2}}, None, ["differs between", "text_config"]),
        ({}, {"final_logit_softcapping": 30}, None, ["final_logit_softcapping"]),
        ({}, {"architectures": ["NovelForSequenceClassification"]}, None, ["SequenceClassification"]),
        ({"model_type": "mllama_text_model"}, {}, None, ["mllama_text_model"]),
        ({"model_type": None}, {}, None, ["text_config has no model_type"]),
        ({}, {}, "model.language_model.layers.0.visual.gate", ["layers.0.visual.gate", "no place"]),
        ({}, {}, "model.norm.weight", ["language_model.norm.weight", "no place"]),
        ({}, {}, "talker.embed_tokens.weight", ["several language models"]),
    ],
)
def test_real_differences_in_a_wrapper_are_refused(tmp_path, inner, outer, tensor, words):
    checkpoints.safetensors(tmp_path)
    edit_json(tmp_path / "config.json", **inner)
    rename(tmp_path, "model.language_model.")
    wrap(tmp_path, **outer)
    edit_tensors(tmp_path, {tensor: torch.ones(128)} if tensor else {})
    assert_refused(tmp_path, *words)


def test_quantization_settings_in_a_side_file(tmp_path):
    checkpoints.gptq(tmp_path, sym=False, version=2)
    before, config = outcome(load(tmp_path)), json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    edit_json(tmp_path / "quantize_config.json", **config["quantization_config"])
    edit_json(tmp_path / "config.json", "quantization_config")
    assert outcome(load(tmp_path)) == before


def test_heads_for_training_and_drafting_are_listed(tmp_path):
    case = checkpoints.safetensors(tmp_path)
    extras = {name: torch.ones(1, 128) for name in ("v_head.summary.weight", "mtp.fc.weight")}
    edit_tensors(tmp_path, extras)
    assert assert_matches(case).ignored.keys() == extras.keys()


@pytest.fixture
def sharded(tmp_path):
    return checkpoints.safetensors(tmp_path / "model", shard_size="200KB")


def test_stale_shards_beside_the_index(sharded, tmp_path):
    for file in checkpoints.safetensors(tmp_path / "old", seed=1, shard_size="400KB").path.glob("*.safetensors"):
        shutil.copy(file, sharded.path)
    assert assert_matches(sharded).notes == []
    (sharded.path / INDEX).unlink()
    assert_refused(sharded.path, "several sets", "Name the file")


def test_a_stale_index(sharded, tmp_path):
    shutil.copy(checkpoints.safetensors(tmp_path / "old", shard_size="400KB").path / INDEX, sharded.path)
    assert "names none of the shards" in assert_matches(sharded).notes[0]


def test_one_file_outranks_shards_with_a_note(sharded, tmp_path):
    single = checkpoints.safetensors(tmp_path / "single", seed=1)
    shutil.copy(single.path / "model.safetensors", sharded.path)
    assert "not the shards" in assert_matches(single, sharded.path).notes[0]
    assert_matches(sharded, min(sharded.path.glob("model-*")))


def test_consolidated_weights_beside_shards_with_no_index(sharded):
    (sharded.path / INDEX).unlink()
    (sharded.path / "consolidated.safetensors").write_text("not ours")
    assert_matches(sharded)


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.norm.weight"])  # in the first shard, and the last
def test_a_tensor_in_two_shards(sharded, name, equal):
    other = sorted(sharded.path.glob("*.safetensors"))[1]
    held = {key: tensor.clone() for key, tensor in load_file(other).items()}
    assert name not in held
    save_file(held | {name: torch.from_numpy(sharded.weights[name]).bfloat16() * (1 if equal else 2)}, other)
    assert list(assert_matches(sharded).ignored) == [f"{name} in {other.name}"]
    (sharded.path / INDEX).unlink()
    if equal:
        assert_matches(sharded)
    else:
        assert_refused(sharded.path, name, other.name, "other values")


def test_an_index_that_lists_more_than_the_shards_hold(sharded):
    places = json.loads((sharded.path / INDEX).read_text())["weight_map"]
    edit_json(sharded.path / INDEX, weight_map=places | {"lm_head.bias": places["lm_head.weight"]})
    assert "lm_head.bias" in assert_matches(sharded).notes[0]


def test_a_header_that_names_a_tensor_twice(tmp_path):
    file = checkpoints.safetensors(tmp_path).path / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b"layers.1.mlp.up_proj", b"layers.0.mlp.up_proj"))
    assert_refused(tmp_path, "two different entries", "layers.0.mlp.up_proj")


def test_a_folder_above_the_model(sharded, tmp_path):
    assert_refused(tmp_path, "Did you mean PATH/model?")
