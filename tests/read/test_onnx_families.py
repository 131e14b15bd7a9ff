"""ONNX decoders with windows, soft caps, LongRoPE, sinks and experts."""

import json

import pytest

pytest.importorskip("onnx")

import onnx
from onnx import helper

from qcompile._checkpoint import load
from qcompile._reference import evaluate
from support import checkpoints
from support.editing import assert_matches, assert_refused, edit_json
from support.exported import GEMMA2, GEMMA3, GPT_OSS, LONG_PHI, YARN
from support.onnx_edits import ATTENTION, NORM, a_vector, attribute, last, wire
from support.onnx_models import export

TIED = {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("qwen2", {"rope_parameters": YARN}),
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        ("phi3", {"sliding_window": 11, "pad_token_id": 0, "bits": None}),
        ("gemma", {"head_dim": 64, **TIED}),
        ("gemma2", GEMMA2 | {"query_pre_attn_scalar": 24}),
        ("gemma3_text", GEMMA3 | {"layout": "split"}),
        ("gemma3_text", GEMMA3 | {"norms_inside": True, "num_hidden_layers": 2}),
        ("gpt_oss", GPT_OSS | {"bits": None}),
        ("gpt_oss", GPT_OSS | {"zeros": "packed", "block": 64}),
        ("gpt_oss", GPT_OSS | {"bits": 8, "num_experts_per_tok": 3}),
    ],
)
def test_families(tmp_path, architecture, options):
    assert_matches(export(tmp_path, architecture, **options))


@pytest.mark.parametrize("layout", ["packed", "separate"])
def test_longrope_on_both_sides_of_the_original_context(tmp_path, layout):
    case = export(tmp_path, "phi3", layout=layout, **LONG_PHI)
    graph = assert_matches(case).graph
    assert graph.context == 512
    for tokens in (case.tokens[:32], case.tokens[:33]):
        assert checkpoints.relative_errors(evaluate(graph, tokens).logits, case.oracle(tokens)).max() < 1e-4


def test_a_window_that_the_builder_dropped(tmp_path):
    edit = attribute(ATTENTION, local_window_size=-1)
    case = export(tmp_path, "mistral", sliding_window=5, num_hidden_layers=1, edit=edit)
    describe(tmp_path, decoder={"sliding_window": {"window_size": 5, "layers": []}})
    assert """'{"sliding_window": 5}'""" in load(tmp_path).notes[0]
    assert_matches(case, hf_overrides={"sliding_window": 5})


@pytest.mark.parametrize(
    ("architecture", "options", "stated", "word"),
    [
        ("llama", {}, {"type": "gemma"}, "embedding multiplied by 1 "),
        ("gemma", {}, {"type": "llama"}, "embedding multiplied by 11.31"),
        ("gemma", {}, {"type": "gemma2"}, "pre_feedforward_layernorm"),
        ("gpt_oss", GPT_OSS, {"type": "mixtral"}, "mixture of experts"),
        ("gpt_oss", GPT_OSS, {"decoder": {"session_options": {"provider_options": [{"cuda": {}}]}}}, "prepacked"),
    ],
)
def test_graphs_that_do_not_suit_their_config(tmp_path, architecture, options, stated, word):
    describe(export(tmp_path, architecture, **options).path, **stated)
    assert_refused(tmp_path, word)


def describe(folder, **changes):
    described = json.loads((folder / "genai_config.json").read_text())["model"]
    edit_json(folder / "genai_config.json", model=described | changes)


def scale_the_long_tables(graph):
    for node in helper.get_node_attr_value(last(graph, "If"), "then_branch").node:
        table = node.attribute[0].t
        table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table) * 2))


REFUSED_IN_FAMILIES = [
    ("gemma2", GEMMA2, attribute("Gelu", approximate="none"), "approximate"),
    ("gemma2", GEMMA2, attribute(ATTENTION, local_window_size=9), "local_window_size that differs"),
    ("gemma2", GEMMA2, wire("Div", 1, a_vector), "soft cap"),
    ("phi3", LONG_PHI, wire("Greater", 0, lambda graph: last(graph, "Sub").output[0]), "Sub"),
    ("phi3", LONG_PHI, wire("Shape", 0, "input_ids"), "sequence's length"),
    ("phi3", LONG_PHI, scale_the_long_tables, "attention factor differs"),
    ("phi3", LONG_PHI | {"layout": "separate"}, wire("ReduceMax", 0, "input_ids"), "positions"),
    ("phi3", LONG_PHI | {"layout": "separate"}, attribute("RotaryEmbedding", rotary_embedding_dim=0), "turning 32"),
    ("gpt_oss", GPT_OSS, attribute("QMoE", quant_type="fp4"), "quant_type"),
    ("gpt_oss", GPT_OSS, attribute("QMoE", swiglu_fusion=2), "swiglu_fusion = 2"),
    ("gpt_oss", GPT_OSS, attribute("QMoE", k=1), "num_experts_per_tok that differs"),
    ("gpt_oss", GPT_OSS, wire("QMoE", 14, a_vector), "input 14"),
    ("gpt_oss", GPT_OSS, wire("QMoE", 0, lambda graph: last(graph, NORM).output[0]), "routing"),
]


@pytest.mark.parametrize(
    ("architecture", "options", "edit", "word"), REFUSED_IN_FAMILIES, ids=[row[-1] for row in REFUSED_IN_FAMILIES]
)
def test_families_that_compute_something_else(tmp_path, architecture, options, edit, word):
    assert_refused(export(tmp_path, architecture, edit=edit, **options).path, "model.onnx", word)
