"""AMD Quark's exports of small floats. Whatever its pack_method says, 4-bit floats are in plain order."""

from qcompile._containers.tensor import FLOATS
from qcompile._formats import Module, _parts, _settings, unsupported
from qcompile._json import Settings
from qcompile._matrix import Matrix

SUPPORTED = "Quark MXFP4 and FP8"
METHODS = ("quark",)
ROTATIONS = ("rotation", "quarot")


def check(settings: Settings) -> list[str]:
    if (layout := settings.section("export").text("weight_format", "real_quantized")) != "real_quantized":
        raise unsupported(f"{settings.origin}: the Quark weight_format {layout!r}")
    algorithms = settings.values.get("algo_config")
    for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
        if isinstance(algorithm, dict) and algorithm.get("name") in ROTATIONS:
            raise unsupported(f"{settings.origin}: a rotation of the weights ({algorithm['name']} in algo_config)")
    schemes, activations = [settings.section("global_quant_config")], set()
    for layers in map(settings.section, ("layer_quant_config", "layer_type_quant_config")):
        schemes += map(layers.section, layers.values)
    for scheme in schemes:
        if isinstance(scheme.values.get("weight"), list):
            raise unsupported(f"{settings.origin}: Quark's quantization in several stages")
        if (dtype := scheme.section("weight").text("dtype", "fp4")) not in ("fp4", "fp8_e4m3", "bfloat16", "float16"):
            raise unsupported(f"{settings.origin}: the Quark weight dtype {dtype!r}")
        if isinstance(inputs := scheme.values.get("input_tensors"), dict):
            activations.add(str(inputs.get("dtype"))[:20])
    cache = settings.values.get("kv_cache_quant_config") or settings.section("export").values.get("kv_cache_group")
    return _settings.activations_note(activations) + _settings.cache_note(cache)


def read(module: Module) -> Matrix | None:
    if module.method not in METHODS or (weight := module.take("weight")).dtype in FLOATS:
        return None
    scales = module.take("weight_scale")
    if weight.dtype == "F8_E4M3":
        codes = _parts.byte_codes(weight)
        return _parts.assemble(module, codes, _parts.any_scales(scales, codes))
    codes = _parts.fp4_codes(weight)
    return _parts.assemble(module, codes, _parts.group_scales(scales, codes, 32, _parts.EXPONENTS))
