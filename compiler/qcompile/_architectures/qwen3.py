"""Qwen3: Llama with an RMS norm on each query and key head."""

from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import declared_bias, decoder
from qcompile._architectures.qwen2 import window

MODEL_TYPE = "qwen3"
CLASS = "Qwen3ForCausalLM"
CONTEXT = 32768


def describe(model: Builder) -> None:
    decoder(
        model,
        window=window(model),
        qkv_bias=declared_bias(model, "attention_bias", "self_attn.q_proj"),
        output_bias=declared_bias(model, "attention_bias", "self_attn.o_proj"),
        head_norms=True,
        default_head_size=128,
    )
