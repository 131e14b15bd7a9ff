"""Qwen3.5 and Qwen3.6, dense: Qwen3-Next's layers with plain MLPs."""

from qcompile._architectures.builder import Builder
from qcompile._architectures.mlp import mlp
from qcompile._architectures.qwen3_next import HYBRID_DEFAULTS, hybrid

MODEL_TYPE = "qwen3_5"
CLASS = "Qwen3_5ForCausalLM"
DEFAULTS = HYBRID_DEFAULTS | {"num_hidden_layers": 32, "num_key_value_heads": 4, "mrope_section": None}


def describe(model: Builder) -> None:
    hybrid(model, mlp, grouped=False)
