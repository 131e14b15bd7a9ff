"""Graphs give transformers' logits, however the config is spelled, and what they cannot compute is refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_model

from qcompile._checkpoint import Weights, describe, load
from qcompile._errors import CompileError
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from qcompile_kernels.encoding import Block, Encoding
from support import checkpoints
from support.checkpoints import LLAMA3_ROPE, relative_errors
from support.editing import assert_matches, assert_refused, edit_json, edit_tensors, matrices, outcome

LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}
MODELS = [
    ("llama", {}),
    ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16}),
    ("llama", {"rope_parameters": LINEAR_ROPE, "num_key_value_heads": 4}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
    ("qwen2", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    ("qwen3", {"head_dim": 64}),
    ("qwen3", {"attention_bias": True}),
]


@pytest.mark.parametrize("writer", ["safetensors", "gptq", "gguf"])
@pytest.mark.parametrize(("architecture", "config"), MODELS)
def test_logits(tmp_path, writer, architecture, config):
    if writer == "gguf":
        pytest.importorskip("gguf")
    checkpoint = assert_matches(getattr(checkpoints, writer)(tmp_path, architecture, **config))
    graph = checkpoint.graph
    assert (graph.architecture, graph.context, checkpoint.notes, checkpoint.ignored) == (architecture, 512, [], {})
    assert (graph.operations[0].table is graph.operations[-1].weight) == config.get("tie_word_embeddings", False)
    assert len({step.output.name for step in graph.operations}) == len(graph.operations)


def test_shared_checkpoints_match(shared):
    files = sorted(shared.glob("checkpoints/*/*/case.json"))
    assert files
    for file in files:
        graph = load(file.parent / json.loads(file.read_text())["entry"]).graph
        expected = np.load(file.parent / "expected.npz")
        errors = relative_errors(evaluate(graph, expected["tokens"].tolist()).logits, expected["logits"])
        assert errors.max() < 1e-4, file.parent.name


@pytest.mark.parametrize("rope", [LLAMA3_ROPE, LINEAR_ROPE])
@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_transformers_4_spellings(tmp_path, rope, type_key):
    case = checkpoints.safetensors(tmp_path, rope_parameters=rope)
    scaling = {type_key if key == "rope_type" else key: value for key, value in rope.items() if key != "rope_theta"}
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": scaling, "torch_dtype": "bfloat16"}
    edit_json(tmp_path / "config.json", "rope_parameters", "dtype", "head_dim", **old)
    assert assert_matches(case).dtype == "bf16"


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_class_defaults(tmp_path, architecture):
    from transformers import AutoConfig

    defaults = AutoConfig.for_model(architecture)
    left_out = {key: getattr(defaults, key) for key in ("rope_parameters", "rms_norm_eps", "max_position_embeddings")}
    case = checkpoints.safetensors(tmp_path, architecture, **left_out)
    kept = {"model_type": architecture, "num_hidden_layers": 2, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(kept))
    graph = assert_matches(case).graph
    assert (graph.context, graph.operations[1].epsilon) == (defaults.max_position_embeddings, defaults.rms_norm_eps)


@pytest.mark.parametrize(
    "claim",
    [
        {"vocab_size": 300},
        {"intermediate_size": 64},
        {"hidden_size": 64},
        {"num_key_value_heads": 4},
        {"attention_bias": True},
        {"tie_word_embeddings": True},
        {"auto_map": {"AutoModelForCausalLM": "custom.Model"}},
    ],
)
def test_tensors_outrank_the_config_with_a_note(tmp_path, claim):
    case = checkpoints.safetensors(tmp_path)
    edit_json(tmp_path / "config.json", **claim)
    assert assert_matches(case).notes


def test_head_counts_that_could_be_wrong_either_way(tmp_path):
    case = checkpoints.safetensors(tmp_path)
    edit_json(tmp_path / "config.json", "head_dim", num_attention_heads=8)
    assert_refused(tmp_path, "num_attention_heads (8)", "head_dim")
    edit_json(tmp_path / "config.json", num_attention_heads=4, num_key_value_heads=4)
    assert assert_matches(case).notes
    edit_json(tmp_path / "config.json", num_key_value_heads=1, head_dim=32)
    assert assert_matches(case).notes


def test_tied_weights_saved_under_the_name_of_the_head(tmp_path):
    case = checkpoints.safetensors(tmp_path, dtype="float32", tie_word_embeddings=True)
    before = outcome(load(tmp_path))
    save_model(case.model, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert outcome(assert_matches(case)) == before
    assert_refused(tmp_path, "embed_tokens.weight is missing", hf_overrides={"tie_word_embeddings": False})


def test_a_tied_head_keeps_its_bias(tmp_path):
    case = checkpoints.safetensors(tmp_path, tie_word_embeddings=True)
    bias = torch.linspace(-3, 3, 320)
    edit_tensors(tmp_path, {"lm_head.bias": bias})
    case.logits = case.logits + bias.numpy()
    assert_matches(case)


def test_a_class_renamed_by_sharded_training(tmp_path):
    case = checkpoints.safetensors(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", architectures=["FSDPQwen2ForCausalLM"])
    assert_matches(case)


def test_the_override_that_a_refusal_offers_is_exact(tmp_path):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    case = checkpoints.safetensors(tmp_path, "qwen2", rope_parameters=dynamic)
    with pytest.raises(CompileError, match="--hf-overrides") as caught:
        load(tmp_path)
    assert_matches(case, hf_overrides=str(caught.value).split("'")[-2])


def test_biases_that_the_config_denies_are_used(tmp_path):
    case = checkpoints.safetensors(tmp_path, attention_bias=True, mlp_bias=True)
    edit_json(tmp_path / "config.json", attention_bias=False, mlp_bias=False)
    assert_matches(case)


def test_harmless_tensors_are_listed(tmp_path):
    case = checkpoints.safetensors(tmp_path, tie_word_embeddings=True)
    extras = {
        "lm_head.weight": torch.from_numpy(case.weights["lm_head.weight"]).bfloat16(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
    }
    edit_tensors(tmp_path, extras)
    checkpoint = assert_matches(case)
    assert checkpoint.ignored.keys() == extras.keys()
    assert "lm_head" not in matrices(checkpoint.graph)


@pytest.mark.parametrize(
    ("architecture", "idle"),
    [
        ("llama", {"sliding_window": 512}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False, "max_window_layers": 0, "layer_types": None}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2, "layer_types": None}),
        ("qwen3", {"sliding_window": None, "use_sliding_window": False, "rope_scaling": None}),
    ],
)
def test_windows_that_hide_nothing(tmp_path, architecture, idle):
    case = checkpoints.safetensors(tmp_path, architecture)
    edit_json(tmp_path / "config.json", **idle)
    assert not any(getattr(step, "window", 0) for step in assert_matches(case).graph.operations)


@pytest.mark.parametrize(
    ("architecture", "changes", "words"),
    [
        ("llama", {"model_type": "mamba", "architectures": None}, ["mamba", "qwen3"]),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, ["SequenceClassification", "qwen3"]),
        ("llama", {"model_type": None, "architectures": None}, ["model_type"]),
        ("llama", {"rope_scaling": {"type": "proportional", "factor": 4}}, ["'proportional'", "yarn"]),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, ["'dynamic'"]),
        ("llama", {"rope_scaling": {"factor": 4}}, ["rope_type"]),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}, ["low_freq_factor"]),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 10}}}, ["each type of layer"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("llama", {"rope_interleaved": True}, ["rope_interleaved"]),
        ("llama", {"hidden_act": "gelu"}, ["'gelu'", "silu"]),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, ["linear_attention"]),
        ("qwen3", {"model_type": "llama", "architectures": None}, ["_norm.weight", "no place"]),
        ("llama", {"num_hidden_layers": 1}, ["model.layers.1.", "layer count"]),
        ("llama", {"num_hidden_layers": 3}, ["model.layers.2.", "missing"]),
        ("llama", {"num_hidden_layers": 10**12}, ["num_hidden_layers"]),
        ("llama", {"num_attention_heads": 0}, ["num_attention_heads"]),
        ("llama", {"head_dim": 64}, ["q_proj", "256 x 128"]),
        ("llama", {"rms_norm_eps": "small"}, ["rms_norm_eps", "'small'"]),
        ("llama", {"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
    ],
)
def test_refused_configs(tmp_path, architecture, changes, words):
    checkpoints.safetensors(tmp_path, architecture)
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, *words)


@pytest.mark.parametrize(
    ("name", "change", "word"),
    [
        ("lm_head.weight", None, "tie_word_embeddings"),
        ("model.embed_tokens.weight", None, "missing"),
        ("model.layers.0.self_attn.k_proj.weight", None, "missing"),
        ("model.layers.1.self_attn.k_proj.bias", None, "missing"),
        ("model.norm.weight", None, "missing"),
        ("model.norm.weight", lambda weight: weight[1:], "[128]"),
        ("model.layers.0.mlp.up_proj.weight", lambda weight: weight[1:], "191 x 128"),
        ("model.layers.0.mlp.down_proj.weight", lambda weight: weight.T, "192 x 128"),
        ("model.layers.0.self_attn.k_proj.weight", lambda weight: weight[:32], "32 x 128"),
        ("model.layers.0.mlp.up_proj.weight", lambda weight: weight[:0], "[0, 128]"),
        ("model.layers.0.mlp.up_proj.weight", lambda weight: weight[None], "[1, 192, 128]"),
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1), "no place"),
    ],
)
def test_refused_tensors(tmp_path, name, change, word):
    checkpoints.safetensors(tmp_path, "qwen2")
    edit_tensors(tmp_path, {name: change})
    assert_refused(tmp_path, name, word)


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (lambda writer: writer.add_string("llama.rope.scaling.type", "longrope"), "'longrope'"),
        (lambda writer: writer.add_rope_scaling_attn_factors(1.2), "attention_factor"),
        (lambda writer: writer.add_rope_dimension_count(16), "partial rope"),
        (lambda writer: writer.add_expert_count(8), "expert_used_count"),
        (lambda writer: writer.add_causal_attention(False), "causal"),
        (lambda writer: writer.add_logit_scale(2.0), "llama.logit_scale"),
        (lambda writer: writer.add_type("adapter"), "adapter"),
        (lambda writer: writer.add_tensor("blk.0.attn_sinks.weight", np.ones(4, np.float32)), "attn_sinks"),
        (lambda writer: writer.add_tensor("rope_freqs.weight", np.zeros(16, np.float32)), "rope"),
        (lambda writer: writer.kv_data[0].pop("llama.block_count"), "llama.block_count"),
    ],
)
def test_refused_gguf_metadata(tmp_path, edit, word):
    pytest.importorskip("gguf")
    assert_refused(checkpoints.gguf(tmp_path, edit=edit).path, word)


@pytest.mark.parametrize(("architecture", "config"), MODELS)
def test_describe_asks_for_what_transformers_has(architecture, config):
    asked = {}

    class Zeros(Weights):
        def matrix(self, module, rows, columns):
            asked[f"{module}.weight"] = rows, columns
            encoding = Encoding.dense("f32")
            return Matrix(module, rows, columns, encoding, lambda a, b: Block(encoding, np.zeros((b - a, columns))))

        def vector(self, name, length):
            asked[name] = (length,)
            return np.zeros(length, np.float32)

    model = checkpoints.random_model(architecture, **config)
    describe(model.config.to_dict(), Zeros())
    assert asked == {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
