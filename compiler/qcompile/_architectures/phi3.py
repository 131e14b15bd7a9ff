"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, and perhaps a partial rope or longrope."""

from functools import partial

from qcompile._architectures.attention import attention, sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.decoder import decoder
from qcompile._architectures.mlp import mlp

MODEL_TYPE = "phi3"
CLASS = "Phi3ForCausalLM"
DEFAULTS = {
    "num_hidden_layers": 32,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 1,
}


def describe(model: Builder) -> None:
    decoder(model, partial(attention, windows=sliding(model), fused=True), partial(mlp, fused=True))
