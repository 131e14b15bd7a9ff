"""The metadata under a GGUF architecture's prefix, in the spelling of config.json."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from qcompile._architectures.decoder import MAX_LAYERS
from qcompile._architectures.rope import ORIGINAL, yarn_gain
from qcompile._containers.gguf_families import BIASED, FAMILIES, PATTERN, RECURRENT, SOFTMAX, WINDOW, Family
from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._json import DOWNLOAD_AGAIN, Settings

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
LONGROPE_TENSORS = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
MAX_FACTORS = 4096
SILU, GELU = ("silu", "swish", "swiglu"), ("gelu", "gelu_pytorch_tanh", "geglu")
OTHER_KEYS = re.compile(
    r"rope\.(scale_linear|scaling\.(type|factor|attn_factor|finetuned))"  # read with the rope
    r"|nextn_predict_layers"  # read with the layers
    r"|attention\.value_length|vocab_size_unpadded"  # the tensors and the token types show these
    r"|pooling_type|classifier\.\w+|embedding_length_out"  # for embeddings and ranking, not for the logits
    r"|(vision|mm)\..*"  # for images
    # Converters copied these from configs, and neither the model's class nor llama.cpp reads them.
    r"|attention\.layer_norm_epsilon|tensor_data_layout|use_parallel_residual"
)
# Keys that do nothing unless the second one is set.
DEPENDENT_KEYS = {r"expert_\w+": "expert_count", r".*_swa|attention\.sliding_window_pattern": WINDOW}
# Options that are not computed, and the values at which each does nothing. llama.cpp often writes "off" as 0.
IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (1,),
    "attention.temperature_scale": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, SOFTMAX),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.dimension_sections": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def stated(metadata: Settings, architecture: str) -> Settings:
    """Without the prefix. A list with the same value for every layer becomes that value, unless it marks layers."""
    prefix = f"{architecture}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    lists = {key: value for key, value in values.items() if isinstance(value, list) and key not in (PATTERN, RECURRENT)}
    return Settings(values | {key: value[0] for key, value in lists.items() if len(set(value)) == 1}, metadata.origin)


def check(own: Settings, architecture: str) -> None:
    """Refuse a missing key, and one that could change the answer in a way that is not computed."""
    family = FAMILIES[architecture]
    prefixed = Settings({f"{architecture}.{key}": value for key, value in own.values.items()}, own.origin)
    for key in REQUIRED_KEYS:
        prefixed.number(f"{architecture}.{key}")
    for key in (key for key, name in family.keys.items() if name not in family.implied):
        prefixed.number(f"{architecture}.{key}", least=0)
    known = {*CONFIG_KEYS, *YARN_KEYS, *family.keys, *family.read}
    idle = IDLE_VALUES | {"hidden_activation": GELU if architecture.startswith("gemma") else SILU}
    for key, value in own.values.items():
        unused = any(re.fullmatch(keys, key) and not own.values.get(switch) for keys, switch in DEPENDENT_KEYS.items())
        if not (key in known or unused or OTHER_KEYS.fullmatch(key) or value in idle.get(key, ())):
            raise own.unsupported(f"the key {architecture}.{key[:100]} = {value!r:.60}", "no such option")


def drafting_layers(own: Settings) -> int:
    """They come last, and block_count includes them."""
    return own.integer("nextn_predict_layers", 0, least=0, most=own.integer("block_count", most=MAX_LAYERS) - 1)


def translate(own: Settings, family: Family, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """`tensors` go by their stored names."""
    names = CONFIG_KEYS | dict(family.keys)
    config: dict[str, Any] = {"rope_theta": 10000, "partial_rotary_factor": 1, "sliding_window": None} | family.implied
    config |= {names[key]: value for key, value in own.values.items() if key in names}
    config["num_hidden_layers"] = own.integer("block_count") - drafting_layers(own)
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config["sliding_window"] = config["sliding_window"] or None
    config["use_sliding_window"], config["max_window_layers"] = bool(config["sliding_window"]), 0
    config["tie_word_embeddings"] = "output.weight" not in tensors
    if tensors.keys() & LONGROPE_TENSORS.keys():
        config |= _longrope(own, tensors)
    else:
        config["rope_scaling"] = _rope_scaling(own)
    biased = any(name.endswith(".exp_probs_b.bias") for name in tensors)
    return config | family.derive(Settings(own.values | {BIASED: biased}, own.origin), Settings(config, own.origin))


def _longrope(own: Settings, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The converter does not always name this type of rope, but it stores the factors as tensors."""
    plain = _rope_scaling(own)
    if plain["rope_type"] not in ("default", "linear", "longrope") or plain["factor"] != 1:
        raise own.unsupported("rope.scaling.factor or YaRN beside LongRoPE's factors", "one kind of rope scaling")
    original = own.integer("rope.scaling.original_context_length", own.integer("context_length"))
    gain = own.number("rope.scaling.attn_factor", 1)
    scaling = {"rope_type": "longrope", "attention_factor": gain, ORIGINAL: original}
    for name, key in LONGROPE_TENSORS.items():
        if (tensor := tensors.get(name)) is None:
            raise CompileError(f"The tensor {name} is missing from {own.origin}. {DOWNLOAD_AGAIN}")
        tensor.expect(("F32",), (min(tensor.shape[0], MAX_FACTORS),))
        scaling[key] = tensor.whole(np.dtype("<f4")).tolist()
    return {"rope_scaling": scaling, ORIGINAL: original}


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
