"""Each family's graph gives transformers' logits, under every spelling of its config, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qcompile._architectures import find
from qcompile._checkpoint import Weights, describe, load
from qcompile._graph import Attention, matrices_of
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from qcompile_kernels.encoding import Encoding
from support import checkpoints, families
from support.checkpoints import Case, relative_errors
from support.editing import assert_matches, assert_refused, edit_json, edit_tensors
from support.families import FAMILIES, LONGROPE, ROPE, YARN

SLIDING = {"sliding_window": 8, "use_sliding_window": True}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: families.saved(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy(family, *removed, **changed):
        case = Case(shutil.copytree(originals[family].path, tmp_path, dirs_exist_ok=True), originals[family].model)
        edit_json(tmp_path / "config.json", *removed, **changed)
        return case

    return copy


@pytest.mark.parametrize("family", FAMILIES)
def test_logits(originals, family):
    checkpoint = assert_matches(originals[family])
    graph = checkpoint.graph
    assert (graph.architecture, checkpoint.notes, checkpoint.ignored) == (family.removesuffix("_text"), [], {})
    assert len({step.output.name for step in graph.operations}) == len(graph.operations)
    matrices = {matrix for step in graph.operations for matrix in matrices_of(step)}
    assert len({matrix.name for matrix in matrices}) == len(matrices)
    assert {(matrix.parent or matrix).name for matrix in matrices} == checkpoint.stored.keys()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", SLIDING | {"max_window_layers": 1}),
        ("qwen3", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}),
        ("ministral", {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}),
        ("mixtral", {"sliding_window": 8, "num_experts_per_tok": 1}),
        ("phi3", {"sliding_window": 8, "rope_parameters": ROPE, "tie_word_embeddings": True}),
        ("phi3", {"rope_parameters": LONGROPE | {"attention_factor": 1.4}}),
        ("phi3", {"rope_parameters": LONGROPE | {"factor": 3.0}}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma3_text", {"final_logit_softcapping": 4.0, "sliding_window": 512}),
        ("qwen3_moe", SLIDING | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
        ("qwen3_moe", {"decoder_sparse_step": 2}),
        ("qwen3_next", {"attention_bias": True, "norm_topk_prob": False, "linear_conv_kernel_dim": 3}),
        ("qwen3_next", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_num_key_heads": 1}),
        ("deepseek_v2", {"topk_method": "greedy", "rope_parameters": YARN, "attention_bias": True, "mlp_bias": True}),
        ("deepseek_v3", {"rope_interleave": False, "attention_bias": True, "rms_norm_eps": 0.05}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_parameters": ROPE}),
        ("gpt_oss", {"swiglu_alpha": 1.2, "attention_bias": False, "intermediate_size": 96}),
    ],
)
def test_options(tmp_path, family, options):
    assert_matches(families.saved(tmp_path, family, **options))


@pytest.mark.parametrize("length", [32, 33])
def test_longrope_on_both_sides_of_its_threshold(originals, length):
    case = originals["phi3"]
    graph, tokens = load(case.path).graph, case.tokens[:length]
    assert relative_errors(evaluate(graph, tokens).logits, case.oracle(tokens)).max() < 1e-4


def test_a_llama_with_a_window_is_a_mistral(copy_of):
    assert_matches(copy_of("mistral", "architectures", model_type="llama"))


FACTORS = {key: LONGROPE[key] for key in ("short_factor", "long_factor")}
OLD_PHI = {"rope_theta": 1000, "partial_rotary_factor": 0.75}
OLD_GEMMA = {"rope_theta": 30000, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 4}}
OLD_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "mscale": 1, "mscale_all_dim": 0.7}
REMOTE_CODE = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "ep_size": 1}


@pytest.mark.parametrize(
    ("family", "removed", "changed"),
    [
        ("phi3", ["rope_parameters"], OLD_PHI | {"rope_scaling": FACTORS | {"type": "longrope"}}),
        ("phi3", ["rope_parameters", "head_dim"], OLD_PHI | {"rope_scaling": FACTORS | {"type": "su"}}),
        ("phi3", ["original_max_position_embeddings"], {}),
        ("gemma", [], {"hidden_act": "gelu"}),
        ("gemma", [], {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh"}),
        ("gemma2", ["layer_types"], {"hidden_act": "gelu_pytorch_tanh"}),
        ("gemma3_text", ["layer_types", "rope_parameters"], OLD_GEMMA | {"sliding_window_pattern": 2}),
        ("gemma3_text", [], {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}),
        ("mistral", [], {"sliding_window": [12, 12]}),
        ("qwen3_moe", ["num_local_experts"], {"num_experts": 6}),
        ("qwen3_next", ["layer_types", "rope_parameters"], {"full_attention_interval": 2, "rope_theta": 1000}),
        ("qwen3_5_text", [], {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}),
        ("deepseek_v3", ["rope_parameters"], REMOTE_CODE | {"rope_theta": 1000, "rope_scaling": OLD_YARN}),
        ("deepseek_v3", ["n_routed_experts", "n_shared_experts"], {"q_lora_rank": None}),
        ("gpt_oss", ["layer_types", "num_experts_per_tok", "swiglu_alpha"], {"experts_per_token": 4}),
    ],
)
def test_other_spellings(copy_of, family, removed, changed):
    assert_matches(copy_of(family, *removed, **changed))


class Numbered(Weights):
    """Matrices that are never read."""

    def matrix(self, module, rows, columns):
        return Matrix(module, rows, columns, Encoding.dense("bf16"), None)

    def vector(self, name, length):
        return np.linspace(0, 1, length, dtype=np.float32)


def summary(value):
    if isinstance(value, Matrix):
        return value.name, value.rows, value.columns
    if isinstance(value, tuple):
        return list(map(summary, value))
    if hasattr(value, "__dataclass_fields__"):
        return list(map(summary, vars(value).values()))
    return value.tobytes() if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("family", [*FAMILIES, "ministral"])
def test_class_defaults(family):
    """A config with only the sizes that tensors would show means what transformers fills in."""
    from transformers import AutoConfig

    given = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}  # that class has none
    layers = find(Settings({"model_type": family}, "")).DEFAULTS["num_hidden_layers"]
    assert layers == AutoConfig.for_model(family).num_hidden_layers
    given["num_hidden_layers"] = 6 if "gemma" in family else 4  # a whole period
    full = AutoConfig.for_model(family, **given).to_dict()
    given |= {key: full[key] for key in ("model_type", "vocab_size", "hidden_size", "intermediate_size") if key in full}
    given |= {"moe_intermediate_size": 1407} if family == "deepseek_v2" else {}
    assert summary(describe(given, Numbered())) == summary(describe(full, Numbered()))


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Qwen3-30B-A3B", 30.5), ("gpt-oss-20b", 20.9), ("DeepSeek-R1", 671), ("DeepSeek-V2-Lite", 15.7)],
)
def test_real_shapes_have_their_published_sizes(shared, name, billions):
    graph = describe(json.loads((shared / "model-shapes.json").read_text())[name], Numbered())
    matrices = {matrix for step in graph.operations for matrix in matrices_of(step)}
    assert sum(matrix.rows * matrix.columns for matrix in matrices) == pytest.approx(billions * 1e9, rel=0.003)


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix"),
    [
        ("gemma3_text", "gemma3", "language_model.model."),
        ("mistral", "mistral3", "language_model.model."),
        ("qwen3_5_text", "qwen3_5", "model.language_model."),
        ("qwen3_5_moe_text", "qwen3_5_moe", "model.language_model."),
    ],
)
def test_wrappers(copy_of, family, wrapper, prefix):
    case = copy_of(family)
    inner, file = json.loads((case.path / "config.json").read_text()), case.path / "model.safetensors"
    del inner["model_type"], inner["architectures"]
    outer = {"model_type": wrapper, "architectures": ["SomeForConditionalGeneration"], "text_config": inner}
    (case.path / "config.json").write_text(json.dumps(outer))
    tensors = {name.replace("model.", prefix, 1): tensor.clone() for name, tensor in load_file(file).items()}
    unused = ["vision_tower.encoder.weight", "model.visual.merger.bias", "mtp.fc.weight", "mtp.embed_tokens.weight"]
    save_file(tensors | {name: torch.ones(2) for name in unused}, file)
    assert assert_matches(case).ignored.keys() == set(unused)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("stated", "window"), [({}, 4096), ({"sliding_window": None}, 0)])
def test_null_is_no_window_and_absence_is_the_default(copy_of, wrapped, stated, window):
    config = copy_of("mistral", "sliding_window", **stated).path / "config.json"
    if wrapped:
        config.write_text(json.dumps({"model_type": "llava", "text_config": json.loads(config.read_text())}))
    graph = load(config.parent, hf_overrides={"max_position_embeddings": 8192}).graph
    assert {step.window for step in graph.operations if isinstance(step, Attention)} == {window}


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 4.0}}},
    ],
)
def test_overriding_the_global_rope_leaves_the_local_one(copy_of, overrides):
    ropes = FAMILIES["gemma3_text"]["rope_parameters"] | {"full_attention": ROPE | {"rope_theta": 30000}}
    assert_matches(copy_of("gemma3_text", rope_parameters=ropes), hf_overrides=overrides)


def test_stretching_a_rope_of_three_axes_with_the_whole_section_repeated(tmp_path):
    ropes = families.THREE_AXES["rope_parameters"]
    case = families.saved(tmp_path, "qwen3_5_text", rope_parameters=ropes | YARN)
    edit_json(tmp_path / "config.json", rope_parameters=ropes)
    assert_matches(case, hf_overrides={"text_config": {"rope_parameters": ropes | YARN}})


def test_overriding_how_much_turns(copy_of):
    assert_matches(copy_of("qwen3_next", rotary_dim=32), hf_overrides={"partial_rotary_factor": 0.25})


def test_drafting_layers_are_listed_but_others_past_the_count_are_not(copy_of):
    case = copy_of("deepseek_v3", num_nextn_predict_layers=1)
    parts = ("enorm.weight", "eh_proj.weight", "embed_tokens.weight", "mlp.experts.0.up_proj.weight")
    extras = {f"model.layers.2.{part}": torch.ones(2, 2) for part in parts}
    edit_tensors(case.path, extras)
    assert assert_matches(case).ignored.keys() == extras.keys()
    assert_refused(case.path, "no place", "model.layers.1.", hf_overrides={"num_hidden_layers": 1})


def test_what_only_the_original_deepseek_code_reads(tmp_path):
    """V2 with every routing key of V3 is V3. And V2 that normalizes one chosen expert gives it a weight of 1."""
    case = families.saved(tmp_path, "deepseek_v3", first_k_dense_replace=0)
    edit_json(tmp_path / "config.json", "architectures", model_type="deepseek_v2", **REMOTE_CODE)
    assert_matches(case)
    assert_refused(tmp_path, "model.layers.1.mlp.gate_proj", "missing", hf_overrides={"moe_layer_freq": 2})

    single = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 1, "routed_scaling_factor": 1.0}
    case = families.saved(tmp_path, "deepseek_v3", **single)
    case.model.model.layers[1].mlp.gate.e_score_correction_bias.zero_()
    edit_tensors(tmp_path, {"model.layers.1.mlp.gate.e_score_correction_bias": None})
    edit_json(tmp_path / "config.json", "architectures", model_type="deepseek_v2")
    assert "norm_topk_prob" in assert_matches(case).notes[0]


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mistral", {"sliding_window": [8, 16]}, ["several sizes", "[8, 16]"]),
        ("mistral", {"sliding_window": ["wide"]}, ["sliding_window"]),
        ("mistral", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, ["llama_4_scaling_beta"]),
        ("mistral", {"num_local_experts": 4}, ["num_local_experts"]),
        ("mixtral", {"num_experts_per_tok": 5}, ["num_experts_per_tok", "only 4"]),
        ("phi3", {"rope_parameters": LONGROPE | {"long_factor": [1.0]}}, ["long_factor", "12"]),
        ("phi3", {"rope_parameters": LONGROPE | {"short_factor": [0] * 12}}, ["short_factor"]),
        ("phi3", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, ["long_mscale"]),
        ("phi3", {"rope_parameters": ROPE | {"partial_rotary_factor": 0.1}}, ["partial_rotary_factor", "3 of"]),
        ("phi3", {"num_key_value_heads": 4}, ["qkv_proj", "384 x 128"]),
        ("gemma", {"hidden_activation": "gelu"}, ["'gelu'", "hidden_activation"]),
        ("gemma", {"final_logit_softcapping": 30}, ["final_logit_softcapping"]),
        ("gemma", {"model_type": "paligemma", "num_hidden_layers": None, "text_config": {}}, ["both directions"]),
        ("gemma2", {"layer_types": ["full_attention"]}, ["layer_types", "2 layers"]),
        ("gemma2", {"attn_logit_softcapping": -1}, ["attn_logit_softcapping"]),
        ("gemma3_text", {"attn_logit_softcapping": 50}, ["attn_logit_softcapping"]),
        ("gemma3_text", {"use_bidirectional_attention": True}, ["use_bidirectional_attention"]),
        ("gemma3_text", {"sliding_window": None}, ["sliding_window"]),
        ("gemma3_text", {"model_type": "gemma3n_text"}, ["gemma3n_text", "gpt_oss"]),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 2}, ["sliding_attention", "linear_attention"]),
        ("qwen3_next", {"linear_num_key_heads": 3}, ["linear_num_key_heads"]),
        ("qwen3_next", {"linear_conv_kernel_dim": 2}, ["conv1d", "[384, 1, 2]"]),
        ("qwen3_next", {"hidden_act": "gelu_new"}, ["hidden_act"]),
        ("qwen3_5_text", {"attn_output_gate": False}, ["attn_output_gate"]),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, ["output_gate_type", "swish"]),
        ("deepseek_v2", {"norm_topk_prob": True}, ["norm_topk_prob", "routed_scaling_factor"]),
        ("deepseek_v3", {"topk_method": "gready"}, ["topk_method", "noaux_tc"]),
        ("deepseek_v3", {"scoring_func": "tanh"}, ["scoring_func", "sigmoid"]),
        ("deepseek_v3", {"n_group": 5}, ["n_group"]),
        ("deepseek_v3", {"n_group": 12}, ["n_group"]),
        ("deepseek_v3", {"topk_group": 5}, ["topk_group"]),
        ("deepseek_v3", {"num_experts_per_tok": 7}, ["num_experts_per_tok", "only 6"]),
        ("deepseek_v3", {"v_head_dim": 32}, ["kv_b_proj"]),
        ("deepseek_v3", {"index_topk": 2048}, ["index_topk"]),
        ("gpt_oss", {"swiglu_limit": "high"}, ["swiglu_limit"]),
    ],
)
def test_refused(copy_of, family, changes, words):
    assert_refused(copy_of(family, **changes).path, *words)


def test_phi_with_separate_projections(tmp_path):
    case = checkpoints.safetensors(tmp_path, "mistral")
    edit_json(tmp_path / "config.json", "architectures", model_type="phi3")
    assert_matches(case)
