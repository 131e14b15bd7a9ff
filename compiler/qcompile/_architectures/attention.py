"""Attention over cached keys and values, with grouped heads and a rope."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from qcompile._architectures import rope
from qcompile._architectures.builder import COLUMNS, ROWS, Builder, runs
from qcompile._architectures.decoder import TABLE, layers, layers_of_type
from qcompile._errors import CompileError
from qcompile._graph import Attention, Rope, Value


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def attention(
    model: Builder,
    layer: int,
    source: Value,
    *,
    windows: Sequence[int] = (),
    qkv_bias: bool = False,
    fused: bool = False,
    head_norms: bool = False,
    gated: bool = False,
    sinks: bool = False,
    scale: float | None = None,
) -> Value:
    """`fused` allows one qkv_proj. If `gated`, each head of q_proj is followed by the gate on that head's result."""
    name, window = f"model.layers.{layer}.self_attn", windows[layer] if windows else 0
    fused = fused and model.weights.has(f"{name}.qkv_proj", True)
    heads = model.once(Heads, lambda: _heads(model, name, source.width, head_norms, gated, fused))
    widths = {f"{name}.q_proj": heads.queries * heads.size}
    widths |= dict.fromkeys((f"{name}.k_proj", f"{name}.v_proj"), heads.keys * heads.size)

    def biased(module: str) -> bool:
        return "attention_bias" in model.defaults and model.biased("attention_bias", f"{name}.{module}")

    gate, bias = None, qkv_bias or biased("q_proj")
    if fused:
        parts = dict(zip(widths, runs(*widths.values()), strict=True))
        query, key, value = model.linears(f"{name}.qkv_proj", source, parts, bias)
    elif gated:
        halves = runs(heads.size, heads.size, repeats=heads.queries)
        parts = {f"{name}.q_proj.query": halves[0], f"{name}.q_proj.gate": halves[1]}
        query, gate = model.linears(f"{name}.q_proj", source, parts, bias)
        key, value = (model.linear(module, source, width, bias) for module, width in list(widths.items())[1:])
    else:
        query, key, value = (model.linear(module, source, width, bias) for module, width in widths.items())
    if head_norms:
        query, key = model.norm(f"{name}.q_norm", query, heads.size), model.norm(f"{name}.k_norm", key, heads.size)

    turns, scale = rope.read(model, heads.size, local=window > 0), scale or heads.size**-0.5
    scales = model.weights.cache_scales(name, "kv")
    cache_scales = (scales[0], scales[1]) if scales else None
    if 2 * len(turns.frequencies) == heads.size:  # the whole head turns, so the rope's gain can move to the scores
        cache_scales = cache_scales and (cache_scales[0] / turns.gain, cache_scales[1])
        turns, scale = turns._replace(gain=1.0), turns.gain**2 * scale
    query, key = (model.emit(Rope(Value(f"{x.name}.rope", x.width), x, heads.size, *turns)) for x in (query, key))

    cap = model.config.number("attn_logit_softcapping") if model.enabled("attn_logit_softcapping") else 0.0
    extra = model.weights.vector(f"{name}.sinks", heads.queries) if sinks else None
    attended = Attention(Value(name, query.width), query, key, value, heads.size, scale, window, cap, extra, gate)
    result = model.emit(replace(attended, cache_scales=cache_scales))
    return model.linear(f"{name}.o_proj", result, source.width, biased("o_proj"))


def sliding(model: Builder, usual: Callable[[int], bool] = lambda layer: True, allowed: bool = True) -> list[int]:
    """Each layer's window, or 0. `usual` says which layers slide if the config has no layer_types."""
    config, slides = model.config, layers_of_type(model, "sliding_attention", usual)
    if not allowed or not any(slides) or not model.enabled("sliding_window"):
        return [0] * len(slides)
    pattern = config.values["sliding_window"]
    if not isinstance(pattern, list):
        pattern = [config.integer("sliding_window")]
    elif not pattern or not all(size is None or (type(size) is int and size >= 0) for size in pattern):
        raise config.invalid("sliding_window", "a whole number, or a list of them that repeats over the layers")
    return [(pattern[layer % len(pattern)] or 0) * slides[layer] for layer in layers(model)]


def _heads(model: Builder, name: str, hidden: int, head_norms: bool, gated: bool, fused: bool) -> Heads:
    config = model.config
    heads = config.integer("num_attention_heads", 32)
    if "head_dim" in model.stated:  # the tensors show only its product with the head count, so they cannot overrule it
        head_size = config.integer("head_dim")
    else:
        queries = [(f"{name}.q_proj", ROWS)] * (not gated) + [(f"{name}.o_proj", COLUMNS)]
        head_size = model.size("head_dim", *queries, unit=heads, default=max(hidden // heads, 1))
    if not fused and model.weights.shape(TABLE):  # a wrong head size is reported before a table is made from it
        model.weights.matrix(f"{name}.q_proj", heads * head_size * (1 + gated), hidden)
    pairs = (f"{name}.k_proj", ROWS), (f"{name}.v_proj", ROWS)
    kv_heads = model.size("num_key_value_heads", *pairs, unit=head_size, default=heads)
    # Unless something else shows the head size, a wrong count of query heads looks just like this. But a config that
    # gives equal counts has most likely left out the grouping.
    stated, sized = model.stated.integer("num_key_value_heads", heads), head_norms or "head_dim" in model.stated
    if stated not in (kv_heads, heads) and not (sized or "rotary_dim" in config):
        raise CompileError(
            f"{config.origin}: num_attention_heads ({heads}) and num_key_value_heads ({stated}) do not fit "
            f"{name}.k_proj, and either could be the wrong one. Correct it, or state head_dim."
        )
    if heads % kv_heads or head_size % 2:
        raise CompileError(
            f"{config.origin}: {heads} query heads of size {head_size} cannot share {kv_heads} key heads. The size "
            "must be even and the counts must divide. Check that the weights and the config come from the same model."
        )
    return Heads(heads, kv_heads, head_size)
