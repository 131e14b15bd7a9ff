"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder, layer_count

MODEL_TYPE = "qwen2"
CLASS = "Qwen2ForCausalLM"
CONTEXT = 32768


def describe(model: Builder) -> None:
    decoder(model, window=window(model), qkv_bias=True)


def window(model: Builder) -> int:
    """The sliding window, or 0. Most Qwen configs state one that no layer uses."""
    config = model.config
    if "layer_types" in config:
        slides = "sliding_attention" in config.items("layer_types", str)
    else:
        slides = config.integer("max_window_layers", 28, least=0) < layer_count(config)
    return config.integer("sliding_window", 4096, least=0) if slides and config.flag("use_sliding_window") else 0
