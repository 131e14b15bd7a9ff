"""Llama 1 to 3, and the many models that borrow its class."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import mlp

MODEL_TYPE = "llama"
CLASS = "LlamaForCausalLM"
DEFAULTS = {"num_hidden_layers": 32, "max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=sliding(model)), mlp)
