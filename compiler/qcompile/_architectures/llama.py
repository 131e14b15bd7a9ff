"""Llama 1 to 3, and the many models that borrow its class."""

from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import declared_bias, decoder

MODEL_TYPE = "llama"
CLASS = "LlamaForCausalLM"
CONTEXT = 2048


def describe(model: Builder) -> None:
    decoder(
        model,
        window=model.config.integer("sliding_window", 0, least=0),
        qkv_bias=declared_bias(model, "attention_bias", "self_attn.q_proj"),
        output_bias=declared_bias(model, "attention_bias", "self_attn.o_proj"),
        mlp_bias=declared_bias(model, "mlp_bias", "mlp.up_proj"),
    )
