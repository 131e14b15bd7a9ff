"""Qwen3.5 and Qwen3.6 with experts: Qwen3-Next, but for how DeltaNet's inputs are stored."""

from functools import partial

from qcompile._architectures import qwen3_next
from qcompile._architectures.builder import Builder
from qcompile._architectures.qwen3_moe import mixture

MODEL_TYPE = "qwen3_5_moe"
CLASS = "Qwen3_5MoeForCausalLM"
DEFAULTS = qwen3_next.DEFAULTS | {
    "num_hidden_layers": 40,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "mrope_section": None,
}


def describe(model: Builder) -> None:
    model.require("norm_topk_prob", True)
    qwen3_next.hybrid(model, partial(mixture, shares=True), grouped=False)
