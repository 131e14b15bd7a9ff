"""ONNX decoders: those that onnxruntime-genai exports give transformers' logits, and all others are refused."""

import contextlib
import json
import sys

import numpy as np
import pytest
import torch

pytest.importorskip("onnx")

import onnx
from onnx import helper

from qcompile._checkpoint import load
from qcompile._containers import onnx_rope
from qcompile._containers.tensor import File, Tensor
from qcompile._errors import CompileError
from qcompile._reference import evaluate
from support import checkpoints
from support.editing import assert_matches, assert_refused, edit_json, matrices, read_everything
from support.exported import GEMMA2, GPT_OSS, LONG_PHI
from support.hub import in_place_of_the_hub
from support.onnx_edits import ATTENTION, NORM, SKIP_NORM, a_vector, attribute, change, insert, last, together, wire
from support.onnx_models import export

ROUNDS = 200
TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"rope_parameters": checkpoints.LLAMA3_ROPE}),
        ("llama", {"bits": 8, "zeros": "packed", **TIED}),
        ("llama", {"block": 256, **TIED}),
        ("llama", {"bits": 2, "block": 16, "zeros": "packed", "intermediate_size": 201}),
        ("llama", {"bits": None, "attention_bias": True, "mlp_bias": True, **TIED}),
        ("llama", {"embedding": "int4", "zeros": "float", "external": False}),
        ("qwen2", {"embedding": "uint4", "zeros": "packed", "hidden_size": 96, "head_dim": 16}),
        ("qwen2", {"act_order": True, "zeros": "packed", "layout": "separate"}),
        ("qwen2", {"act_order": True}),
        ("qwen2", {"bits": None, "layout": "split", "external": False}),
        ("qwen3", {"layout": "split", "head_dim": 64}),
        ("qwen3", {"layout": "separate"}),
        ("qwen3", {"norms_inside": True}),
        ("qwen3", {"norms_inside": True, "layout": "split", "dtype": "float16", "block": 64}),
        ("qwen3", {"bits": None, "layout": "split", "dtype": "bfloat16"}),
    ],
    ids=str,
)
def test_exports(tmp_path, architecture, options):
    case = export(tmp_path, architecture, **options)
    found, weights = matrices(assert_matches(case).graph), case.weights
    assert ("lm_head" in found) != ("tie_word_embeddings" in options)
    for name, matrix in found.items():
        expected = weights[f"{name}.weight"][:, slice(None) if matrix.order is None else matrix.order]
        for start, stop in ((0, matrix.rows), (3, 8)):
            np.testing.assert_array_equal(matrix.read(start, stop).weights(), expected[start:stop], name)


@pytest.mark.parametrize("name", ["int4-llama", "int4-cuda-qwen3", "mixed-tied-llama"])
def test_files_written_by_the_builder(shared, name):
    folder = shared / "checkpoints/formats" / f"onnx-{name}"
    expected = np.load(folder / "expected.npz")
    logits = evaluate(load(folder / "model").graph, expected["tokens"].tolist()).logits
    assert checkpoints.relative_errors(logits, expected["logits"]).max() < 1e-4


def test_ways_to_name_the_model(tmp_path):
    case = export(tmp_path / "tiny/cpu/int4")
    for path in (case.path / "model.onnx", case.path / "genai_config.json", tmp_path / "tiny"):
        assert assert_matches(case, path).source["container"] == "onnx"
    assert_matches(case, (case.path / "model.onnx").rename(case.path / "other.onnx"))
    export(tmp_path / "tiny/cuda/int4")
    assert_refused(tmp_path / "tiny", "several", "cpu/int4", "cuda/int4")
    (case.path / "genai_config.json").unlink()
    assert_refused(case.path / "other.onnx", "no genai_config.json")


def test_hub_ids(tmp_path, monkeypatch):
    with in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        case = export(hub.root / "org/single")
        needed = {path.name for path in case.path.iterdir()}
        (case.path / "unused.onnx").write_text("unwanted")
        assert load("org/single", dry_run=True).graph.architecture == "llama"
        assert assert_matches(case, "org/single").name == "single"
        assert hub.fetched == needed

        hub.fetched.clear()
        export(hub.root / "org/several/cpu_and_mobile/cpu-int4")
        case = export(hub.root / "org/several/cuda/cuda-int4", "qwen2")
        assert_refused("org/several", "several ONNX models", "cuda/cuda-int4")
        assert_refused("org/several:dml", "no ONNX model for dml")
        assert_matches(case, "org/several:cuda")
        assert hub.fetched == {f"cuda/cuda-int4/{name}" for name in needed}
        hub.down = True
        assert_matches(case, "org/several:cuda")


