"""A tiny config for each family, with the options that set it apart switched on. Windows are shorter than the text."""

from support import checkpoints

ROPE = {"rope_type": "default", "rope_theta": 1000.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = ROPE | {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 8 for index in range(12)],
    "long_factor": [1.5 + index for index in range(12)],
}
GEMMA = {"tie_word_embeddings": True, "head_dim": 64}
SANDWICH = GEMMA | {"sliding_window": 12, "query_pre_attn_scalar": 40}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": ROPE | {"partial_rotary_factor": 0.25},
}
THREE_AXES = {"rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
FAMILIES = {
    "mistral": {"sliding_window": 12},
    "mixtral": {"num_local_experts": 4},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32, "pad_token_id": None},
    "gemma": GEMMA | {"num_key_value_heads": 1},
    "gemma2": SANDWICH | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0},
    "gemma3_text": SANDWICH
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": ROPE | {"rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 30000.0, "factor": 4.0},
        },
    },
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "qwen3_next": HYBRID | SHARED,
    "qwen3_5_text": HYBRID | THREE_AXES,
    "qwen3_5_moe_text": HYBRID | THREE_AXES | SHARED,
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT | {"q_lora_rank": 96},
    "gpt_oss": {
        "num_local_experts": 6,
        "intermediate_size": 64,  # so that gate_up_proj is square, and only its values show which way it lies
        "sliding_window": 12,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
}


def saved(folder, family, **changes):
    return checkpoints.safetensors(folder, family, **FAMILIES.get(family, {}) | changes)
