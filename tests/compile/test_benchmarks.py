import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import qcompile
import random_checkpoint
from qrun._artifact import Artifact
from random_model import DEFAULT_SHAPES, RandomModel

BENCHMARKS = Path(random_checkpoint.__file__).parent
SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 384,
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
            assert (tensor.array().shape, tensor.array().nbytes) == (tensor.shape, tensor.size)


def test_transformers_loads_a_random_checkpoint_and_its_logits_are_of_a_sane_size(make):
    import torch
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(make("bf16", "--format", "bf16"), output_loading_info=True)
    assert not any(info.values())
    logits = model(torch.arange(50)[None]).logits.detach().float().numpy()
    assert 0.5 < np.std(logits) < 2


def test_the_lazy_build_has_the_weights_of_the_one_from_disk(make, tmp_path):
    def weights(path):
        return Artifact(path).image("cpu").weights.read_bytes()

    stored = weights(qcompile.compile(make("stored"), target="cpu", output=tmp_path / "artifact"))
    assert weights(make("lazy", "--lazy", "--target", "cpu")) == stored
    assert weights(make("other", "--lazy", "--target", "cpu", "--seed", "1")) != stored


def test_serve_speed(pristine):
    result = measured("serve_speed.py", pristine, "--context=50", "--tokens=200", "--streams=3", "--bandwidth=10")
    target = Artifact(pristine).report()["targets"]["cpu"]
    one, three = result["decode"]
    assert (one["streams"], three["streams"]) == (1, 3)
    step_bytes = target["weight_bytes_per_token"] + 150 * target["cache_bytes_per_token"]
    assert one["bandwidth_share"] == pytest.approx(one["tokens_per_second"] * step_bytes / 10e9)


def test_compile_cost(tiny, tmp_path):
    result = measured("compile_cost.py", tiny.path, "--target=cpu", "-o", tmp_path / "kept")
    assert 0.05 < result["peak_private_gigabytes"] < 4
    assert Artifact(tmp_path / "kept").targets == ["cpu"]
