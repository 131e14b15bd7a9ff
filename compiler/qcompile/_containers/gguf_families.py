"""What each of llama.cpp's architectures means. Much of it is in llama.cpp's code, and no key states it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from qcompile._json import Settings

Config = dict[str, Any]
WINDOW, PATTERN, LOCAL_BASE = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
RECURRENT = "attention.recurrent_layers"
BIASED = "has_selection_bias"  # no GGUF key or config has this: it says that the file has exp_probs_b tensors
SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func


@dataclass(frozen=True)
class Family:
    implied: Config  # keys of config.json, unless the file states them
    keys: Mapping[str, str] = field(
        default_factory=dict
    )  # its own, by their names in config.json; needed unless implied
    derive: Callable[[Settings, Settings], Config] = lambda own, config: {}  # what takes more than renaming
    read: tuple[str, ...] = ()  # the GGUF keys that `derive` accounts for
    modules: Mapping[str, str] = field(default_factory=dict)  # where a layer's tensors are not the usual ones
    paired: bool = False  # query and key rows are stored with each rotated pair side by side


def _llama(own: Settings, config: Settings) -> Config:
    if not own.integer("expert_count", 0, least=0):
        return {}
    return {"model_type": "mixtral", "num_experts_per_tok": own.integer("expert_used_count")}


def _layer_types(own: Settings, config: Settings, flags: str, period: int, kind: str) -> list[str]:
    """A list of flags marks the layers of this kind. Without one, the last layer of each period has full attention."""
    layers, marks = config.integer("num_hidden_layers"), own.values.get(flags)
    if not isinstance(marks, list):
        marks = [not period or (index + 1) % period for index in range(layers)]
    elif len(marks) < layers or not set(marks) <= {0, 1}:
        raise own.invalid(flags, f"a list of {layers} flags")
    return [kind if mark else "full_attention" for mark in marks[:layers]]


def _windows(own: Settings, config: Settings, period: int) -> Config:
    if not isinstance(own.values.get(PATTERN), list):
        period = own.integer(PATTERN, period, least=0)
    if not config.integer("sliding_window", 0, least=0):
        layers = config.integer("num_hidden_layers")
        return {"layer_types": ["full_attention"] * layers, "sliding_window": own.integer("context_length")}
    return {"layer_types": _layer_types(own, config, PATTERN, period, "sliding_attention")}


def _alternating(own: Settings, config: Settings) -> Config:
    if own.number(LOCAL_BASE, base := config.number("rope_theta")) != base:
        raise own.unsupported(f"a {LOCAL_BASE} that differs from rope.freq_base", "one rope for all layers")
    return _windows(own, config, 2)


def _query_scalar(config: Settings, layers_at_27b: int) -> Config:
    """The 27B models alone scale their queries by something other than the head size."""
    share = config.integer("hidden_size") // config.integer("num_attention_heads")
    largest = config.integer("num_hidden_layers") == layers_at_27b
    return {"query_pre_attn_scalar": share if largest else config.integer("head_dim", share)}


def _gemma2(own: Settings, config: Settings) -> Config:
    return _alternating(own, config) | _query_scalar(config, 46)


def _gemma3(own: Settings, config: Settings) -> Config:
    return _windows(own, config, 6) | _query_scalar(config, 62)


def _hybrid(own: Settings, config: Settings) -> Config:
    heads, period = own.integer("ssm.time_step_rank"), own.integer("full_attention_interval", 4)
    if not isinstance(own.values.get(RECURRENT, []), list):
        raise own.invalid(RECURRENT, "a list of flags")
    return {
        "linear_value_head_dim": own.integer("ssm.inner_size") // heads,
        "layer_types": _layer_types(own, config, RECURRENT, period, "linear_attention"),
    }


def _deepseek(own: Settings, config: Settings) -> Config:
    # Newer files describe the latent in key_length and value_length, and the heads in keys of their own.
    key, value = (
        own.integer(f"{name}_mla", own.integer(name)) for name in ("attention.key_length", "attention.value_length")
    )
    # A config saved by transformers does not name V3's sigmoid, so neither does its GGUF. Only V3 has the biases.
    gating = own.integer("expert_gating_func", 0, least=0) or (SIGMOID if own.flag(BIASED) else SOFTMAX)
    if gating not in (SOFTMAX, SIGMOID):
        raise own.unsupported(f"expert_gating_func = {gating}", "softmax (1) or sigmoid (2)")
    turned, groups = own.integer("rope.dimension_count"), own.integer("expert_group_count", 1, least=0) or 1
    # The converter keeps only mscale_all_dim. DeepSeek's configs give mscale the same value.
    strength = float(f"{own.number('rope.scaling.yarn_log_multiplier', 0, least=0) * 10:.6g}")
    strengths = {"mscale": strength, "mscale_all_dim": strength} if strength else {}
    return {
        "model_type": "deepseek_v3" if gating == SIGMOID else "deepseek_v2",
        "topk_method": "noaux_tc" if gating == SIGMOID else "group_limited_greedy",
        "n_group": groups,
        "topk_group": own.integer("expert_group_used_count") if groups > 1 else 1,
        "routed_scaling_factor": own.number("expert_weights_scale", 0, least=0) or 1,
        "q_lora_rank": own.integer("attention.q_lora_rank", 0, least=0) or None,
        "qk_nope_head_dim": key - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": value,
        "num_key_value_heads": config.integer("num_attention_heads"),
        "head_dim": None,
        "rotary_dim": None,
        "rope_scaling": config.section("rope_scaling").values | strengths,
    }


def _gpt_oss(own: Settings, config: Settings) -> Config:
    # Most published files are older than the key yarn_truncate, and every gpt-oss config has it off.
    scaling = {"truncate": False} | config.section("rope_scaling").values
    width = own.integer("expert_feed_forward_length", own.values.get("feed_forward_length"))
    return _alternating(own, config) | {"rope_scaling": scaling, "intermediate_size": width}


_GEMMA = {"norms_hold_one": True}
_SANDWICH = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_CHOSEN = {"expert_used_count": "num_experts_per_tok"}
_QWEN_EXPERTS = _CHOSEN | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_SHARED = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Text has the same position on each of the axes among which rope.dimension_sections divides the rope.
_HYBRID = ("ssm.inner_size", "full_attention_interval", RECURRENT, "rope.dimension_sections")
_QWEN35 = {"norms_hold_one": True, "linear_value_heads_tiled": True}
_DEEPSEEK = _CHOSEN | {
    "expert_count": "n_routed_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.kv_lora_rank": "kv_lora_rank",
}

FAMILIES = {
    "deepseek2": Family(
        {"model_type": "deepseek_v2", "norm_topk_prob": False, "first_k_dense_replace": 0},
        _DEEPSEEK,
        _deepseek,
        (
            *("attention.key_length_mla", "attention.value_length_mla", "attention.q_lora_rank"),
            *("expert_gating_func", "expert_group_count", "expert_group_used_count", "expert_weights_scale"),
            "rope.scaling.yarn_log_multiplier",
        ),
        {f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    ),
    "gemma": Family(_GEMMA | {"model_type": "gemma"}),
    "gemma2": Family(
        _GEMMA
        | {"model_type": "gemma2", "sliding_window": 4096, "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        derive=_gemma2,
        read=(PATTERN, LOCAL_BASE),
        modules=_SANDWICH,
    ),
    "gemma3": Family(
        _GEMMA | {"model_type": "gemma3_text", "rope_local_base_freq": 10000},
        # Files without rope.freq_base leave Gemma 3's whole rope to their engine, and GGUF's default is not it.
        {LOCAL_BASE: "rope_local_base_freq", "rope.freq_base": "rope_theta"},
        _gemma3,
        (PATTERN,),
        _SANDWICH,
    ),
    "gpt-oss": Family(
        {"model_type": "gpt_oss"},
        _CHOSEN | {WINDOW: "sliding_window", "expert_count": "num_local_experts"},
        _gpt_oss,
        (PATTERN, LOCAL_BASE, "expert_feed_forward_length"),
    ),
    "llama": Family({"model_type": "llama"}, derive=_llama, read=("expert_used_count",), paired=True),
    "mistral3": Family({"model_type": "mistral"}, derive=_llama, read=("expert_used_count",), paired=True),
    "phi3": Family({"model_type": "phi3"}, modules={"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Family({"model_type": "qwen2"}),
    "qwen3": Family({"model_type": "qwen3"}),
    "qwen3moe": Family({"model_type": "qwen3_moe", "norm_topk_prob": True}, _QWEN_EXPERTS),
    "qwen3next": Family(
        {"model_type": "qwen3_next", "norms_hold_one": True, "norm_topk_prob": True},
        _DELTA | _QWEN_EXPERTS | _SHARED,
        _hybrid,
        _HYBRID,
    ),
    "qwen35": Family(_QWEN35 | {"model_type": "qwen3_5_text"}, _DELTA, _hybrid, _HYBRID),
    "qwen35moe": Family(
        _QWEN35 | {"model_type": "qwen3_5_moe_text"}, _DELTA | _QWEN_EXPERTS | _SHARED, _hybrid, _HYBRID
    ),
}
