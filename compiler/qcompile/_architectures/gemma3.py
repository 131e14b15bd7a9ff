"""Gemma 3: Gemma 2 with head norms in place of the caps. Five layers in six slide, and have a rope of their own."""

from qcompile._architectures.attention import sliding
from qcompile._architectures.builder import Builder
from qcompile._architectures.gemma2 import SANDWICH_DEFAULTS, sandwich

MODEL_TYPE = "gemma3"
CLASS = "Gemma3ForCausalLM"
DEFAULTS = SANDWICH_DEFAULTS | {
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
}


def describe(model: Builder) -> None:
    # The window also tells which rope a layer has, so it cannot be switched off.
    if not model.enabled("sliding_window") or isinstance(model.config.values["sliding_window"], list):
        raise model.stated.invalid("sliding_window", "a whole number")
    windows = sliding(model, lambda layer: (layer + 1) % model.config.integer("sliding_window_pattern") != 0)
    sandwich(model, windows, head_norms=True)