def test_settings_come_from_genai_config(tmp_path):
    described = json.loads((export(tmp_path).path / "genai_config.json").read_text())["model"]
    checkpoint = load(tmp_path)
    assert {7, checkpoints.EOS} <= set(checkpoint.text.stop_ids)
    assert checkpoint.text.generation == {"temperature": 0.6, "top_k": 20}
    for stated, context in ((100, 100), (9000, 512)):  # no further than the rope's table
        edit_json(tmp_path / "genai_config.json", model=described | {"context_length": stated})
        assert load(tmp_path).graph.context == context
    for stated, word in (({"type": "novel"}, "novel"), ({"decoder": {"filename": "../model.onnx"}}, "in that folder")):
        edit_json(tmp_path / "genai_config.json", model=described | stated)
        assert_refused(tmp_path, "genai_config.json", word)


@pytest.mark.parametrize("gain", [1, 1.1902381])
@pytest.mark.parametrize(("dtype", "name"), [("float32", "F32"), ("float16", "F16")])
def test_rope_frequencies_from_long_tables(tmp_path, dtype, name, gain):
    exact = torch.tensor(5e5 ** -(np.arange(16) / 16) / np.where(np.arange(16) > 9, 32, 1)).float()
    angles, tables = torch.outer(torch.arange(131072.0), exact), []
    for function in (torch.cos, torch.sin):
        path = tmp_path / function.__name__
        (function(angles) * gain).to(getattr(torch, dtype)).numpy().tofile(path)
        tables.append(Tensor(path.name, name, (131072, 16), File(path), 0, path.stat().st_size))
    frequencies, found_gain = onnx_rope.fit(*tables, 32)
    assert found_gain == pytest.approx(gain, rel=torch.finfo(getattr(torch, dtype)).eps)
    # At the last position, no further off than the table's own float32 angles and its rounding allow.
    errors = np.abs(frequencies - exact.numpy()) * 131072
    assert (errors < torch.finfo(getattr(torch, dtype)).eps / 2 + 2**-24 * 131072 * exact.numpy()).all()


REFUSED = [
    (attribute(ATTENTION, softcap=30.0), "softcapping that differs"),
    (attribute(ATTENTION, local_window_size=0), "local_window_size = 0"),
    (attribute(ATTENTION, rotary_interleaved=1), "rotary_interleaved = 1"),
    (attribute(ATTENTION, scale=0.5), "scale that differs"),
    ({"num_hidden_layers": 1, "edit": attribute(ATTENTION, scale=0.5)}, "scale = 0.5"),
    ({"num_hidden_layers": 1, "edit": attribute(ATTENTION, softcap=30.0)}, "softcapping = 30"),
    (attribute(ATTENTION, do_rotary=0), "RotaryEmbedding"),
    (attribute(ATTENTION, kv_num_heads=4), "width"),
    (attribute(ATTENTION, novelty=1), "novelty"),
    (attribute(SKIP_NORM, epsilon=0.1), "epsilon that differs"),
    (attribute(NORM, axis=1), "axis = 1"),
    (attribute("MatMulNBits", weight_prepacked=2), "weight_prepacked"),
    (attribute("MatMulNBits", bits=3), "bits = 3"),
    (attribute("MatMulNBits", N=1 << 40), "N is"),
    (attribute("MatMulNBits", block_size=64), "scales_"),
    (wire(ATTENTION, 11, a_vector), "no place"),
    (wire(ATTENTION, 3, "past.0.key"), "shared cache"),
    (wire(ATTENTION, 9, "input_ids"), "positions"),
    (wire(ATTENTION, 7, lambda graph: last(graph, ATTENTION).input[8]), "rope table that differs"),
    (wire(SKIP_NORM, 3, a_vector), "input 3"),
    (wire(SKIP_NORM, 0, lambda graph: last(graph, NORM).input[0]), "residual"),
    (wire("Sigmoid", 0, lambda graph: last(graph, NORM).output[0]), "SiLU"),
    (wire("Sigmoid", 0, "logits"), "nothing before it"),
    (insert("Cast", 0, "Tanh"), "Tanh"),
    (insert("Mul", 0, "Gelu"), "Gelu"),
    (insert(SKIP_NORM, 0, "Neg"), "Neg"),
    (insert(ATTENTION, 5, "Abs"), "Abs"),
    (insert("MatMulNBits", 1, "DequantizeLinear"), "DequantizeLinear"),
    (lambda graph: setattr(last(graph, "Sigmoid"), "domain", "custom"), "custom.Sigmoid"),
    (change("scales", lambda scales: scales * np.float32("nan")), "NaN"),
    (change("sin", np.negative), "steady rate"),
    (together(*(change(role, lambda t: np.concatenate([t[:300], t[:212]])) for role in ("cos", "sin"))), "steady rate"),
    (together(*(change(role, lambda table: table[:, :8]) for role in ("cos", "sin"))), "partial rope"),
    (change("cos", lambda table: table * 2), "one factor"),
    ({"zeros": "float", "edit": change("zeros", lambda zeros: zeros + 0.5)}, "fractions"),
    ({"act_order": True, "edit": change("g_idx", lambda index: index + 1)}, "g_idx"),
    ({"layout": "separate", "edit": attribute("RotaryEmbedding", interleaved=1)}, "interleaved = 1"),
    ({"layout": "split", "edit": attribute("Split", axis=1)}, "axis = 1"),
]


