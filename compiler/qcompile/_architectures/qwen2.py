"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import mlp

MODEL_TYPE = "qwen2"
CLASS = "Qwen2ForCausalLM"
DEFAULTS = {"num_hidden_layers": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=windows(model), qkv_bias=True), mlp)


def windows(model: Builder) -> list[int]:
    """Most Qwen configs state a window that no layer uses."""
    config = model.config
    return sliding(
        model, lambda layer: layer >= config.integer("max_window_layers", least=0), config.flag("use_sliding_window")
    )
