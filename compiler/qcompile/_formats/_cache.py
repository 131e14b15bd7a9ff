"""The scales that calibration found for an FP8 cache: a key or value is stored divided by its scale."""

import math
from collections.abc import Mapping

from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import _parts, _settings
from qcompile._json import Settings

# Below an attention module, with X for k or v: compressed-tensors, vLLM, ModelOpt twice, and old files with one scale.
SPELLINGS = ("X_scale", "attn.X_scale", "X_proj.X_scale", "qkv_proj.X_scale", "kv_scale")
LATENT = "kv_a_proj_with_mqa.k_scale"
OUTPUTS = ("X_proj.output_scale", "qkv_proj.output_scale")  # Quark and AutoFP8
OFFSETS = ("X_zero_point", "X_proj.X_bias", "X_proj.output_zero_point")
LEAST, MOST = 1e-8, 1e8  # beyond these, a scale is memory that calibration never wrote
MAX_SCALES = 1 << 12


class Unusable(Exception):
    """Says why."""


def find(tensors: Mapping[str, Tensor], module: str, letter: str, settings: Settings) -> str | None:
    """The name of the scale for keys ("k") or values ("v"), unless it is for a cache of another type."""
    declared = _is_e4m3(settings)
    if declared is False:
        return None
    # Without a declared cache, other methods use an output's scale for quantizing activations.
    outputs = OUTPUTS if declared or settings.values.get("quant_method") == "fp8" else ()
    spellings = (*SPELLINGS, *[LATENT] * (letter == "k"), *outputs)
    names = (f"{module}.{spelling.replace('X', letter)}" for spelling in spellings)
    return next((name for name in names if name in tensors), None)


def value(tensors: Mapping[str, Tensor], module: str, letter: str, name: str) -> float:
    """Of scales for each head, the largest, under which nothing is clipped."""
    tensor = tensors[name]
    if tensor.dtype not in FLOATS or not 0 < (count := math.prod(tensor.shape)) <= MAX_SCALES:
        raise Unusable(f"{tensor} is {tensor.dtype} {list(tensor.shape)}")
    if _parts.remote(tensor):
        return 1.0
    for offset in filter(None, (tensors.get(f"{module}.{each.replace('X', letter)}") for each in OFFSETS)):
        if offset.size > 4 * MAX_SCALES**2 or offset.file.read(offset.start, offset.size).any():
            raise Unusable(f"{offset} gives the cache an offset")
    try:
        scales = _parts.floats(
            Tensor(tensor.name, tensor.dtype, (count,), tensor.file, tensor.start, tensor.size), count
        )
    except CompileError:
        raise Unusable(f"{tensor} is not finite") from None
    if not LEAST <= scales.min() <= scales.max() <= MOST:
        raise Unusable(f"{tensor} is not from {LEAST:g} to {MOST:g}")
    return float(scales.max())


@_settings.per_checkpoint
def _is_e4m3(settings: Settings) -> bool | None:
    """None if the settings do not say what the cache holds."""
    nested = settings.values.get("quantization")  # as in ModelOpt's own file
    values = (nested if isinstance(nested, dict) else {}) | settings.values
    scheme = values.get("kv_cache_quant_algo") or values.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        return (scheme.get("type"), scheme.get("num_bits", 8)) == ("float", 8)
    if scheme:
        return str(scheme).lower() in ("fp8", "static")
    # Quark describes the cache as the outputs of the key and value projections.
    for key in ("kv_cache_quant_config", "layer_quant_config"):
        for pattern, entry in entries.items() if isinstance(entries := values.get(key), dict) else ():
            outputs = entry.get("output_tensors") if isinstance(entry, dict) else None
            if pattern.endswith(("k_proj", "qkv_proj")) and isinstance(outputs, dict):
                return outputs.get("dtype") == "fp8_e4m3"
    return None
