"""Qwen3: Llama with an RMS norm on each query and key head."""

from functools import partial

from qcompile._architectures import qwen2
from qcompile._architectures.attention import attention
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import mlp

MODEL_TYPE = "qwen3"
CLASS = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128, "attention_bias": False}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=qwen2.windows(model), head_norms=True), mlp)
