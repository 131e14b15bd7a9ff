"""The scales of an FP8 cache, in each quantizer's spelling."""

import math
import shutil

import pytest
import torch

from qcompile._checkpoint import load
from qcompile._graph import Attention, LatentAttention
from support import checkpoints, families
from support.editing import edit_json, edit_tensors

ATTENTION = "model.layers.1.self_attn"
COMPRESSED = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"type": "float", "num_bits": 8}}
MODELOPT = {"quant_method": "modelopt", "quantization": {"kv_cache_quant_algo": "FP8"}}
PLAIN = {"k_scale": 0.5, "v_scale": 0.25}
OUTPUTS = {"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}


def quark(dtype):
    return {"quant_method": "quark", "layer_quant_config": {"*k_proj": {"output_tensors": {"dtype": dtype}}}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.safetensors(tmp_path_factory.mktemp("plain")).path


def loaded(folder, settings, scales, **options):
    edit_json(folder / "config.json", quantization_config=settings)
    edit_tensors(folder, {f"{ATTENTION}.{name}": torch.tensor(value) for name, value in scales.items()})
    checkpoint = load(folder, **options)
    return checkpoint, [step for step in checkpoint.graph.operations if isinstance(step, Attention | LatentAttention)]


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "scales", "wanted"),
    [
        (COMPRESSED, PLAIN, (0.5, 0.25)),
        (COMPRESSED, {"k_scale": [[[0.125]], [[0.5]]], "v_scale": [[[0.25]], [[0.125]]]}, (0.5, 0.25)),
        (MODELOPT, {"k_proj.k_scale": 0.5, "v_proj.v_scale": [0.25]}, (0.5, 0.25)),
        (quark("fp8_e4m3"), OUTPUTS, (0.5, 0.25)),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, OUTPUTS, (0.5, 0.25)),
        ({"quant_method": "fp8"}, {"kv_scale": 2.0}, (2, 2)),
        (None, {"attn.k_scale": 0.5, "attn.v_scale": 0.25}, (0.5, 0.25)),
    ],
)
def test_spellings(folder, settings, scales, wanted):
    checkpoint, (first, second) = loaded(folder, settings, scales)
    assert (first.cache_scales, second.cache_scales, checkpoint.ignored) == (None, wanted, {})


@pytest.mark.parametrize(
    ("settings", "scales", "word"),
    [
        (COMPRESSED | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}, PLAIN, None),
        (MODELOPT | {"quantization": {"kv_cache_quant_algo": "NVFP4"}}, PLAIN, None),
        (quark("int8"), OUTPUTS, None),
        ({"quant_method": "compressed-tensors"}, OUTPUTS, None),
        (COMPRESSED, PLAIN | {"v_scale": math.nan}, "not finite"),
        (COMPRESSED, PLAIN | {"k_scale": [1.0, 0.0]}, "not from"),
        (COMPRESSED, PLAIN | {"k_scale": -1.0}, "not from"),
        (COMPRESSED, PLAIN | {"k_scale": 3}, "I64"),
        (COMPRESSED, {"k_scale": 0.5}, "only one"),
        (MODELOPT, PLAIN | {"k_proj.k_bias": [0.0, 1.0]}, "offset"),
    ],
)
def test_scales_that_are_not_used(folder, settings, scales, word):
    checkpoint, (_, second) = loaded(folder, settings, scales)
    assert second.cache_scales is None and len(checkpoint.ignored) == len(scales)
    assert [word in note for note in checkpoint.notes if "are not used" in note] == [True] * bool(word)


def test_the_scale_of_the_keys_follows_a_gain_that_moves_to_the_scores(folder):
    stretched = {"rope_scaling": {"rope_type": "yarn", "factor": 4, "attention_factor": 2}}
    _, (_, second) = loaded(folder, COMPRESSED, PLAIN, hf_overrides=stretched)
    assert second.cache_scales == (0.25, 0.25)


def test_a_latent_takes_the_scale_of_the_keys(tmp_path):
    checkpoint, (first, second) = loaded(families.saved(tmp_path, "deepseek_v3").path, COMPRESSED, PLAIN)
    assert (first.cache_scale, second.cache_scale, list(checkpoint.ignored)) == (None, 0.5, [f"{ATTENTION}.v_scale"])
