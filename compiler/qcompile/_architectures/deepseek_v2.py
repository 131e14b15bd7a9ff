"""DeepSeek V2: latent attention, a few dense layers, then many small experts beside shared ones."""

from dataclasses import replace

from qcompile._architectures.builder import COLUMNS, Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.latent import latent_attention
from qcompile._architectures.mlp import experts, mlp, router
from qcompile._graph import Routing, Value

MODEL_TYPE = "deepseek_v2"
CLASS = "DeepseekV2ForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mlp_bias": False,
    "first_k_dense_replace": 0,
    "n_routed_experts": 64,
    "num_local_experts": None,
    "n_shared_experts": 2,
    "topk_method": "greedy",
    "scoring_func": "softmax",
}


def describe(model: Builder) -> None:
    config = model.config
    if config.flag("norm_topk_prob") and config.text("scoring_func") == "softmax":
        if config.number("routed_scaling_factor", 1) != 1:  # DeepSeek's code, transformers and vLLM all differ here
            raise config.unsupported("norm_topk_prob together with a routed_scaling_factor", "only one of them")
        model.notes.append("The chosen experts' weights sum to one, as norm_topk_prob asks. transformers omits that.")
    decoder(model, latent_attention, mixture)


def mixture(model: Builder, layer: int, source: Value) -> Value:
    config, name = model.config, f"model.layers.{layer}.mlp"
    dense = layer < config.integer("first_k_dense_replace", least=0) or layer % config.integer("moe_layer_freq", 1)
    if dense or not model.enabled("n_routed_experts"):
        return mlp(model, layer, source)
    logits, shared = router(model, layer, source, "n_routed_experts", "num_local_experts", "num_experts"), None
    if model.enabled("n_shared_experts"):  # they are stored as one wide MLP
        each = model.size("moe_intermediate_size", (f"{name}.experts.0.down_proj", COLUMNS))
        count = model.size("n_shared_experts", (f"{name}.shared_experts.down_proj", COLUMNS), unit=each)
        shared = mlp(model, layer, source, module="mlp.shared_experts", width=count * each)
    routing = _routing(model, logits)
    return experts(model, layer, source, logits, routing, width_key="moe_intermediate_size", shared=shared)


def _routing(model: Builder, logits: Value) -> Routing:
    config = model.config
    model.require("scoring_func", "softmax", "sigmoid")
    model.require("topk_method", "greedy", "group_limited_greedy", "noaux_tc")
    routing = Routing(
        config.integer("num_experts_per_tok"),
        "sigmoid" if config.text("scoring_func") == "sigmoid" else "softmax",
        config.flag("norm_topk_prob"),
        config.number("routed_scaling_factor", 1),
    )
    if (method := config.text("topk_method")) == "greedy":
        return routing
    if method == "noaux_tc":
        routing = replace(routing, bias=model.weights.vector(f"{logits.name}.e_score_correction_bias", logits.width))
    groups, kept = (config.integer(key) if model.enabled(key) else 1 for key in ("n_group", "topk_group"))
    if groups == kept:
        return routing
    return replace(routing, groups=groups, kept_groups=kept, group_best=2 if method == "noaux_tc" else 1)
