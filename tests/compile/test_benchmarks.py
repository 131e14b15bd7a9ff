import json
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

import qcompile
import random_checkpoint
from http_share import steady_rate
from qcompile._checkpoint import load
from qcompile._fuse import fuse
from qcompile._reference import evaluate
from qcompile._stages import PermuteStage
from qrun._artifact import Artifact
from random_formats import FORMATS
from random_model import DEFAULT_SHAPES, RandomModel, llama_shapes, transformers_shapes
from serve_speed import Arrival
from support.editing import matrices, values
from support.marks import slow

BENCHMARKS = Path(random_checkpoint.__file__).parent
SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.fixture
def make(tmp_path):
    shapes = tmp_path / "shapes.json"
    shapes.write_text(json.dumps({"small": DEFAULT_SHAPES["Llama-3.1-8B"] | SMALL}))

    def run(name, *flags):
        arguments = [str(tmp_path / name), "--shapes", str(shapes), "--shape", "small", "--layers", "2", *flags]
        result = CliRunner().invoke(random_checkpoint.main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return tmp_path / name

    return run


def measured(script, *arguments):
    command = [sys.executable, BENCHMARKS / script, "--json", *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_the_default_shape_is_the_8b():
    tensors = RandomModel.make("Llama-3.1-8B", None, "bf16").tensors
    assert sum(tensor.size for tensor in tensors) == 2 * 8_030_261_248


def test_every_shape_can_be_laid_out(shared):
    shapes = shared / "model-shapes.json"
    for name in json.loads(shapes.read_bytes()):
        tensors = RandomModel.make(name, shapes, "gptq", layers=4).tensors
        assert {tensor.name.split(".layers.")[1][0] for tensor in tensors if ".qweight" in tensor.name} == set("0123")
        for tensor in {(t.dtype, len(t.shape)): t for t in sorted(tensors, key=lambda t: -t.size)}.values():
            assert tensor.rows().nbytes == tensor.size


def test_transformers_loads_a_random_checkpoint_and_its_logits_are_of_a_sane_size(make):
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(make("bf16", "--format", "bf16"), output_loading_info=True)
    assert not any(info.values())
    logits = model(torch.arange(50)[None]).logits.detach().float().numpy()
    assert 0.5 < np.std(logits) < 2


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_a_hollow_checkpoint_has_the_encodings_of_a_full_one(make, format):
    hollow, full = (
        load(make(name, "--format", format, *flags), dry_run=True).graph
        for name, flags in (("hollow", ["--hollow"]), ("full", []))
    )
    assert [each.encoding for each in matrices(hollow).values()] == [each.encoding for each in matrices(full).values()]


def test_the_lazy_build_has_the_weights_of_the_one_from_disk(make, tmp_path):
    def weights(path):
        return Artifact(path).image("cpu").weights.read_bytes()

    stored = weights(qcompile.compile(make("stored"), target="cpu", output=tmp_path / "artifact"))
    assert weights(make("lazy", "--lazy", "--target", "cpu")) == stored
    assert weights(make("other", "--lazy", "--target", "cpu", "--seed", "1")) != stored


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama_has_the_tensors_that_transformers_gives_it(tied):
    config = DEFAULT_SHAPES["Llama-3.1-8B"] | {"tie_word_embeddings": tied, "head_dim": 96}
    assert llama_shapes(config) == transformers_shapes(config)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_has_sane_weights_and_is_the_same_model_when_lazy(make, tmp_path, format):
    stored = load(make("stored", "--format", format))
    lazy = random_checkpoint.lazy_checkpoint(RandomModel.make("small", tmp_path / "shapes.json", format, 2))
    for name, matrix in matrices(stored.graph).items():
        weights = values(matrix) * matrix.columns**0.5
        assert abs(weights.mean()) < 0.06 and 0.65 < weights.std() < 1.5, name
        np.testing.assert_array_equal(values(matrices(lazy.graph)[name]), values(matrix))
    tokens = list(range(100, 140))
    np.testing.assert_allclose(*(evaluate(each.graph, tokens).logits for each in (stored, lazy)), atol=1e-4)
    permutes = sum(isinstance(stage, PermuteStage) for stage in fuse(stored.graph))
    assert permutes == (8 if format == "gptq-act-order" else 0)


def test_the_mix_of_q4_k_m():
    tensors = RandomModel.make("Llama-3.1-8B", None, "q4_k_m").tensors
    wide = [tensor.name for tensor in tensors if tensor.dtype == "Q6_K"]
    layers = [0, 1, 2, 3, 6, 9, 12, 15, 18, 21, 24, 27, 28, 29, 30, 31]
    modules = [f"model.layers.{layer}.{name}_proj" for layer in layers for name in ("self_attn.v", "mlp.down")]
    assert wide == [f"{module}.weight" for module in (*modules, "lm_head")]


def test_gguf_py_reads_the_same_weights(make):
    gguf = pytest.importorskip("gguf")
    path = make("stored", "--format", "q4_k_m") / "model.gguf"
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for ours, theirs in {"model.layers.0.mlp.up_proj": "blk.0.ffn_up.weight", "lm_head": "output.weight"}.items():
        expected = gguf.dequantize(stored[theirs].data, stored[theirs].tensor_type)
        np.testing.assert_array_equal(values(matrices(load(path).graph)[ours]), expected)


@slow
def test_format_speed(make, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    flags = ["--shapes", tmp_path / "shapes.json", "--shape=small", "--layers=2", "--target=cpu", "--context=32"]
    command = [sys.executable, BENCHMARKS / "format_speed.py", "awq", "gptq", "--json", "--jobs=2", *flags]
    printed = subprocess.run([*command, "--scratch", scratch], stdout=subprocess.PIPE, check=True).stdout
    gptq, awq = map(json.loads, printed.splitlines())
    quantized, head = 2 * 256 * (256 + 128 + 128 + 256 + 3 * 512), 512 * 256 * 2
    assert awq["source_bytes_per_token"] == quantized * (4 + 20 / 128) / 8 + head
    assert gptq["share_of_gptq"] == 1 and 1 < awq["packed_ratio"] < 1.15
    assert awq["share_of_gptq"] == pytest.approx(awq["source_bytes_per_second"] / gptq["source_bytes_per_second"])
    assert not any(scratch.iterdir())


def test_serve_speed(pristine):
    result = measured("serve_speed.py", pristine, "--context=50", "--tokens=200", "--streams=3", "--bandwidth=10")
    target = Artifact(pristine).report()["targets"]["cpu"]
    one, three = result["decode"]
    assert (one["streams"], three["streams"]) == (1, 3)
    step_bytes = target["weight_bytes_per_token"] + 150 * target["cache_bytes_per_token"]
    assert one["bandwidth_share"] == pytest.approx(one["tokens_per_second"] * step_bytes / 10e9)


def test_the_steady_rate_leaves_out_the_time_when_streams_start_and_end():
    early = [Arrival(-9, 1), *(Arrival(step / 4, step + 2) for step in range(12))]
    late = [*(Arrival(step / 4, step - 1) for step in range(2, 12, 2)), Arrival(60, 12)]  # two tokens to a chunk
    assert steady_rate([early, late], 8) == 8
    with pytest.raises(click.ClickException, match="ended before"):
        steady_rate([early[:5], late], 8)


@slow
def test_http_share(pristine):
    command = [sys.executable, BENCHMARKS / "http_share.py", pristine, "--context=40", "--tokens=100", "--streams=1"]
    greedy, sampled = map(json.loads, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines())
    assert (greedy["temperature"], sampled["temperature"]) == (0, 1)
    assert sampled["share"] == sampled["http"] / sampled["engine"]


@slow
def test_compile_cost(tiny, tmp_path):
    result = measured("compile_cost.py", tiny.path, "--target=cpu", "-o", tmp_path / "kept")
    assert 0.05 < result["peak_private_gigabytes"] < 4
    assert Artifact(tmp_path / "kept").targets == ["cpu"]
