"""Every GGUF type gives exactly the values that gguf-py reads, and real files' metadata is understood."""

import json
import struct
import sys

import numpy as np
import pytest

pytest.importorskip("gguf")

import gguf

from qcompile import _formats
from qcompile._checkpoint import load
from qcompile._containers import gguf_file
from qcompile._containers.tensor import File
from qcompile._errors import CompileError
from qcompile._formats import ggml_tables
from qcompile._json import Settings
from qcompile._reference import evaluate
from qcompile_kernels.cuda.layout import Layout
from support import checkpoints, ggml
from support.editing import assert_matches, assert_refused, values
from support.hub import in_place_of_the_hub

# The packed size on sm90 as a multiple of the stored size, for the types that may exceed 1.15.
WIDENED = {"IQ1_S": 2.88, "IQ1_M": 2.71, "IQ2_XXS": 2.18, "IQ2_XS": 2.05, "IQ2_S": 1.85, "IQ3_XXS": 1.47}
WIDENED |= {"IQ3_S": 1.27, "TQ1_0": 1.26, "Q1_0": 1.89}


def matrix_of(tmp_path, kind, blocks, scale=None):
    """Through a file that holds only this tensor. gguf-py's writer takes only the types that it knows."""
    number, weights, _ = ggml.sizes(kind)
    tensors = [("weight", number, (blocks.shape[1] * weights, len(blocks)), blocks.tobytes())]
    tensors += [] if scale is None else [("scale", 0, (len(scale),), np.float32(scale).tobytes())]
    header, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), 0), b""
    for name, number, shape, content in tensors:
        header += struct.pack(
            f"<Q{len(name)}sI{len(shape)}QIQ", len(name), name.encode(), len(shape), *shape, number, len(data)
        )
        data += content + bytes(-len(content) % 32)
    (tmp_path / "one.gguf").write_bytes(header + bytes(-len(header) % 32) + data)
    stored = {tensor.name: tensor for tensor in gguf_file.read_file(File(tmp_path / "one.gguf"))[1]}
    return _formats.read(_formats.Module("up", stored, Settings({}, "")))


@pytest.mark.parametrize("kind", ggml.KINDS)
def test_random_blocks(tmp_path, kind):
    rng = np.random.default_rng(0)
    for rows, count in ((1, 1), (5, 3), (67, 16)):
        blocks = ggml.random_blocks(rng, kind, rows, count)
        matrix, expected = matrix_of(tmp_path, kind, blocks), ggml.dequantize(kind, blocks)
        for start, stop in ((0, rows), sorted(rng.choice(rows + 1, 2, replace=False).tolist())):
            block = matrix.read(start, stop)
            assert block.encoding == matrix.encoding and block.codes.flags.c_contiguous
            assert block.codes.max() < 1 << matrix.encoding.bits
            np.testing.assert_array_equal(block.weights(), expected[start:stop])
    assert all(level == int(level) and abs(level) < 128 for level in matrix.encoding.table)


def test_every_type_that_gguf_py_decodes_is_tried():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} <= set(ggml.KINDS)


