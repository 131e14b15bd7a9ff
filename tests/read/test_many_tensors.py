"""What keeps a checkpoint of 300,000 tensors quick to open, and its report short."""

import json

import pytest
import torch

from qcompile import _report
from qcompile._checkpoint import load
from qcompile._containers.tensor import File
from support import schemes
from support.editing import assert_matches, assert_refused, edit_tensors


@pytest.mark.parametrize(
    ("scheme", "part"), [(schemes.modelopt(), "weight_scale_2"), (schemes.ct_nvfp4(), "weight_global_scale")]
)
def test_global_scales_are_read_with_the_rows(tmp_path, monkeypatch, scheme, part):
    case, name = schemes.quantized(tmp_path, scheme), f"model.layers.0.mlp.up_proj.{part}"
    sizes, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, start, size: sizes.append(size) or read(file, start, size))
    load(tmp_path, dry_run=True)
    assert 4 not in sizes
    assert_matches(case)
    for spoiled, word in ((torch.tensor(float("nan")), "NaN"), (torch.ones(2), "[2]")):
        edit_tensors(tmp_path, {name: spoiled})
        assert_refused(tmp_path, name, word)


def test_a_long_list_of_ignored_tensors_becomes_ranges(tmp_path):
    schemes.quantized(tmp_path, schemes.modelopt())
    checkpoint = load(tmp_path)
    checkpoint.ignored.clear()
    name = "model.layers.{}.mlp.experts.{}.up_proj.input_scale"
    checkpoint.ignored.update({name.format(layer, index): "unused" for layer in (0, 1, 3) for index in range(1000)})
    checkpoint.ignored["lm_head.weight"] = "a copy"
    facts = _report.model(checkpoint, ["cpu"])
    assert facts["ignored_count"] == 3001
    assert facts["ignored_tensors"] == {name.format("{0-1,3}", "{0-999}"): "unused", "lm_head.weight": "a copy"}

    checkpoint.ignored.update({f"visual.part{index}": "unused" for index in range(20_000)})
    facts = _report.model(checkpoint, ["cpu"])
    assert facts["ignored_count"] == 23_001 and len(json.dumps(facts)) < 100_000
