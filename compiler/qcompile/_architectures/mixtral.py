"""Mixtral: Mistral with a mixture of experts in every layer."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import experts, router
from qcompile._graph import Routing, Value

MODEL_TYPE = "mixtral"
CLASS = "MixtralForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=sliding(model)), _mixture)


def _mixture(model: Builder, layer: int, source: Value) -> Value:
    model.require("norm_topk_prob", True)
    logits = router(model, layer, source, "num_local_experts", "num_experts")
    routing = Routing(model.config.integer("num_experts_per_tok"), "softmax", normalize=True)
    return experts(model, layer, source, logits, routing, width_key="intermediate_size")