@pytest.mark.parametrize("kind", ggml.KINDS)
def test_packed_size(tmp_path, kind):
    weights = ggml.sizes(kind)[1]
    for width in (width for width in (2152, 2880, 4096, 10944) if width % weights == 0):
        blocks = ggml.random_blocks(np.random.default_rng(0), kind, 16, width // weights)
        ratio = Layout(matrix_of(tmp_path, kind, blocks).encoding).size(16, width) / blocks.size
        assert ratio == pytest.approx(WIDENED[kind], abs=0.005) if kind in WIDENED else ratio <= 1.15


@pytest.mark.parametrize("kind", ["NVFP4", "F8_E4M3"])
def test_a_scale_for_the_whole_matrix(tmp_path, kind):
    blocks = ggml.random_blocks(np.random.default_rng(0), kind, 4, 3)
    plain, scaled = matrix_of(tmp_path, kind, blocks).encoding, matrix_of(tmp_path, kind, blocks, [0.3])
    assert scaled.encoding == plain  # so that projections fuse whichever of them have one
    np.testing.assert_allclose(values(scaled), ggml.dequantize(kind, blocks) * np.float32(0.3), rtol=2**-22)
    for bad, words in (([np.nan], "scale in one.gguf has NaN"), ([1, 2], r"scale in one.gguf is F32 \[2\]")):
        with pytest.raises(CompileError, match=words):
            values(matrix_of(tmp_path, kind, blocks, bad))


NOT_FINITE = [
    (kind, {start: low, start + 1: high})
    for kind, starts in ggml.HALVES.items()
    for start in starts
    for low, high in ((0, 0x7C), (1, 0xFE))
]
NOT_FINITE += [("IQ1_M", {55: 0x70, 53: 0xC0}), ("MXFP4", {0: 255}), ("NVFP4", {2: 127}), ("NVFP4", {3: 255})]
NOT_FINITE += [("F8_E4M3", {0: 127}), ("F8_E4M3", {0: 255}), ("Q8_K", {2: 0x80, 3: 0xFF})]


def test_numbers_that_are_not_finite(tmp_path):
    for kind, changes in NOT_FINITE:
        blocks = ggml.random_blocks(np.random.default_rng(0), kind, 3, 2)
        blocks[2, 1, list(changes)] = list(changes.values())
        with pytest.raises(CompileError, match=r"weight in one\.gguf has NaN"):
            values(matrix_of(tmp_path, kind, blocks))


@pytest.mark.parametrize("kind", ["Q8_1", "I8", "F64"])
def test_types_that_are_refused(tmp_path, kind):
    with pytest.raises(CompileError, match=f"weight in one.gguf is {kind}, which is not supported"):
        matrix_of(tmp_path, kind, np.zeros((2, 2, ggml.sizes(kind)[2]), np.uint8))


def test_a_codebook_without_the_gguf_package(tmp_path, monkeypatch):
    matrix = matrix_of(tmp_path, "IQ2_S", np.zeros((1, 1, 82), np.uint8))
    ggml_tables._codebook.cache_clear()
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(CompileError, match="pip install gguf"):
        values(matrix)


@pytest.mark.parametrize(
    "name", ["iquants-llama", "kquants-qwen3", "mxfp4-llama", "nvfp4-llama", "q4_k_m-llama", "ternary-llama"]
)
def test_files_written_by_llama_cpp(shared, tmp_path, name):
    folder = shared / "checkpoints/formats" / f"gguf-{name}"
    blob = tmp_path / f"sha256-{'5e' * 32}"  # as Ollama keeps them
    blob.symlink_to(folder / json.loads((folder / "case.json").read_text())["entry"])
    expected = np.load(folder / "expected.npz")
    logits = evaluate(load(blob).graph, expected["tokens"].tolist()).logits
    assert checkpoints.relative_errors(logits, expected["logits"]).max() < 1e-5


def test_a_hub_id_with_a_type(shared, tmp_path, monkeypatch):
    with in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        (folder := hub.root / "org/tiny-GGUF").mkdir(parents=True)
        (folder / "tiny-Q4_K_M.gguf").symlink_to(shared / "checkpoints/formats/gguf-q4_k_m-llama/model/m.gguf")
        for other in ("Q4_K", "Q4_K_S", "Q4_K_M_L", "IQ4_XS", "UD-Q4_K_XL"):
            (folder / f"tiny-{other}.gguf").touch()
        assert {stored.format for stored in load("org/tiny-GGUF:Q4_K_M").stored.values()} == {"Q4_K", "Q6_K"}
        assert hub.fetched == {"tiny-Q4_K_M.gguf"}


def with_keys(keys):
    def edit(writer):
        adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in keys.items():
            name = key if key.startswith(("general", "quantize")) else f"{writer.arch}.{key}"
            writer.kv_data[0].pop(name, None)
            adders.get(type(value), writer.add_array)(name, value)

    return edit


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_harmless_keys(tmp_path, architecture):
    keys = {
        "general.license": "mit",
        "general.base_model.0.name": "Tiny",
        "quantize.imatrix.chunks_count": 125,
        "tensor_data_layout": "Meta AI original pth",
        "use_parallel_residual": True,
        "vocab_size": 320,
        "rope.dimension_count": 32,
        "rope.freq_base_swa": 10.0,
        "rope.scaling.type": "none",
        "rope.scaling.finetuned": False,
        "rope.scaling.original_context_length": 64,
        "attention.head_count": [4, 4],
        "attention.head_count_kv": [2, 2],
        "attention.rope_pattern": [True, True],
        "attention.max_alibi_bias": 0.0,
        "attention.causal": True,
        "attention.sliding_window": 0,
        "feed_forward_length": [192, 192],
        "expert_count": 0,
        "expert_used_count": 0,
        "nextn_predict_layers": 0,
        "logit_scale": 1.0,
        "pooling_type": 3,
    }
    assert_matches(checkpoints.gguf(tmp_path, architecture, edit=with_keys(keys)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.rope_pattern", [True, False]),
        ("attention.head_count", [4, 2]),
        ("attention.max_alibi_bias", 8.0),
        ("hidden_activation", "gelu"),
        ("logit_scale", 0.5),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("a_future_option", 0),
    ],
)
def test_keys_that_could_change_the_answer(tmp_path, key, value):
    assert_refused(checkpoints.gguf(tmp_path, edit=with_keys({key: value})).path, f"llama.{key}")


@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({}, {}),
        ({"beta_fast": 8.0, "beta_slow": 2.0}, {"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}),
        ({"truncate": False, "attention_factor": 1.5}, {"yarn_truncate": False, "yarn_attn_factor": 1.5}),
        ({"attention_factor": 1.0}, {"yarn_attn_factor": 0.8782488562869419}),
    ],
)
def test_yarn(tmp_path, settings, keys):
    rope = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 128}
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 128} | keys
    edit = with_keys({f"rope.scaling.{key}": value for key, value in keys.items()})
    assert_matches(checkpoints.gguf(tmp_path, "qwen2", rope_parameters=rope | settings, edit=edit))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_fused_queries_keys_and_values(tmp_path, architecture):
    def fuse(writer):
        stored = writer.tensors[0]
        for name in [name for name in stored if ".attn_q." in name]:
            parts = [stored.pop(name.replace("_q.", f"_{letter}.")) for letter in "qkv"]
            joined = np.concatenate([part.tensor for part in parts])
            writer.add_tensor(name.replace("_q.", "_qkv."), joined, raw_dtype=parts[0].dtype)

    assert_matches(checkpoints.gguf(tmp_path, architecture, edit=fuse))
