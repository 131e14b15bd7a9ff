"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases and a clamped SwiGLU."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import experts, router
from qcompile._graph import Routing, Value
from qcompile_kernels.activation import ClampedSwiglu

MODEL_TYPE = "gpt_oss"
CLASS = "GptOssForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False},
    "num_local_experts": 128,
    "swiglu_limit": 7,
    "swiglu_alpha": 1.702,
}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=sliding(model, lambda layer: layer % 2 == 0), sinks=True), _mixture)


def _mixture(model: Builder, layer: int, source: Value) -> Value:
    config = model.config
    logits = router(model, layer, source, "num_local_experts", "num_experts", bias=True)
    chosen = config.integer("num_experts_per_tok" if "num_experts_per_tok" in config else "experts_per_token", 4)
    routing = Routing(chosen, "softmax", normalize=True)  # the same as a softmax over the chosen logits alone
    swiglu = ClampedSwiglu(config.number("swiglu_limit"), config.number("swiglu_alpha"))
    return experts(
        model,
        layer,
        source,
        logits,
        routing,
        width_key="intermediate_size",
        activation=swiglu,
        bias=True,
        alternating=True,
    )
