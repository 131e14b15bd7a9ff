"""A GGUF model, with what llama.cpp's converter changed put back: names, config keys and the order of rows."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcompile._architectures.rope import yarn_gain
from qcompile._containers import Contents, gguf_file
from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._json import Settings

PAIRED_ROPE = {"llama"}  # architectures whose query and key rows are stored with each rotated pair side by side
MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs": "model.rotary_emb.divisors",
}
LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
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
YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_truncate": "truncate",
}
# These have no default in GGUF, and one borrowed from transformers would be a guess.
REQUIRED_KEYS = ("context_length", "block_count", "attention.head_count", "attention.layer_norm_rms_epsilon")
# Keys that are read elsewhere, shown by the tensors' shapes, or idle unless experts or YaRN are switched on.
OTHER_KEYS = re.compile(
    r"rope\.(scale_linear|scaling\.(type|factor|attn_factor|original_context_length|finetuned|yarn_\w+))"
    r"|attention\.(value_length|layer_norm_epsilon)|expert_\w+|pooling_type"
)


def read(path: Path, vet: Callable[[Settings], object]) -> tuple[Contents, Settings]:
    """The model, and the metadata, which also holds the tokenizer. `vet` may refuse the architecture first."""
    files, metadata, stored = gguf_file.read_split(path)
    architecture = metadata.text("general.architecture")
    if (kind := metadata.text("general.type", "model")) != "model":
        raise CompileError(f"{path} is a GGUF {kind}, not a language model. Pass the model's own file.")
    tensors: dict[str, Tensor] = {}
    for tensor in stored:
        if tensors.setdefault(_canonical(tensor.name), tensor) is not tensor:
            raise tensor.file.damaged(f"it has two tensors named {tensor.name}")
    prefix = f"{architecture}."
    stated = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    config = _config(Settings(stated, metadata.origin), architecture)
    vet(Settings(config, metadata.origin))
    for key in REQUIRED_KEYS:
        metadata.number(prefix + key)
    if unknown := [key for key in stated if key not in CONFIG_KEYS and not OTHER_KEYS.fullmatch(key)]:
        raise metadata.unsupported(f"the key {prefix}{unknown[0][:100]}", "no such option")
    config["tie_word_embeddings"] = "lm_head.weight" not in tensors
    if architecture in PAIRED_ROPE:
        _unpair(tensors, metadata.integer(prefix + "attention.head_count"))
    contents = Contents("gguf", files, Settings(config, metadata.origin), tensors, Settings({}, metadata.origin))
    return contents, metadata


def _canonical(name: str) -> str:
    module, _, part = name.rpartition(".")
    if (layer := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and layer[2] in LAYER_MODULES:
        return f"model.layers.{layer[1]}.{LAYER_MODULES[layer[2]]}.{part}"
    return f"{MODULES[module]}.{part}" if module in MODULES else name


def _config(own: Settings, architecture: str) -> dict[str, Any]:
    stated = own.values
    config = {CONFIG_KEYS[key]: value for key, value in stated.items() if key in CONFIG_KEYS}
    config["model_type"] = architecture
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    if config.get("sliding_window") == 0:
        del config["sliding_window"]
    config["use_sliding_window"], config["max_window_layers"] = "sliding_window" in config, 0

    rope_type = own.text("rope.scaling.type", "linear")
    config["rope_scaling"] = {
        "rope_type": "default" if rope_type == "none" else rope_type,
        "factor": stated.get("rope.scaling.factor") or stated.get("rope.scale_linear") or 1,
        "attn_factor": stated.get("rope.scaling.attn_factor"),
    }
    if rope_type == "yarn":
        config["rope_scaling"] |= _yarn(own)
    return config


def _yarn(own: Settings) -> dict[str, Any]:
    if own.number("rope.scaling.yarn_log_multiplier", 0, least=0):
        raise own.unsupported("rope.scaling.yarn_log_multiplier", "plain YaRN")
    yarn = {name: own.values.get(f"rope.scaling.{key}") for key, name in YARN_KEYS.items()}
    # The converter saves a config's attn_factor under the same key. That one is used to cancel YaRN's own gain.
    gain = own.number("rope.scaling.yarn_attn_factor", 1) * yarn_gain(own.number("rope.scaling.factor", 1, least=0))
    if yarn["attention_factor"] and abs(gain - 1) < 1e-3:
        yarn["attention_factor"] = gain
    return yarn


def _unpair(tensors: dict[str, Tensor], heads: int) -> None:
    """Within a head, stored row 2j is row j, and stored row 2j + 1 is row j + size / 2."""
    query = tensors.get("model.layers.0.self_attn.q_proj.weight")
    size = query.shape[0] // heads if query else 0
    for name, tensor in tensors.items():
        # A shape that does not divide is left for the architecture to refuse.
        moved = re.search(r"\.[qk]_proj\.(weight|bias)$", name) and tensor.size
        if moved and size and size % 2 == 0 and tensor.shape[0] % size == 0:
            order = np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
            tensors[name] = replace(tensor, order=order)
