"""Every format gives exactly the values that an independent tool reads from the same file."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file

import qcompile
import qrun
from qcompile import _formats
from qcompile._checkpoint import load
from support import checkpoints, schemes
from support.editing import (
    assert_matches,
    assert_refused,
    edit_json,
    edit_quantization,
    edit_tensors,
    matrices,
    values,
)

UP = "model.layers.1.mlp.up_proj"
GGUF_TYPES = {
    "F32": "f32",
    "F16": "f16",
    "BF16": "bf16",
    "Q4_0": "int4_g32_f16",
    "Q4_1": "int4_g32_f16_min",
    "Q5_0": "int5_g32_f16",
    "Q5_1": "int5_g32_f16_min",
    "Q8_0": "int8_g32_f16",
}


def assert_exact(case, encoding):
    """Whole, and in random spans from several threads."""
    found, weights, rng = matrices(load(case.path).graph), case.weights, np.random.default_rng(0)
    assert {f"{name}.weight" for name in found} == {name for name, array in weights.items() if array.ndim == 2}
    assert str(found[UP].encoding) == encoding
    with ThreadPoolExecutor(4) as pool:
        for name, matrix in found.items():
            spans = [(0, matrix.rows), (matrix.rows - 1, matrix.rows)]
            spans += [sorted(rng.choice(matrix.rows, 2, replace=False).tolist()) for _ in range(4)]
            for span, block in zip(spans, pool.map(matrix.read, *zip(*spans, strict=True)), strict=True):
                assert block.codes.flags.c_contiguous
                np.testing.assert_array_equal(block.weights(), weights[f"{name}.weight"][slice(*span)], name)


@pytest.mark.parametrize(("dtype", "encoding"), [("bfloat16", "bf16"), ("float16", "f16"), ("float32", "f32")])
@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_plain(tmp_path, dtype, encoding, shard_size):
    case = checkpoints.safetensors(tmp_path, dtype=dtype, shard_size=shard_size, intermediate_size=101)
    assert_exact(case, encoding)
    assert load(case.path).dtype == encoding


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf_against_gguf_py(tmp_path, kind):
    pytest.importorskip("gguf")
    assert_exact(checkpoints.gguf(tmp_path, types=kind), GGUF_TYPES[kind])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("group_size", "group"), [(16, 16), (32, 32), (80, 80), (128, 128), (-1, 128), (1024, 128)])
def test_gptq(tmp_path, version, sym, group_size, group):
    case = checkpoints.gptq(tmp_path, group_size=group_size, sym=sym, version=version, intermediate_size=200)
    assert_exact(case, f"int4_g{group}_f16" + ("" if sym else "_zero"))


def test_gptq_written_by_the_real_tool(shared):
    for case, added in (("core/gptq-w4-llama", 1), ("formats/gptq-v2-asym-qwen3", 0)):
        folder = shared / "checkpoints" / case / "model"
        with safe_open(folder / "model.safetensors", "np") as file:
            words, zeros, scales, groups = (
                file.get_tensor(f"{UP}.{p}") for p in ("qweight", "qzeros", "scales", "g_idx")
            )
        o, i = np.indices((words.shape[1], len(groups)))
        codes, points = words[i // 8, o] >> i % 8 * 4 & 15, (zeros[groups[i], o // 8] >> o % 8 * 4 & 15) + added
        np.testing.assert_array_equal(values(matrices(load(folder).graph)[UP]), (codes - points) * scales[groups[i], o])


def test_version_1_zero_points_of_zero(tmp_path):
    """GPTQModel makes version 1 by subtracting 0x11111111 from each word, borrows and all."""
    checkpoints.gptq(tmp_path, sym=False, version=1)
    points = np.random.default_rng(0).integers(16, size=(2, 192))
    stored = (checkpoints.pack_nibbles(points).view(np.uint32) - np.uint32(0x11111111)).view(np.int32)
    edit_tensors(tmp_path, {f"{UP}.qzeros": torch.from_numpy(stored)})
    np.testing.assert_array_equal(matrices(load(tmp_path).graph)[UP].read(3, 192).offsets, points.T[3:])


@pytest.mark.parametrize(("version", "claimed"), [(1, "gptq_v2"), (2, "gptq")])
def test_symmetric_gptq_that_names_the_wrong_version(tmp_path, version, claimed):
    case = checkpoints.gptq(tmp_path, version=version)
    edit_quantization(tmp_path, checkpoint_format=claimed)
    assert_matches(case)


@pytest.mark.parametrize("claim", [{"group_size": 128}, {"desc_act": True}, {"sym": True}, {"bits": 8}])
def test_gptq_tensors_outrank_its_settings(tmp_path, claim):
    case = checkpoints.gptq(tmp_path, group_size=32, sym=False)
    edit_quantization(tmp_path, **claim)
    assert_matches(case)


@pytest.mark.parametrize("group_size", [-1, 32, 80])
def test_old_gptq_with_a_side_file_zero_biases_and_no_g_idx(tmp_path, group_size):
    case = checkpoints.gptq(tmp_path, group_size=group_size, sym=False)
    edit_json(tmp_path / "config.json", "quantization_config")
    edit_json(tmp_path / "quantize_config.json", bits=4, group_size=group_size, desc_act=False, sym=False)
    indices = [name for name in load_file(tmp_path / "model.safetensors") if name.endswith("g_idx")]
    edit_tensors(tmp_path, dict.fromkeys(indices) | {f"{UP}.bias": torch.zeros(192)})
    assert all(getattr(step, "bias", None) is None for step in assert_matches(case).graph.operations)


def test_side_file_supplies_the_version(tmp_path):
    case = checkpoints.gptq(tmp_path, sym=False, version=2)
    edit_quantization(tmp_path, checkpoint_format=None)
    edit_json(tmp_path / "quantize_config.json", checkpoint_format="gptq_v2")
    assert_matches(case)


def test_side_file_that_contradicts_the_config(tmp_path):
    checkpoints.gptq(tmp_path, sym=False, version=2)
    edit_json(tmp_path / "quantize_config.json", checkpoint_format="gptq")
    assert_refused(tmp_path, "quantize_config.json", "checkpoint_format")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"g_idx": lambda index: index[8:]}, ["g_idx", "[120]"]),
        ({"qzeros": lambda zeros: zeros.repeat(1, 3)}, ["qzeros", "2, 3, 4 or 8 bits"]),
        ({"qweight": lambda words: words.float()}, ["qweight", "I32"]),
        ({"scales": lambda scales: scales[:1]}, ["scales", "[2, 192]"]),
        ({"scales": lambda scales: scales.index_fill(1, torch.tensor(7), torch.nan)}, ["scales", "NaN"]),
        ({"scales": lambda scales: scales.index_fill(1, torch.tensor(7), -torch.inf)}, ["scales", "infinite"]),
        ({"scales": None}, ["scales", "missing"]),
        ({"qzeros": None}, ["qzeros", "missing"]),
    ],
)
def test_bad_gptq_tensors(tmp_path, changes, words):
    checkpoints.gptq(tmp_path)
    edit_tensors(tmp_path, {f"{UP}.{part}": change for part, change in changes.items()})
    assert_refused(tmp_path, UP, *words)


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"quant_method": "aqlm"}, "'aqlm'"),
        ({"quant_method": None}, "qweight"),
        ({"checkpoint_format": "bitblas"}, "'bitblas'"),
        ({"is_marlin_format": True}, "'marlin'"),
    ],
)
def test_unknown_schemes(tmp_path, settings, word):
    checkpoints.gptq(tmp_path)
    edit_quantization(tmp_path, **settings)
    assert_refused(tmp_path, word, "Q4_0", "GPTQ", "--quantize")


def test_group_too_small(tmp_path):
    assert_refused(checkpoints.gptq(tmp_path, group_size=8).path, "group size of 8")


def test_unknown_types(tmp_path):
    checkpoints.safetensors(tmp_path)
    edit_tensors(tmp_path, {f"{UP}.weight": lambda weight: weight.to(torch.float8_e4m3fn)})
    assert_refused(tmp_path, UP, "F8_E4M3", "BF16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", [f"{UP}.weight", "model.norm.weight"])
def test_weights_that_are_not_finite(tmp_path, dtype, bad, name):
    checkpoints.safetensors(tmp_path, dtype=dtype)
    edit_tensors(tmp_path, {name: lambda weight: weight.index_fill(0, torch.tensor(9), bad)})
    assert_refused(tmp_path, name, "NaN or infinite")


@pytest.mark.parametrize(("offset", "word"), [(0, "scales"), (2, "minimums")])
def test_gguf_blocks_that_are_not_finite(tmp_path, offset, word):
    gguf = pytest.importorskip("gguf")
    path = checkpoints.gguf(tmp_path, types="Q4_1").path
    tensor = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "blk.0.attn_q.weight")
    tensor.data[5, offset : offset + 2] = np.float16([np.nan]).view(np.uint8)
    assert_refused(path, "blk.0.attn_q.weight", word)


def test_a_new_format_is_one_file(tmp_path, monkeypatch, request):
    """The file is the example in the docs, and it takes the model all the way to a served answer."""

    def write(rng, rows, columns):
        codes, steps = rng.integers(-127, 128, (rows, columns), np.int8), rng.uniform(5e-4, 2e-3, rows).astype("f4")
        return {"codes": codes, "steps": steps}, codes * steps[:, None]

    case = schemes.quantized(tmp_path / "model", schemes.Scheme({"quant_method": "row-int8"}, write))
    assert_refused(case.path, "'row-int8'")
    page = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    (tmp_path / "row_int8.py").write_text(page.partition("## Adding a format")[2].split("```python")[1].split("```")[0])
    monkeypatch.setattr(_formats, "__path__", [*_formats.__path__, str(tmp_path)])
    _formats.formats.cache_clear()
    request.addfinalizer(_formats.formats.cache_clear)
    assert_matches(case)
    with qrun.load(qcompile.compile(case.path, target="cpu", output=tmp_path / "artifact")) as engine:
        assert np.median(checkpoints.relative_errors(engine.logits(case.tokens), case.logits)) < 0.03
