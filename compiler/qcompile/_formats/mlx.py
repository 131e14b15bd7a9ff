"""MLX. Each row is a bit stream of 32-bit words. `biases` holds each group's minimum, not the layer's bias."""

from dataclasses import replace

from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _parts, _settings, unsupported
from qcompile._json import Settings
from qcompile._matrix import Matrix

SUPPORTED = "MLX affine, MXFP4, MXFP8 and NVFP4"
METHODS = ("mlx",)  # MLX writes no quant_method: the container supplies this one
WIDTHS = (1, 2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
# Each mode of small floats: its values, bits, group size, and the type that its scales' bytes have.
FLOAT_MODES: dict[str, tuple[_parts.Values, int, int, str]] = {
    "mxfp4": ("e2m1", 4, 32, "F8_E8M0"),
    "mxfp8": ("e4m3", 8, 32, "F8_E8M0"),
    "nvfp4": ("e2m1", 4, 16, "F8_E4M3"),
}


def check(settings: Settings) -> list[str]:
    for scheme in (settings, *(settings.section(key) for key, own in settings.values.items() if isinstance(own, dict))):
        if (mode := scheme.text("mode", "affine")) not in ("affine", *FLOAT_MODES):
            raise unsupported(f"{settings.origin}: the MLX mode {mode!r}")
    return []


def read(module: Module) -> Matrix | None:
    if "weight" not in module.tensors or module.tensors["weight"].dtype != "U32":
        return None
    weight, scales = module.take("weight"), module.take("scales")
    # The shapes show only how many bits a group takes.
    group_bits, left_over = divmod(32 * weight.matrix_shape()[1], scales.matrix_shape()[1])
    if left_over:
        raise _misfit(weight, scales)
    if scales.dtype == "U8" and "biases" not in module.tensors:
        for values, bits, group, dtype in FLOAT_MODES.values():
            if bits * group == group_bits:
                codes = _parts.row_codes(weight, values, bits)
                by_group = _parts.group_scales(replace(scales, dtype=dtype), codes, group, (dtype,))
                return _parts.assemble(module, codes, by_group)
        raise _misfit(weight, scales)

    settings = _settings.own(module, module.quantization) or module.quantization
    stated_bits, stated_group = (_settings.stated_size(settings, key) for key in ("bits", "group_size"))
    # A wrong choice here gives a matrix of the wrong width, which is refused.
    options = [(group_bits // group, group) for group in (stated_group or 64, *GROUPS) if group_bits % group == 0]
    options = [(bits, group) for bits, group in options if bits in WIDTHS]
    if not options:
        raise _misfit(weight, scales)
    bits, group = max(options, key=lambda option: (option[1] == (stated_group or 64), option[0] == stated_bits))
    codes = _parts.row_codes(weight, "int", bits)
    by_group = _parts.group_scales(scales, codes, group, FLOATS)
    minimums = _parts.group_scales(module.take("biases"), codes, group, (scales.dtype,), "biases")
    return _parts.assemble(module, replace(codes, bits=max(bits, 2)), by_group, minimums=minimums.read)


def _misfit(weight: Tensor, scales: Tensor) -> CompileError:
    return CompileError(
        f"{scales} is {scales.dtype} {list(scales.shape)}, which fits no MLX mode for a weight of "
        f"{list(weight.shape)}. Download the model again."
    )
