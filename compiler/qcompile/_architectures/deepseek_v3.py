"""DeepSeek V3 and R1: V2 with sigmoid scores, and a bias that steers the choice of groups and experts."""

from qcompile._architectures import deepseek_v2
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.draft import draft
from qcompile._architectures.latent import latent_attention

MODEL_TYPE = "deepseek_v3"
CLASS = "DeepseekV3ForCausalLM"
DEFAULTS = deepseek_v2.DEFAULTS | {
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}


def describe(model: Builder) -> None:
    decoder(model, latent_attention, deepseek_v2.mixture)
    draft(model, latent_attention, deepseek_v2.mixture)
