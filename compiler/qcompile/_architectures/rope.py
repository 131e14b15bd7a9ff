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
# Where each type of layer has a rope, that of the global layers counts as the model's, and holds the other.
GLOBAL, LOCAL = "full_attention", "sliding_attention"
LOCAL_THETA = "rope_local_base_freq"


class Rope(NamedTuple):
    frequencies: Vector
    gain: float  # multiplies the elements that turn, in the queries and the keys
    long_frequencies: Vector | None


def read(model: Builder, head_size: int, local: bool = False) -> Rope:
    """`local` is for a layer that slides. YaRN also stretches `model.context`, and longrope sets `model.long_rope`."""
    local = local and LOCAL_THETA in model.defaults
    return model.once((Rope, local), lambda: _read(model, head_size, local))


def _read(model: Builder, head_size: int, local: bool) -> Rope:
    config = model.config
    rope = _settings(model, local)
    size = _turning(model, rope, head_size)
    theta, kind, gain = rope.number("rope_theta", 10000, least=1.001), rope.text("rope_type", "default"), 1.0
    if kind in ("su", "yarn") and "long_factor" in rope:  # early Phi-3 files have these names for it
        kind = "longrope"
    result, long = theta ** -(np.arange(0, size, 2) / size), None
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
            factor = rope.number("factor", _stated_context(model) / original if ORIGINAL in rope else None)
            slowed = _yarn_ramp(rope, theta, original, size)
            result *= 1 - slowed + slowed / factor
            gain = _yarn_gain(model, rope, factor)
            _stretch(model, round(original * factor))
        case "longrope":
            original = _original_context(model, rope)
            result, long = (result / _factors(rope, key, size // 2) for key in ("short_factor", "long_factor"))
            stretch = max(rope.number("factor", _stated_context(model) / original), 1)
            gain = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, max(original, 2))))
            if original < model.context:
                model.long_rope = original
            else:
                long = None
        case "dynamic" if "alpha" not in rope:
            raise CompileError(
                f"{config.origin}: the rope type 'dynamic' is not supported. It changes nothing within "
                """max_position_embeddings, so pass --hf-overrides '{"rope_scaling": null}'."""
            )
        case other:
            raise config.unsupported(
                f"the rope type {other[:60]!r}", "a default, linear, llama3, yarn or longrope rope"
            )
    for key, kinds in (("attention_factor", ("yarn", "longrope")), ("attn_factor", ("yarn",))):
        if kind not in kinds and rope.number(key, 1) != 1:
            raise config.unsupported(f"a {kind} rope with an attention_factor", "an attention_factor of 1")
    if not local and model.weights.has(DIVISORS, False):
        result /= np.maximum(model.weights.vector(DIVISORS, size // 2), 1e-30)
    if result.max() > 1e6 or not 1e-3 < gain < 1e3:
        raise CompileError(f"{config.origin}: the rope's scaling factors are zero, negative or absurd. Correct them.")
    return Rope(result.astype(np.float32), gain, None if long is None else long.astype(np.float32))


def parameters(config: Settings) -> dict[str, Any]:
    """Everything about the rope in one object, whichever way the config spells it."""
    values = {key: config.values[key] for key in BASE_KEYS if key in config}
    for name in SECTIONS:
        section = config.section(name)
        for each in (section, section.section(GLOBAL), section.section(LOCAL)):
            scaled = [key for key in each.values if "factor" in key and key not in BASE_KEYS]
            if scaled and not each.values.keys() & {"rope_type", "type"}:
                raise CompileError(f"{config.origin}: {name} has a {scaled[0][:60]} but no rope_type. Add the type.")
        values = merged(values, section.values)
    return values


def merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """A section that names a type replaces the old scaling. Any other adjusts it."""
    changes = dict(new)
    if isinstance(changes.get(GLOBAL), dict):  # it outranks the defaults that transformers may have saved beside it
        own = changes.pop(GLOBAL)
        changes = {LOCAL: {}} | _replaced(changes, own)
    if isinstance(changes.get(LOCAL), dict) and isinstance(before := old.get(LOCAL, {}), dict):
        changes[LOCAL] = _replaced(before, changes[LOCAL])
    return _replaced(old, changes)


def _replaced(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    changes = dict(new)
    if "type" in changes:
        changes.setdefault("rope_type", changes.pop("type"))
    kept = (*BASE_KEYS, LOCAL)
    return {key: value for key, value in old.items() if key in kept or "rope_type" not in changes} | changes


def _settings(model: Builder, local: bool) -> Settings:
    config = model.config
    rope = Settings(parameters(config), config.origin)
    by_type = {key for key, value in rope.values.items() if isinstance(value, dict) or key in (GLOBAL, LOCAL)}
    if by_type - ({LOCAL} if LOCAL_THETA in model.defaults else set()):
        raise config.unsupported("a rope for each type of layer", "one rope for all layers")
    if local:
        own = rope.section(LOCAL).values
        rope = Settings(own if "rope_theta" in own else own | {"rope_theta": config.number(LOCAL_THETA)}, config.origin)
    # A text token has the same position on every axis, so where the class has several they make the plain rope.
    axes, _ = rope.items("mrope_section", int, []), rope.flag("mrope_interleaved")  # so that overrides may repeat them
    if axes and "mrope_section" not in model.defaults:
        raise config.unsupported("a rope over several axes (mrope_section)", "one position for each token")
    for key in ("llama_4_scaling_beta", "short_mscale", "long_mscale"):
        if rope.values.get(key):
            raise config.unsupported(f"a rope with {key}", "no such option")
    return rope


def _turning(model: Builder, rope: Settings, head_size: int) -> int:
    """How many of a head's elements turn."""
    config = model.config
    size = int(head_size * rope.number("partial_rotary_factor", 1))
    if "partial_rotary_factor" not in model.defaults and {size, config.integer("rotary_dim", size)} != {head_size}:
        raise config.unsupported("a partial rope (partial_rotary_factor, rotary_dim)", "a rope over the whole head")
    size = config.integer("rotary_dim") if "rotary_dim" in config else size
    if size % 2 or not 0 < size <= head_size:
        raise CompileError(
            f"{config.origin}: the rope would turn {size} of a head's {head_size} elements. "
            "Correct partial_rotary_factor, so that it turns an even number of them."
        )
    return size


def _factors(rope: Settings, key: str, count: int) -> NDArray[np.float64]:
    listed = rope.values.get(key)
    numbers = isinstance(listed, list) and all(type(each) in (int, float) and 1e-6 <= each <= 1e30 for each in listed)
    if not numbers or np.shape(rope.values[key]) != (count,):
        raise rope.invalid(key, f"a list of {count} positive numbers for the rope type 'longrope'")
    return np.array(listed, np.float64)


def _stated_context(model: Builder) -> int:
    return model.config.integer("max_position_embeddings")


def _original_context(model: Builder, rope: Settings) -> int:
    if ORIGINAL in rope and ORIGINAL not in model.stated:
        return rope.integer(ORIGINAL)
    return model.config.integer(ORIGINAL, _stated_context(model))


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