@pytest.mark.parametrize(("how", "word"), REFUSED, ids=[word for _, word in REFUSED])
def test_graphs_that_compute_something_else(tmp_path, how, word):
    assert_refused(export(tmp_path, **(how if isinstance(how, dict) else {"edit": how})).path, "model.onnx", word)


def test_harmless_differences(tmp_path):
    def swap_operands(graph):
        for node in graph.node:
            if node.op_type in ("Mul", "Add", SKIP_NORM):
                node.input[0], node.input[1] = node.input[1], node.input[0]

    def add_an_output(graph):
        graph.node.append(helper.make_node("Softmax", ["logits"], ["probabilities"]))
        graph.output.append(helper.make_tensor_value_info("probabilities", 1, None))

    edits = [attribute(ATTENTION, local_window_size=512, scale=0.0), attribute("MatMulNBits", accuracy_level=4)]
    edits += [swap_operands, add_an_output, insert("Sigmoid", 0, "Identity"), change("scales", np.ravel)]
    assert_matches(export(tmp_path, "qwen2", edit=together(*edits)))


def test_external_data(tmp_path):
    folder = export(tmp_path / "model").path
    data, graph = (folder / "model.onnx.data").read_bytes(), (folder / "model.onnx").read_bytes()
    (tmp_path / "outside").write_bytes(data)
    for key, value, words in [
        ("location", "../outside", "in that folder"),
        ("location", "..\\outside", "in that folder"),
        ("location", str(tmp_path / "outside"), "in that folder"),
        ("location", "absent", "missing"),
        ("offset", "-8", "offset"),
        ("offset", str(1 << 60), "cut short"),
        ("length", "8", "length"),
    ]:
        model = onnx.load_from_string(graph)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        assert_refused(folder, words)
    for name, content, words in [
        ("model.onnx", graph[:-100], "cut short"),
        ("model.onnx", b"", "0 nodes"),
        ("model.onnx.data", data[:-1], "cut short"),
        ("model.onnx.data", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        (folder / "model.onnx").write_bytes(graph)
        (folder / name).write_bytes(content)
        assert_refused(folder, name, words)


def test_without_the_onnx_package(tmp_path, monkeypatch):
    export(tmp_path)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert_refused(tmp_path, "pip install onnx")


def mutated(rng, content):
    """Either a few random bytes, or one well-formed change."""
    if rng.random() < 0.3:
        data = np.frombuffer(content, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        return data.tobytes()

    def pick(items):
        return items[rng.integers(len(items))]

    model = onnx.load_from_string(content)
    node, other, number = pick(model.graph.node), pick(model.graph.node), pick([-1, 0, 1, 2, 7, 16, 64, 1 << 40])
    tensor = pick([*model.graph.initializer, *(n.attribute[0].t for n in model.graph.node if n.op_type == "Constant")])
    match rng.integers(8):
        case 0 if node.input:
            node.input[rng.integers(len(node.input))] = pick(["", tensor.name, *other.output, *other.input])
        case 1:
            del node.input[rng.integers(4) :]
        case 2 if node.attribute:
            chosen = pick(node.attribute)
            chosen.CopyFrom(helper.make_attribute(chosen.name, pick([number, number, 0.5, "text", [number]])))
        case 3 if node.attribute:
            node.attribute.remove(pick(node.attribute))
        case 4:
            node.op_type = other.op_type
        case 5:
            tensor.dims[:] = pick([[], [number], tensor.dims[::-1], [*tensor.dims, 1], [number, *tensor.dims[1:]]])
        case 6:
            tensor.data_type = rng.integers(24)
        case 7 if tensor.data_type == onnx.TensorProto.INT64:
            tensor.raw_data = np.int64([number] * (len(tensor.raw_data) // 8)).tobytes()
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen2", {"zeros": "packed", "block": 256, **TIED}),
        ("qwen3", {"layout": "split", "bits": None, **TIED}),
        ("qwen3", {"layout": "separate", "embedding": "uint4", "act_order": True}),
        ("gemma2", GEMMA2),
        ("phi3", LONG_PHI),
        ("phi3", LONG_PHI | {"layout": "separate"}),
        ("gpt_oss", GPT_OSS),
    ],
    ids=str,
)
def test_fuzz(tmp_path, architecture, options):
    path = export(tmp_path, architecture, num_hidden_layers=1, **options).path / "model.onnx"
    content, rng, accepted = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(ROUNDS):
        path.write_bytes(mutated(rng, content))
        with contextlib.suppress(CompileError):
            read_everything(tmp_path)
            accepted += 1
    assert 0 < accepted < ROUNDS / 2
