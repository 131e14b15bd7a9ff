"""GGUF files of each family give transformers' logits, in every layout that converters have written."""

import numpy as np
import pytest

pytest.importorskip("gguf")

from qcompile._checkpoint import load
from qcompile._containers.tensor import File
from qcompile._graph import Attention
from qcompile._reference import evaluate
from support.checkpoints import relative_errors
from support.editing import assert_matches, assert_refused
from support.exported import FAMILIES, LONG_PHI, YARN
from support.gguf_models import convert, join, write
from support.hub import in_place_of_the_hub

LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"


def stating(changes):
    """None removes a key."""

    def edit(keys, tensors):
        keys |= changes
        for key in [key for key, value in changes.items() if value is None]:
            del keys[key]

    return edit


def fused(keys, tensors):
    join(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    join(tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    join(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)


def one_tensor_for_each_expert(keys, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): each for index, each in enumerate(tensors.pop(name))}


def whole_kv_b(keys, tensors):
    """Before llama.cpp cached the latent."""
    tensors |= {name: values.swapaxes(1, 2) for name, values in tensors.items() if "attn_k_b" in name}
    join(tensors, "attn_kv_b", "attn_k_b", "attn_v_b", axis=1)
    tensors |= {name: np.concatenate(values) for name, values in tensors.items() if "attn_kv_b" in name}
    keys |= {f"attention.{name}_length": keys.pop(f"attention.{name}_length_mla") for name in ("key", "value")}
    keys["attention.head_count_kv"] = keys["attention.head_count"]


def grouped_ssm_in(keys, tensors):
    """The first Qwen3-Next files kept the rows of each key head together."""
    for name in [name for name in tensors if "attn_gate" in name]:
        parts = *np.split(tensors.pop(name.replace("attn_gate", "attn_qkv")), [64, 128]), tensors.pop(name)
        by_head = np.concatenate([part.reshape(2, -1, 128) for part in parts], 1)
        tensors[name.replace("attn_gate", "ssm_in")] = by_head.reshape(-1, 128)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_families(tmp_path, model_type):
    checkpoint = assert_matches(convert(tmp_path, model_type))
    assert (checkpoint.ignored, checkpoint.notes) == ({}, [])


VARIANTS = {
    "fused qwen3.5": ("qwen3_5_moe_text", {"edit": fused, "experts": "Q4_0"}),
    "fused gpt-oss": ("gpt_oss", {"edit": fused, "experts": "MXFP4"}),
    "scaled experts": ("qwen3_moe", {"experts": "NVFP4"}),
    "first mixtral": ("mixtral", {"edit": one_tensor_for_each_expert}),
    "first qwen3-next": ("qwen3_next", {"edit": grouped_ssm_in}),
    "first deepseek": ("deepseek_v2", {"edit": whole_kv_b, "q_lora_rank": None, "n_group": 1, "topk_group": 1}),
    "unnamed sigmoid": ("deepseek_v3", {"edit": stating({"expert_gating_func": None})}),
    "plain yarn": ("deepseek_v3", {"rope_parameters": YARN}),
    "truncated yarn": ("gpt_oss", {"edit": stating({"rope.scaling.yarn_truncate": True}), "rope_parameters": YARN}),
    "mistral's window": ("mistral", {"sliding_window": 5}),
    "phi-4's zero window": ("phi3", {"edit": stating({"attention.sliding_window": 0}), "sliding_window": None}),
    "gemma2's defaults": (
        "gemma2",
        {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        | {"edit": stating(dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping", "rope.freq_base"]))},
    ),
    "window period": (
        "gemma3_text",
        {"edit": stating({"attention.sliding_window_pattern": 2}), "layer_types": [SLIDING, FULL] * 3 + [SLIDING]},
    ),
    "window flags": (
        "gemma2",
        {"edit": stating({"attention.sliding_window_pattern": [True, True]}), "layer_types": [SLIDING] * 2},
    ),
    "no window": ("gemma3_text", {"edit": stating({"attention.sliding_window": None}), "layer_types": [FULL] * 7}),
    "recurrent period": (
        "qwen3_5_text",
        {"edit": stating({"full_attention_interval": 2}), "layer_types": [LINEAR, FULL] * 2},
    ),
    "recurrent flags": (
        "qwen3_5_text",
        {"edit": stating({"attention.recurrent_layers": [False, True, True, True]})}
        | {"layer_types": [FULL] + [LINEAR] * 3},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tmp_path, name):
    model_type, options = VARIANTS[name]
    assert_matches(convert(tmp_path, model_type, **options))


def test_longrope_on_both_sides_of_the_original_context(tmp_path):
    case = convert(tmp_path, "phi3", **LONG_PHI)
    graph = assert_matches(case).graph
    for tokens in (case.tokens[:32], case.tokens[:33]):
        assert relative_errors(evaluate(graph, tokens).logits, case.oracle(tokens)).max() < 1e-4


@pytest.mark.parametrize(("model_type", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_the_largest_gemmas_scale_queries_by_their_width(tmp_path, model_type, layers):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "query_pre_attn_scalar": 8}
    case = convert(tmp_path, model_type, num_hidden_layers=layers, **sizes)
    scales = [step.scale for step in load(case.path).graph.operations if isinstance(step, Attention)]
    assert scales == pytest.approx([layer.self_attn.scaling for layer in case.model.model.layers])


def test_an_incomplete_drafting_layer_is_ignored(tmp_path):
    def edit(keys, tensors):
        keys |= {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": [True] * 3 + [False] * 2}
        tensors |= {name.replace("blk.3", "blk.4"): each for name, each in tensors.items() if "blk.3" in name}
        tensors["blk.4.nextn.enorm.weight"] = np.ones(128, np.float32)

    ignored = assert_matches(convert(tmp_path, "qwen3_5_moe_text", edit=edit)).ignored
    assert {"blk.4.nextn.enorm.weight", "blk.4.ffn_up_exps.weight"} < ignored.keys()
    assert all(name.startswith("blk.4.") and "speculative" in reason for name, reason in ignored.items())


def test_kv_b_beside_its_parts(tmp_path):
    def edit(keys, tensors):
        parts = {name: values for name, values in tensors.items() if "attn_k_b" in name or "attn_v_b" in name}
        whole_kv_b(keys, tensors)
        tensors |= parts

    assert "blk.0.attn_k_b.weight" in assert_matches(convert(tmp_path, "deepseek_v3", edit=edit)).ignored


def test_groups_that_an_old_file_leaves_out(tmp_path):
    edit = stating({"expert_group_count": None, "expert_group_used_count": None})
    case = convert(tmp_path, "deepseek_v3", edit=edit, n_routed_experts=72)
    assert "n_group" in load(case.path).notes[0]
    assert_matches(case, hf_overrides={"n_group": 4, "topk_group": 2})


def test_a_dry_run_fetches_nothing_for_each_expert(tmp_path, monkeypatch):
    reads, read = [], File.read
    monkeypatch.setattr(File, "read", lambda file, *span: reads.append(span) or read(file, *span))
    with in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        convert(hub.root / "org/moe", "gpt_oss", experts="NVFP4", num_local_experts=32)
        assert load("org/moe", dry_run=True).graph.architecture == "gpt_oss"
    assert 0 < len(reads) < 8


def with_tensor(name, change):
    return lambda keys, tensors: tensors.update({name: change(tensors)})


REFUSED = [
    ("mistral", stating({"attention.temperature_scale": 0.1}), "mistral3.attention.temperature_scale"),
    ("mistral", stating({".prism.hadamard.version": 1}), "prism.hadamard"),
    ("mixtral", stating({"expert_used_count": None}), "expert_used_count"),
    ("mixtral", stating({"expert_gating_func": 2}), "llama.expert_gating_func"),
    ("mixtral", stating({"expert_count": 5}), "expert_count is 5"),
    ("qwen3_moe", stating({"expert_weights_scale": 2.0}), "qwen3moe.expert_weights_scale"),
    ("qwen3_moe", stating({"expert_weights_norm": False}), "qwen3moe.expert_weights_norm"),
    ("qwen3_moe", stating({"nextn_predict_layers": 2}), "nextn_predict_layers"),
    ("qwen3_moe", with_tensor("blk.0.ffn_gate.0.weight", lambda t: t["blk.0.ffn_gate_exps.weight"][0]), "two tensors"),
    ("qwen3_moe", with_tensor("blk.0.ffn_up_exps.scale", lambda t: np.ones(3, np.float32)), "ffn_up_exps.scale"),
    ("qwen3_moe", with_tensor("blk.0.exp_probs_b.bias", lambda t: np.ones(4, np.float32)), "exp_probs_b"),
    ("gemma2", stating({"rope.freq_base_swa": 50.0}), "rope.freq_base_swa"),
    ("gemma2", stating({"attention.key_length_swa": 32}), "gemma2.attention.key_length_swa"),
    ("gemma2", stating({"attention.sliding_window_pattern": [True]}), "2 flags"),
    ("gemma2", stating({"hidden_activation": "relu"}), "relu"),
    ("phi3", with_tensor("rope_factors_long.weight", lambda t: np.ones(16, np.float32)), "rope_factors_short"),
    ("phi3", with_tensor("blk.1.attn_qkv.weight", lambda t: t["blk.1.attn_qkv.weight"][1:]), "do not divide"),
    ("qwen3_5_text", stating({"ssm.group_count": None}), "qwen35.ssm.group_count"),
    ("deepseek_v3", stating({"expert_gating_func": 4}), "expert_gating_func = 4"),
    ("deepseek_v3", stating({"attention.indexer.top_k": 2048}), "deepseek2.attention.indexer.top_k"),
]


@pytest.mark.parametrize(("model_type", "edit", "word"), REFUSED, ids=[word for *_, word in REFUSED])
def test_refused(tmp_path, model_type, edit, word):
    assert_refused(convert(tmp_path, model_type, edit=edit).path, word)


@pytest.mark.parametrize("architecture", ["gemma3n", "mixtral"])
def test_only_llama_cpps_own_names_are_taken(tmp_path, architecture):
    path = write(tmp_path / "tiny.gguf", architecture, {}, {})
    assert_refused(path, architecture, "qwen35moe", hf_overrides={"model_type": "llama"})
