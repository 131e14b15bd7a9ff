"""What an ONNX graph computes, in the spelling of config.json. Whatever a config cannot say must suit the type."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qcompile._architectures.rope import DIVISORS, LOCAL, ORIGINAL
from qcompile._containers import onnx_rope, views
from qcompile._containers.onnx_decoder import Decoder
from qcompile._containers.onnx_file import Graph
from qcompile._containers.onnx_rope import Tables
from qcompile._containers.onnx_weights import Parts
from qcompile._json import MAX_SIZE

Config = dict[str, Any]
MODEL_TYPES = {"gptoss": "gpt_oss", "gemma3_text": "gemma3", "gemma3_vl_text": "gemma3", "mistral3_text": "mistral"}
SCALED_EMBEDDING = ("gemma", "gemma2", "gemma3")
SCALED_QUERIES = ("gemma2", "gemma3")
ALTERNATING = ("gemma2", "gemma3", "gpt_oss")  # only some of their layers slide, unless the config says otherwise
LONGROPE_THETA = 10000.0  # Phi's. The factors hide the base, which matters only if an override removes them.


def translate(graph: Graph, found: Decoder, model_type: str, context: int) -> tuple[Config, Parts]:
    """The config, and a tensor of the divisors that make its rope's frequencies those of the tables."""
    _require_fit(graph, found, model_type)
    ropes = {window > 0 and model_type == "gemma3": tables for window, tables in found.layers}
    for window, tables in found.layers:
        if tables != ropes[window > 0 and model_type == "gemma3"]:
            raise graph.unsupported(f"a rope table that differs between layers ({tables.short[0].name})")
    main = ropes.get(False) or ropes[True]
    rope, divisors = _rope(graph, main, found.head_size)
    if True in ropes:
        rope[LOCAL] = _local_rope(graph, ropes[True], len(divisors))
    config = {
        "model_type": model_type,
        "num_hidden_layers": len(found.layers),
        "num_attention_heads": found.heads,
        "num_key_value_heads": found.kv_heads,
        "head_dim": found.head_size,
        "rotary_dim": 2 * len(divisors),
        "rope_parameters": rope,
        "max_position_embeddings": min(context, *(tables.length for tables in ropes.values())),
        "tie_word_embeddings": found.tied,
        "norms_hold_one": True,
    }
    if model_type in SCALED_QUERIES:
        config["query_pre_attn_scalar"] = float(f"{found.scale**-2:.6g}")
    # The layers that slide in Gemma 3 take no divisors, and a short model may have no others.
    baked = {DIVISORS: views.computed(main.short[0].name, main.short[0].file, divisors)} if False in ropes else {}
    return config | _windows(graph, found, model_type, context) | found.options, baked


def _require_fit(graph: Graph, found: Decoder, model_type: str) -> None:
    # The builder rounds the square root to two decimals, and then perhaps to bfloat16.
    root = found.tensors["model.norm.weight"].shape[0] ** 0.5
    wanted, tolerance = (root, 2**-8 * root + 0.005) if model_type in SCALED_EMBEDDING else (1, 0)
    if not abs(found.embedding_scale - wanted) <= tolerance:
        raise graph.unsupported(f"an embedding multiplied by {found.embedding_scale:.6g} in a {model_type} model")
    if model_type not in SCALED_QUERIES and not math.isclose(found.scale**2 * found.head_size, 1, rel_tol=1e-6):
        raise graph.unsupported(f"attention with scale = {found.scale:.6g} and heads of size {found.head_size}")
    if "num_local_experts" in found.options and model_type != "gpt_oss":
        raise graph.unsupported(f"a mixture of experts in a {model_type} model")


def _windows(graph: Graph, found: Decoder, model_type: str, context: int) -> Config:
    sizes = sorted({window for window, _ in found.layers} - {0})
    if len(sizes) > 1:
        raise graph.unsupported(f"a local_window_size that differs between layers ({sizes[0]} and {sizes[1]})")
    if not sizes and model_type not in ALTERNATING:
        return {"sliding_window": None}
    kinds = [LOCAL if window else "full_attention" for window, _ in found.layers]
    return {"sliding_window": sizes[0] if sizes else context, "use_sliding_window": True, "layer_types": kinds}


def _rope(graph: Graph, tables: Tables, head_size: int) -> tuple[Config, NDArray[np.float32]]:
    frequencies, gain = onnx_rope.fit(*tables.short, head_size)
    theta = LONGROPE_THETA if tables.long else _base(frequencies)
    plain = _plain(theta, len(frequencies))
    rope: Config = {"rope_type": "default", "rope_theta": theta}
    if gain != 1 or tables.long:
        rope = _by_factors(theta, np.ones(len(plain)), gain)
    if tables.long:
        long, long_gain = onnx_rope.fit(*tables.long, head_size)
        if len(long) != len(plain) or not math.isclose(gain, long_gain, rel_tol=onnx_rope.precision(*tables.long)):
            raise graph.unsupported("a long rope table whose width or attention factor differs from the short one's")
        rope |= {"long_factor": (plain / long).tolist(), ORIGINAL: tables.switch}
    return rope, (plain / frequencies).astype(np.float32)


def _local_rope(graph: Graph, tables: Tables, pairs: int) -> Config:
    if tables.long or tables.short[0].shape[-1] != pairs:
        raise graph.unsupported("LongRoPE or a partial rope in the layers that slide")
    frequencies, gain = onnx_rope.fit(*tables.short, 2 * pairs)
    theta = _base(frequencies)
    return _by_factors(theta, _plain(theta, pairs) / frequencies, gain)


def _by_factors(theta: float, factors: NDArray[np.float64], gain: float) -> Config:
    """A LongRoPE that never switches is the one rope that a config can give any frequencies and any gain."""
    listed = dict.fromkeys(("short_factor", "long_factor"), factors.tolist())
    return {"rope_type": "longrope", "rope_theta": theta, "attention_factor": gain, ORIGINAL: MAX_SIZE, **listed}


def _base(frequencies: NDArray[np.float64]) -> float:
    """Any base would do, since factors make up the difference. The true one lets --hf-overrides build on it."""
    ratio = frequencies[0] / frequencies[1] if len(frequencies) > 1 else 1
    return float(f"{np.exp(np.clip(np.log(ratio) * len(frequencies), 1, 40)):.3g}")


def _plain(theta: float, pairs: int) -> NDArray[np.float64]:
    return np.asarray(theta ** -(np.arange(pairs) / pairs))
