"""GGUF files of every family, laid out as llama.cpp's converter does it, with transformers' logits.

    case = convert(tmp_path, "qwen3_moe", experts="MXFP4", edit=lambda keys, tensors: ..., num_hidden_layers=2)

`edit` may change the keys, which lack the architecture's prefix, and the tensors. Other keywords go to the config.
"""

import math
import re
from pathlib import Path

import gguf
import numpy as np

from support import checkpoints, ggml
from support.exported import FAMILIES

# Each key, and the names that configs have for it.
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "leading_dense_block_count": "first_k_dense_replace",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.dimension_sections": "mrope_section",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def convert(folder, model_type, *, experts="F32", edit=None, model=None, drafting=None, **config):
    """`experts` is the type of the routed experts. All else is F32.

    `model` takes the place of a new random one. `drafting` are the tensors of one more layer, by DeepSeek's names.
    """
    architecture, usual = FAMILIES[model_type]
    model = model or checkpoints.random_model(model_type, **usual | config)
    family = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, tensors = gguf.get_tensor_name_map(family, model.config.num_hidden_layers + 1), {}
    for name, values in (model.state_dict() | (drafting or {})).items():
        if name != "lm_head.weight" or not model.config.tie_word_embeddings:
            for new_name, stored in _converted(name, values.numpy(), model.config, architecture):
                tensors[names.get_name(new_name, (".weight", ".bias")) or _drafting_name(new_name)] = stored
    for name in [name for name in tensors if name.endswith("_exps.weight") and experts != "F32"]:
        tensors |= _quantized(name, tensors[name], experts)
    keys = _keys(model.config, tensors)
    if drafting:
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
    if edit:
        edit(keys, tensors)
    return checkpoints.Case(write(Path(folder) / "tiny.gguf", architecture, keys, tensors), model)


def write(path, architecture, keys, tensors):
    """A quantized tensor is a pair: its bytes and its type."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        adders.get(type(value), writer.add_array)(key[1:] if key[0] == "." else f"{architecture}.{key}", value)
    for name, tensor in tensors.items():
        values, kind = tensor if isinstance(tensor, tuple) else (tensor, "F32")
        writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def join(tensors, whole, *parts, axis=0):
    """In each layer that has all the parts, as the converter's options for fusing do."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        names = [name.replace(parts[0], part) for part in parts]
        if all(each in tensors for each in names):
            pieces = [tensors.pop(each) for each in names]
            quantized = isinstance(pieces[0], tuple)
            joined = np.concatenate([piece[0] if quantized else piece for piece in pieces], axis)
            tensors[name.replace(parts[0], whole)] = (joined, pieces[0][1]) if quantized else joined


def _converted(name, values, config, architecture):
    """Pairs of a name that gguf-py knows and a tensor. Those of experts are views of the model's own."""
    if "linear_attn" in name:
        return _recurrent(name, values, config, tiled=architecture != "qwen3next")
    if name.endswith("norm.weight") and architecture.startswith(("gemma", "qwen35", "qwen3next")):
        return [(name, values + 1)]
    if architecture in ("llama", "mistral3") and re.search("[qk]_proj", name):
        return [
            (name, values.reshape(-1, 2, config.head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape))
        ]
    if "kv_b_proj" in name:
        keys, rest = np.split(
            values.reshape(config.num_attention_heads, -1, values.shape[1]), [config.qk_nope_head_dim], 1
        )
        return [(name.replace("kv_b", "k_b"), keys.swapaxes(1, 2)), (name.replace("kv_b", "v_b"), rest)]
    if ".experts." in name:
        name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
        values = values.swapaxes(1, 2) if architecture == "gpt-oss" and values.ndim == 3 else values
        if "gate_up" not in name:
            return [(name, values)]
        halves = (values[:, ::2], values[:, 1::2]) if architecture == "gpt-oss" else np.split(values, 2, 1)
        return [(name.replace("gate_up", part), half) for part, half in zip(("gate", "up"), halves, strict=True)]
    name = name.replace("correction_bias", "correction.bias").replace("sinks", "sinks.weight")
    return [(name, values[0] if "shared_expert_gate" in name else values)]


def _drafting_name(name):
    """gguf-py lists a head's own tensors only for some families."""
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 100).get_name(name, (".weight",))


def _recurrent(name, values, config, tiled):
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    keys, size = config.linear_key_head_dim, config.linear_value_head_dim
    values = -np.exp(values) if "A_log" in name else values.squeeze()
    if "qkvz" in name:
        edges = np.cumsum([keys, keys, heads // key_heads * size])
        parts = np.split(values.reshape(key_heads, -1, values.shape[1]), edges, 1)
        *qkv, z = (part.reshape(-1, values.shape[1]) for part in parts)
        return [(name.replace("qkvz", "qkv"), np.concatenate(qkv)), (name.replace("qkvz", "z"), z)]
    if tiled and "norm" not in name:
        axis, first = int("out_proj" in name), 2 * key_heads * keys * bool(re.search("qkv|conv1d", name))
        order = np.arange(values.shape[axis])
        order[first:] = order[first:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).flatten()
        values = values.take(order, axis)
    return [(name.replace("dt_bias", "dt_proj.bias"), values)]


def _quantized(name, values, kind):
    """Gives the model the values that the blocks stand for."""
    if kind != "NVFP4":
        stored = gguf.quantize(np.ascontiguousarray(values), gguf.GGMLQuantizationType[kind])
        values[:] = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
        return {name: (stored, kind)}
    count, rows, columns = values.shape
    rng = np.random.default_rng(list(name.encode()))
    blocks = ggml.random_blocks(rng, kind, count * rows, columns // 64)
    levels = ggml.dequantize(kind, blocks).reshape(values.shape)
    scales = (rng.uniform(0.5, 2, count) / levels.std() / columns**0.5).astype(np.float32)
    values[:] = levels * scales[:, None, None]
    factors = {name.replace("weight", part): scales for part in ("scale", "input_scale")}
    return {name: (blocks.reshape(count, rows, -1), kind)} | factors


def _keys(config, tensors):
    """A key that starts with a dot has no prefix. LongRoPE adds tensors."""
    ropes = config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    stated = config.to_dict() | rope
    keys = {key: stated[name] for key, names in KEYS.items() for name in names.split() if stated.get(name)}
    if "sliding_attention" in ropes:
        keys["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
    if "partial_rotary_factor" in rope:
        keys["rope.dimension_count"] = int(config.head_dim * rope["partial_rotary_factor"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"] = rope["rope_type"]
    if rope["rope_type"] == "longrope":
        original = keys["rope.scaling.original_context_length"]
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(keys["context_length"] / original, original))
        tensors |= {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    if "ssm.state_size" in keys:
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    if "attention.kv_lora_rank" in keys:
        rank = config.kv_lora_rank
        keys |= {"attention.key_length": rank + config.qk_rope_head_dim, "attention.value_length": rank}
        keys |= {"attention.head_count_kv": 1, "rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim", 0) / 10}
        keys |= {"expert_weights_norm": True, "expert_gating_func": 2} if config.model_type == "deepseek_v3" else {}
    tokens = [checkpoints.tokenizer().id_to_token(i) or f"[PAD{i}]" for i in range(config.vocab_size)]
    text = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": checkpoints.MERGES}
    return keys | {f".tokenizer.ggml.{key}": value for key, value in text.items()}
