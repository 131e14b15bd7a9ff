"""The frequencies of rotary position embeddings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qcompile._architectures.builder import Builder
from qcompile._errors import CompileError
from qcompile._graph import Vector
from qcompile._json import MAX_SIZE, Settings

DIVISORS = "model.rotary_emb.divisors.weight"  # some converters bake the scaling into one divisor for each frequency
# transformers 5 keeps everything in the first section. Version 4 has the second, and the base keys at the top.
SECTIONS = ("rope_parameters", "rope_scaling")
BASE_KEYS = ("rope_theta", "partial_rotary_factor")
ORIGINAL = "original_max_position_embeddings"
CONTEXT_LIMIT = "max_model_len"  # holds back a context that YaRN would stretch


class Rope(NamedTuple):
    frequencies: Vector
    gain: float  # multiplies the queries and the keys


def read(model: Builder, head_size: int) -> Rope:
    """YaRN also stretches `model.context`."""
    config = model.config
    rope = Settings(parameters(config), config.origin)
    if rope.number("partial_rotary_factor", 1) != 1 or config.integer("rotary_dim", head_size) != head_size:
        raise config.unsupported("a partial rope (partial_rotary_factor, rotary_dim)", "a rope over the whole head")
    if "mrope_section" in rope:
        raise config.unsupported("a rope over several axes (mrope_section)", "one position for each token")
    theta, kind, gain = rope.number("rope_theta", 10000, least=1.001), rope.text("rope_type", "default"), 1.0
    result = theta ** -(np.arange(0, head_size, 2) / head_size)
    match kind:
        case "default":
            pass
        case "linear":
            result /= rope.number("factor")
        case "llama3":
            # Fast pairs are kept, slow ones are slowed by the factor, and those between are blended.
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            turns = result * _original_context(model, rope) / (2 * np.pi)
            kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else turns >= low
            result *= kept + (1 - kept) / rope.number("factor")
        case "yarn":
            original = _original_context(model, rope)
            factor = rope.number("factor", model.context / original if ORIGINAL in rope else None)
            slowed = _yarn_ramp(rope, theta, original, head_size)
            result *= 1 - slowed + slowed / factor
            gain = _yarn_gain(model, rope, factor)
            _stretch(model, round(original * factor))
        case "dynamic" if "alpha" not in rope:
            raise CompileError(
                f"{config.origin}: the rope type 'dynamic' is not supported. It changes nothing within "
                """max_position_embeddings, so pass --hf-overrides '{"rope_scaling": null}'."""
            )
        case other:
            raise config.unsupported(f"the rope type {other[:60]!r}", "a default, linear, llama3 or yarn rope")
    if kind != "yarn" and (rope.number("attention_factor", 1), rope.number("attn_factor", 1)) != (1, 1):
        raise config.unsupported(f"a {kind} rope with an attention_factor", "an attention_factor of 1")
    if model.weights.has(DIVISORS, False):
        result /= np.maximum(model.weights.vector(DIVISORS, head_size // 2), 1e-30)
    if result.max() > 1e6 or not 1e-3 < gain < 1e3:
        raise CompileError(f"{config.origin}: the rope's scaling factors are zero, negative or absurd. Correct them.")
    return Rope(result.astype(np.float32), gain)


def parameters(config: Settings) -> dict[str, Any]:
    """Everything about the rope in one object, whichever way the config spells it."""
    values = {key: config.values[key] for key in BASE_KEYS if key in config}
    for name in SECTIONS:
        section = config.section(name).values
        if any(isinstance(value, dict) for value in section.values()):
            raise config.unsupported(f"{name} for each type of layer", "one rope for all layers")
        scaled = [key for key in section if "factor" in key and key not in BASE_KEYS]
        if scaled and not section.keys() & {"rope_type", "type"}:
            raise CompileError(f"{config.origin}: {name} has a {scaled[0][:60]} but no rope_type. Add the type.")
        values = merged(values, section)
    return values


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A section that names a type replaces the old scaling. Any other adjusts it."""
    changes = dict(new)
    if "type" in changes:
        changes.setdefault("rope_type", changes.pop("type"))
    return {key: value for key, value in old.items() if key in BASE_KEYS or "rope_type" not in changes} | changes


def _original_context(model: Builder, rope: Settings) -> int:
    return model.config.integer(ORIGINAL) if ORIGINAL in model.config else rope.integer(ORIGINAL, model.context)


def _yarn_ramp(rope: Settings, theta: float, original: int, head_size: int) -> NDArray[np.float64]:
    """0 for pairs that turn over beta_fast times in the original context, rising to 1 for those under beta_slow."""
    if rope.number("extrapolation_factor", 1, least=0) != 1:
        raise rope.unsupported("YaRN with an extrapolation_factor", "an extrapolation_factor of 1")
    turns = rope.number("beta_fast", 32, least=0) or 32, rope.number("beta_slow", 1, least=0) or 1
    first, last = (head_size / 2 * math.log(original / (2 * math.pi * max(count, 1e-30)), theta) for count in turns)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return ((np.arange(head_size // 2, dtype=np.float64) - first) / (last - first or 0.001)).clip(0, 1)


def yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _yarn_gain(model: Builder, rope: Settings, factor: float) -> float:
    above, below = rope.number("mscale", 0, least=0), rope.number("mscale_all_dim", 0, least=0)
    usual = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor)
    if (extra := rope.number("attn_factor", 1)) != 1:
        model.notes.append(
            f"YaRN's attention factor was multiplied by attn_factor, {extra:.4g}. transformers omits that."
        )
    return rope.number("attention_factor", usual) * extra


def _stretch(model: Builder, context: int) -> None:
    """Configs that are given YaRN by hand keep their old max_position_embeddings."""
    context = min(context, model.config.integer(CONTEXT_LIMIT, MAX_SIZE))
    if context > model.context:
        model.notes.append(f"YaRN stretches the context from {model.context:,} to {context:,} tokens.")
        model.context = context
