"""The metadata under a GGUF architecture's prefix, in the spelling of config.json."""

import re
from typing import Any

from qcompile._architectures.rope import yarn_gain
from qcompile._json import Settings

CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "expert_count": "num_local_experts",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.causal": "is_causal",
    "attention.scale": "attention_multiplier",
    "attention.clamp_kqv": "clip_qkv",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
}
# These have no default in GGUF, and one borrowed from transformers would be a guess.
REQUIRED_KEYS = ("context_length", "block_count", "attention.head_count", "attention.layer_norm_rms_epsilon")
YARN_KEYS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_ext_factor": "extrapolation_factor",
    "rope.scaling.yarn_truncate": "truncate",
}
OTHER_KEYS = re.compile(
    r"rope\.(scale_linear|scaling\.(type|factor|attn_factor|finetuned))"  # read with the rope
    r"|attention\.value_length|vocab_size_unpadded"  # the tensors and the token types show these
    r"|expert_\w+|.*_swa|attention\.sliding_window_pattern"  # idle without experts or a window, which are refused
    r"|pooling_type|classifier\.\w+|embedding_length_out"  # for embeddings and ranking, not for the logits
    # Converters copied these from configs, and neither the model's class nor llama.cpp reads them.
    r"|attention\.layer_norm_epsilon|tensor_data_layout|use_parallel_residual"
)
# Options that are not computed, and the values at which each does nothing. llama.cpp often writes "off" as 0.
IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (1,),
    "embedding_scale": (0, 1),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "leading_dense_block_count": (0,),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "residual_scale": (0, 1),
    "rope.dimension_sections": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def stated(metadata: Settings, architecture: str) -> Settings:
    """Without the prefix. A list with the same value for every layer becomes that value."""
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    uniform = {key: value[0] for key, value in values.items() if isinstance(value, list) and len(set(value)) == 1}
    return Settings(values | uniform, metadata.origin)


def check(own: Settings, architecture: str) -> None:
    """Refuse a missing key, and one that could change the answer in a way that is not computed."""
    prefixed = Settings({f"{architecture}.{key}": value for key, value in own.values.items()}, own.origin)
    for key in REQUIRED_KEYS:
        prefixed.number(f"{architecture}.{key}")
    for key, value in own.values.items():
        if not (key in CONFIG_KEYS | YARN_KEYS or OTHER_KEYS.fullmatch(key) or value in IDLE_VALUES.get(key, ())):
            raise own.unsupported(f"the key {architecture}.{key[:100]} = {value!r:.60}", "no such option")


def translate(own: Settings, architecture: str) -> dict[str, Any]:
    config = {CONFIG_KEYS[key]: value for key, value in own.values.items() if key in CONFIG_KEYS}
    config["model_type"] = architecture
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    if config.get("sliding_window") == 0:
        del config["sliding_window"]
    config["use_sliding_window"], config["max_window_layers"] = "sliding_window" in config, 0
    config["rope_scaling"] = _rope_scaling(own)
    return config


def _rope_scaling(own: Settings) -> dict[str, Any]:
    kind = own.text("rope.scaling.type", "linear")
    scaling = {
        "rope_type": "default" if kind == "none" else kind,
        "factor": own.values.get("rope.scaling.factor") or own.values.get("rope.scale_linear") or 1,
        "attn_factor": own.values.get("rope.scaling.attn_factor"),
    }
    if kind != "yarn":
        return scaling
    scaling |= {YARN_KEYS[key]: value for key, value in own.values.items() if key in YARN_KEYS}
    # The converter saves a config's attn_factor under the same key. That one is used to cancel YaRN's own gain.
    gain = own.number("rope.scaling.yarn_attn_factor", 1) * yarn_gain(own.number("rope.scaling.factor", 1, least=0))
    if "attention_factor" in scaling and abs(gain - 1) < 1e-3:
        scaling["attention_factor"] = gain
    return scaling
