"""Mistral: Llama with a sliding window, unless the config sets that to null."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import mlp

MODEL_TYPE = "mistral"
CLASS = "MistralForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=sliding(model)), mlp)
