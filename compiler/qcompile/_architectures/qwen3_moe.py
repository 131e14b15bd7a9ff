"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import COLUMNS, Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import experts, mlp, router
from qcompile._graph import Routing, Value

MODEL_TYPE = "qwen3_moe"
CLASS = "Qwen3MoeForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "attention_bias": False,
    "sliding_window": 4096,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}


def describe(model: Builder) -> None:
    windows = sliding(model, allowed=model.config.flag("use_sliding_window"))
    decoder(model, partial(attention, windows=windows, head_norms=True), mixture)


def mixture(model: Builder, layer: int, source: Value, *, shares: bool = False) -> Value:
    """With `shares`, every token also goes through a shared expert, which has a gate of its own."""
    config, name = model.config, f"model.layers.{layer}.mlp"
    if layer in config.items("mlp_only_layers", int, []) or (layer + 1) % config.integer("decoder_sparse_step", 1):
        return mlp(model, layer, source)
    logits = router(model, layer, source, "num_local_experts", "num_experts")
    shared = gate = None
    if shares:
        gate = model.linear(f"{name}.shared_expert_gate", source, 1)
        width = model.size("shared_expert_intermediate_size", (f"{name}.shared_expert.down_proj", COLUMNS))
        shared = mlp(model, layer, source, module="mlp.shared_expert", width=width)
    routing = Routing(config.integer("num_experts_per_tok"), "softmax", config.flag("norm_topk_prob"))
    return experts(
        model, layer, source, logits, routing, width_key="moe_intermediate_size", shared=shared, shared_gate=gate
    )
