"""YaRN and --hf-overrides, against transformers models that were built with the same settings."""

import json

import numpy as np
import pytest

from qcompile._checkpoint import load
from qcompile._errors import CompileError
from qcompile._graph import Attention, Rope
from support import checkpoints
from support.checkpoints import LLAMA3_ROPE
from support.editing import assert_matches, assert_refused, edit_json, outcome

THETA = {"rope_theta": 1000.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
VARIATIONS = [
    {},
    {"truncate": False},
    {"beta_fast": 8.0, "beta_slow": 2.0},
    {"attention_factor": 1.3},
    {"mscale": 1.5, "mscale_all_dim": 0.5},
    {"factor": 64.0, "original_max_position_embeddings": 8},
]


def write(writer, folder, architecture="qwen3", **config):
    if writer == "gguf":
        pytest.importorskip("gguf")
    return getattr(checkpoints, writer)(folder, architecture, **config)


def first(checkpoint, kind):
    return next(step for step in checkpoint.graph.operations if isinstance(step, kind))


@pytest.mark.parametrize("variation", VARIATIONS)
def test_yarn_in_the_config(tmp_path, variation):
    checkpoint = assert_matches(checkpoints.safetensors(tmp_path, "qwen2", rope_parameters=THETA | YARN | variation))
    assert (checkpoint.graph.context, checkpoint.notes) == (512, [])


@pytest.mark.parametrize("variation", VARIATIONS[:4])
def test_yarn_in_gguf_keys(tmp_path, variation):
    def edit(writer):
        writer.add_string("qwen3.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(4.0)
        writer.add_rope_scaling_orig_ctx_len(128)
        for key, value in variation.items():
            add = writer.add_bool if key == "truncate" else writer.add_float32
            add(f"qwen3.rope.scaling.yarn_{key.replace('attention', 'attn')}", value)

    assert_matches(write("gguf", tmp_path, rope_parameters=THETA | YARN | variation, edit=edit))


def test_an_attn_factor_that_cancels_the_gain(tmp_path):
    case = checkpoints.safetensors(tmp_path / "a", "qwen3", rope_parameters=THETA | YARN | {"attention_factor": 1.0})
    cancelling = 1 / (1 + 0.1 * np.log(4))
    edit_json(case.path / "config.json", rope_parameters=THETA | YARN | {"attn_factor": cancelling})
    assert "attn_factor" in assert_matches(case).notes[0]

    def edit(writer):
        writer.add_string("qwen3.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(4.0)
        writer.add_float32("qwen3.rope.scaling.yarn_attn_factor", cancelling)

    assert first(load(write("gguf", tmp_path, edit=edit).path), Attention).scale == pytest.approx(32**-0.5)


@pytest.mark.parametrize("writer", ["safetensors", "gptq", "gguf"])
@pytest.mark.parametrize("stored", [{"rope_type": "default"} | THETA, LLAMA3_ROPE | THETA])
def test_an_override_replaces_the_rope_in_every_container(tmp_path, writer, stored):
    path = write(writer, tmp_path / "stored", "llama", rope_parameters=stored).path
    wanted = write(writer, tmp_path / "wanted", "llama", rope_parameters=THETA | YARN)
    old_spelling = {"type" if key == "rope_type" else key: value for key, value in YARN.items()}
    for overrides in (
        {"rope_scaling": YARN},
        json.dumps({"rope_scaling": old_spelling}),
        {"text_config": {"rope_parameters": YARN | THETA}},
    ):
        assert_matches(wanted, path, hf_overrides=overrides)
    plain = write(writer, tmp_path / "plain", "llama", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    assert_matches(plain, path, hf_overrides={"rope_scaling": None, "rope_theta": 50})


def test_an_override_for_onnx(shared):
    pytest.importorskip("onnx")
    folder = shared / "checkpoints/formats/onnx-int4-llama"
    path = folder / json.loads((folder / "case.json").read_text())["entry"]
    linear = {"rope_scaling": {"rope_type": "linear", "factor": 2}, "rope_theta": 100}
    frequencies = first(load(path, hf_overrides=linear), Rope).frequencies
    assert np.allclose(frequencies, 100 ** -(np.arange(len(frequencies)) / len(frequencies)) / 2)


def test_an_override_adjusts_the_rope_that_is_there(tmp_path):
    path = checkpoints.safetensors(tmp_path / "stored", rope_parameters=LLAMA3_ROPE).path
    wanted = checkpoints.safetensors(tmp_path / "wanted", rope_parameters=LLAMA3_ROPE | {"factor": 2.0} | THETA)
    assert_matches(wanted, path, hf_overrides={"rope_scaling": {"factor": 2}} | THETA)
    baked = write("gguf", tmp_path, "llama", rope_parameters=LLAMA3_ROPE).path
    assert_refused(baked, "rope_freqs.weight", "rope_type", hf_overrides=THETA)


def test_yarn_stretches_the_context_unless_it_is_stated(tmp_path):
    checkpoints.safetensors(tmp_path, "qwen3")
    yarn = {"rope_scaling": YARN | {"original_max_position_embeddings": 400}}
    stretched = load(tmp_path, hf_overrides=yarn)
    assert stretched.graph.context == 1600 and "1,600" in stretched.notes[0]
    for context in (100, 1000, 4000):
        assert load(tmp_path, hf_overrides=yarn | {"max_position_embeddings": context}).graph.context == context
    edit_json(tmp_path / "config.json", **yarn)
    assert outcome(load(tmp_path)) == outcome(stretched)


def test_a_window_that_the_stretched_context_outgrows(tmp_path):
    checkpoints.safetensors(tmp_path, sliding_window=512)
    graph = load(tmp_path, hf_overrides={"rope_scaling": YARN | {"factor": 8}}).graph
    assert [step.window for step in graph.operations if hasattr(step, "window")] == [512, 512]


def test_other_keys(tmp_path):
    case = checkpoints.gptq(tmp_path, sym=False, version=2, rms_norm_eps=0.01)
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"] | {"checkpoint_format": "gptq"}
    edit_json(
        tmp_path / "config.json", rms_norm_eps=1, model_type="novel", quantization_config=settings, use_cache=True
    )
    overrides = {"rms_norm_eps": 0.01, "model_type": "llama", "eos_token_id": [7], "use_cache": True}
    checkpoint = assert_matches(
        case, hf_overrides=overrides | {"quantization_config": {"checkpoint_format": "gptq_v2"}}
    )
    assert 7 in checkpoint.text.stop_ids


@pytest.mark.parametrize("writer", ["safetensors", "gguf"])
@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"rope_scalling": YARN}, ["rope_scalling", "no effect"]),
        ({"rope_scaling": YARN | {"beta_fats": 8}}, ["rope_scaling.beta_fats", "no effect"]),
        ({"rope_scaling": {"rope_type": "default", "factor": 4}}, ["rope_scaling.factor", "no effect"]),
        ({"sliding_window": 8}, ["sliding_window", "no effect"]),
        ({"torch_dtype": "float16"}, ["Use --dtype"]),
        ({"quantization_config": {"bits": 4}}, ["quantization_config.bits", "no effect"]),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, ["with --hf-overrides", "'dynamic'"]),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, ["extrapolation_factor"]),
        ({"rope_scaling": {"rope_type": "yarn"}}, ["has no factor"]),
        ({"rope_scaling": "yarn"}, ["must be an object"]),
        ({"hidden_act": "gelu"}, ["'gelu'"]),
        ({"num_hidden_layers": 1}, ["no place"]),
        ("{rope_theta: 5}", ["not valid JSON", "Quote"]),
        ('{"rope_theta": NaN}', ["not valid JSON"]),
        ("[1]", ["not a JSON object"]),
    ],
)
def test_an_override_is_never_dropped(tmp_path, writer, overrides, words):
    assert_refused(write(writer, tmp_path).path, *words, hf_overrides=overrides)


def test_a_factor_alone_is_refused_where_there_is_no_scaling(tmp_path):
    for writer in ("safetensors", "gguf"):
        with pytest.raises(CompileError, match="rope_type"):
            load(write(writer, tmp_path / writer).path, hf_overrides={"rope_scaling": {"factor": 4}})
