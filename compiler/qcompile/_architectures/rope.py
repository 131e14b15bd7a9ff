"""The frequencies of rotary position embeddings."""

import numpy as np

from qcompile._architectures.builder import Builder
from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._json import Settings

DIVISORS = "model.rotary_emb.divisors.weight"  # some converters bake the scaling into one divisor for each frequency


def frequencies(model: Builder, head_size: int) -> Vector:
    config = model.config
    rope = _settings(config)
    if rope.number("partial_rotary_factor", 1) != 1 or config.integer("rotary_dim", head_size) != head_size:
        raise config.unsupported("a partial rope (partial_rotary_factor, rotary_dim)", "a rope over the whole head")
    result = rope.number("rope_theta", 10000, least=1) ** -(np.arange(0, head_size, 2) / head_size)
    match rope.text("rope_type", "default"):
        case "default":
            pass
        case "linear":
            result /= rope.number("factor")
        case "llama3":
            # Fast pairs are kept, slow ones are slowed by the factor, and those between are blended.
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = result * rope.integer("original_max_position_embeddings", model.context) / (2 * np.pi)
            kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else turns >= low
            result *= kept + (1 - kept) / rope.number("factor")
        case other:
            raise config.unsupported(f"the rope type {other!r}", "a default, linear or llama3 rope")
    if rope.number("attention_factor", 1) != 1:
        raise config.unsupported("a rope with an attention_factor", "an attention_factor of 1")
    if model.weights.has(DIVISORS, False):
        result /= np.maximum(model.weights.vector(DIVISORS, head_size // 2), 1e-30)
    if result.max() > 1e6:
        raise CompileError(f"{config.origin}: the rope's scaling factors are zero, negative or tiny. Replace the file.")
    return result.astype(np.float32)


def _settings(config: Settings) -> Settings:
    """transformers 5 keeps everything in rope_parameters; version 4 has rope_scaling and keys at the top."""
    values = {key: config.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    for name in ("rope_parameters", "rope_scaling"):
        section = config.section(name).values
        if any(isinstance(value, dict) for value in section.values()):
            raise config.unsupported(f"{name} for each type of layer", "one rope for all layers")
        if "factor" in section and not section.keys() & {"rope_type", "type"}:
            raise CompileError(f"{config.origin}: {name} has a factor but no rope_type. Add the type that it needs.")
        values |= ({"rope_type": section["type"]} if "type" in section else {}) | section
    return Settings(values, config.origin)
