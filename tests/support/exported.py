"""Tiny configs of the families that converters export as GGUF and ONNX."""

import numpy as np

ROPE = {"rope_type": "default", "rope_theta": 1000.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA = {"head_dim": 64, "tie_word_embeddings": True, "rope_parameters": ROPE | {"rope_theta": 1e4}}
_SLIDING = _GEMMA | {"sliding_window": 8, "query_pre_attn_scalar": 64}
_TWO_ROPES = {"full_attention": ROPE | {"rope_type": "linear", "factor": 8.0}}
_TWO_ROPES["sliding_attention"] = ROPE | {"rope_theta": 100.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 96}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32}
_DELTA |= {"linear_value_head_dim": 16, "num_hidden_layers": 4}
_DELTA |= {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
_LATENT = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 24, "head_dim": 16}
_LATENT |= {"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "n_group": 4}
_LATENT |= {"topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 32}
_LATENT |= {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, "routed_scaling_factor": 2.5}
# By model_type: llama.cpp's name, and a config.
FAMILIES = {
    "gemma": ("gemma", _GEMMA),
    "gemma2": ("gemma2", _SLIDING | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3", _SLIDING | {"num_hidden_layers": 7, "rope_parameters": _TWO_ROPES}),
    "mistral": ("mistral3", {"sliding_window": None}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 3}),
    "phi3": ("phi3", {"sliding_window": 11, "pad_token_id": 0}),
    "qwen3_moe": ("qwen3moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3next", _DELTA | _SHARED | {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}),
    "qwen3_5_text": ("qwen35", _DELTA),
    "qwen3_5_moe_text": ("qwen35moe", _DELTA | _SHARED),
    "deepseek_v2": ("deepseek2", _LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek_v3": ("deepseek2", _LATENT),
    "gpt_oss": (
        "gpt-oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
        | {"rope_parameters": YARN | {"truncate": False}},
    ),
}
_LONGROPE = ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 32, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(2, 16, 12).tolist()}
LONG_PHI = {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32, "sliding_window": None}
LONG_PHI["pad_token_id"] = 0
GEMMA2, GEMMA3, GPT_OSS = (FAMILIES[name][1] for name in ("gemma2", "gemma3_text", "gpt_oss"))
