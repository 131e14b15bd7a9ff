"""NVIDIA ModelOpt's exports. Its global scale multiplies, where that of compressed-tensors divides."""

from dataclasses import replace

from qcompile._containers.tensor import FLOATS
from qcompile._formats import Module, _parts, _settings, unsupported
from qcompile._json import Settings
from qcompile._matrix import Matrix

SUPPORTED = "ModelOpt NVFP4, FP8, MXFP4 and MXFP8"
METHODS = ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed")
# Each algorithm, and what it quantizes activations to.
ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"), "fp8"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "MXFP4"), "fp4"),
    **dict.fromkeys(("FP8_PB_WO", "W4A16_NVFP4", "W4A16_MXFP4", "W8A16", "MIXED_PRECISION", ""), ""),
}


def check(settings: Settings) -> list[str]:
    (settings, layers), activations = _flattened(settings), set()
    for scheme in (settings, *map(layers.section, layers.values)):
        if (algorithm := scheme.text("quant_algo", "").upper()) not in ALGORITHMS:
            raise unsupported(f"{settings.origin}: the ModelOpt quant_algo {algorithm!r}")
        activations.add(ALGORITHMS[algorithm])
    cache = settings.values.get("kv_cache_quant_algo") or settings.values.get("kv_cache_scheme")
    return _settings.activations_note(activations - {""}) + _settings.cache_note(cache)


def read(module: Module) -> Matrix | None:
    if module.method not in METHODS:
        return None
    if scaled := module.tensors.get("pre_quant_scale"):
        raise unsupported(f"{scaled} scales the layer's inputs (AWQ or SmoothQuant), which")
    weight = module.take("weight")
    if weight.dtype in FLOATS:
        return None
    scales, (settings, layers) = module.take("weight_scale"), _flattened(module.quantization)
    own = _settings.own(module, layers) or settings
    group = _settings.stated_size(own, "group_size")
    if weight.dtype != "U8":
        codes = _parts.byte_codes(weight)
        if len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):  # [blocks down, 1, blocks across, 1]
            scales = replace(scales, shape=scales.shape[::2])
        block = (group or 128,) * 2 if own.text("quant_algo", "").upper() == "FP8_PB_WO" else None
        return _parts.assemble(module, codes, _parts.any_scales(scales, codes, group, block))
    codes = _parts.fp4_codes(weight)
    if scales.dtype in _parts.EXPONENTS and "weight_scale_2" not in module.tensors:
        return _parts.assemble(module, codes, _parts.group_scales(scales, codes, 32, _parts.EXPONENTS))
    wide = group == 32 and scales.shape[-1:] == (-(-codes.columns // 32),)
    by_group = _parts.group_scales(scales, codes, 32 if wide else 16, ("F8_E4M3",))
    return _parts.assemble(module, codes, by_group, factor=_parts.scalar(module.take("weight_scale_2")))


@_settings.per_checkpoint
def _flattened(settings: Settings) -> tuple[Settings, Settings]:
    """The settings, and those by module. hf_quant_config.json nests what config.json has at the top."""
    flat = Settings(settings.section("quantization").values | settings.values, settings.origin)
    return flat, flat.section("quantized_layers")
