"""FP8 with a scale for each block, row or matrix, as transformers, DeepSeek, AutoFP8 and FBGEMM store it."""

from qcompile._formats import Module, _parts, _settings, unsupported
from qcompile._json import Settings
from qcompile._matrix import Matrix

SUPPORTED = "FP8 (E4M3) scaled by block, row or matrix"
METHODS = ("fp8", "fbgemm_fp8")


def check(settings: Settings) -> list[str]:
    if "e4m3" not in (kind := settings.text("fmt", "e4m3")):
        raise unsupported(f"{settings.origin}: the FP8 fmt {kind!r}")
    return _settings.activations_note({"fp8"}) + _settings.cache_note(settings.values.get("kv_cache_scheme"))


def read(module: Module) -> Matrix | None:
    # Some checkpoints carry no settings. weight_scale_inv means one thing wherever it occurs.
    known = module.method in METHODS or "fp8" in (_settings.auto_round_packing(module.quantization) or "")
    if not known and (module.method or "weight_scale_inv" not in module.tensors):
        return None
    if "weight" not in module.tensors or module.tensors["weight"].dtype != "F8_E4M3":
        return None
    codes, settings = _parts.byte_codes(module.take("weight")), module.quantization
    # Despite its name, weight_scale_inv multiplies.
    scales = module.take("weight_scale" if "weight_scale" in module.tensors else "weight_scale_inv")
    block = _parts.block_size(settings, "weight_block_size", [128, 128])
    by_block = "weight_block_size" in settings or scales.shape != (1, 1)
    return _parts.assemble(module, codes, _parts.any_scales(scales, codes, block=block if by_block else None))
