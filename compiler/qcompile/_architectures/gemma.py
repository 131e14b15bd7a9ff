"""Gemma 1: Llama with a scaled embedding, norms that multiply by 1 + w, and GELU."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import activation_of, mlp

MODEL_TYPE = "gemma"
CLASS = "GemmaForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "attention_bias": False,
    "tie_word_embeddings": True,
    "hidden_act": "gelu_pytorch_tanh",
}


def describe(model: Builder) -> None:
    model.norms_add_one = True
    # The first release says "gelu" and means its tanh form. Later files correct that under a second key.
    key = "hidden_activation" if "hidden_activation" in model.config else "hidden_act"
    activation = "gelu_tanh" if (key, model.config.text(key)) == ("hidden_act", "gelu") else activation_of(model, key)
    attend = partial(attention, windows=sliding(model))
    decoder(model, attend, partial(mlp, activation=activation), scaled_embedding=True)
