"""compressed-tensors, as llm-compressor writes it. A module's tensors show its scheme, so a model may mix them."""

from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain

import numpy as np

from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _bits, _parts, _settings, unsupported
from qcompile._formats._parts import WORD, Codes
from qcompile._json import MAX_SIZE, Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array

SUPPORTED = "compressed-tensors integers, FP8, MXFP4, MXFP8 and NVFP4"
METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
WIDTHS = (4, 8, 2, 3, 5, 6)
LAYOUTS = {"dense", "mixed-precision", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"}
LAYOUTS |= {"int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"}
Targets = list[tuple[str, Settings]]


def check(settings: Settings) -> list[str]:
    # A pruned model that is stored densely only has many zeros.
    if (sparsity := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise unsupported(f"{settings.origin}: the sparsity format {sparsity!r}")
    activations = set()
    for scheme in (settings, *_schemes(settings)):
        if (layout := scheme.text("format", "dense").replace("_", "-")) not in LAYOUTS:
            raise unsupported(f"{settings.origin}: the compressed-tensors format {layout!r}")
        for side in map(scheme.section, ("input_activations", "output_activations")):
            if side.values:
                activations.add(f"{side.text('type', 'int').replace('float', 'fp')}{side.integer('num_bits', 8)}")
    return _settings.activations_note(activations) + _settings.cache_note(settings.values.get("kv_cache_scheme"))


def read(module: Module) -> Matrix | None:
    packing = _settings.auto_round_packing(module.quantization) or ""
    if module.method not in METHODS and not packing.endswith("llm_compressor"):
        return None
    packed = module.tensors.keys() & {"weight_packed", "weight_shape", "weight_global_scale"}
    stored = module.take("weight_packed" if packed and "weight" not in module.tensors else "weight")
    if stored.dtype in FLOATS and "weight_packed" not in module.used:
        if "weight_scale" in module.tensors:
            raise CompileError(
                f"{stored} has a weight_scale but was saved as {stored.dtype}, before it was quantized. "
                "Save the model again with save_compressed=True."
            )
        return None
    if "weight_packed" in module.used and stored.dtype == "U8":
        return _fp4(module)
    return _scaled(module, _weight_settings(module))


def _schemes(settings: Settings) -> list[Settings]:
    """A group may also be a preset's name with a list of targets. That tells nothing that the tensors do not."""
    groups = settings.section("config_groups")
    return [groups.section(name) for name, group in groups.values.items() if not isinstance(group, list)]


def _weight_settings(module: Module) -> Settings:
    """Of the closest target: a name, then a pattern, then a class. Quantized tensors outrank `ignore`."""
    kind = "Embedding" if "embed_tokens" in module.name else "Linear"
    names, patterns, globs = _targets(module.quantization)
    found = chain(
        [names.get(module.name)],
        (weights for pattern, weights in patterns if _settings.matches(pattern, module)),
        (weights for glob, weights in globs if fnmatchcase(module.name, glob)),
        [names.get(kind)],
    )
    return next(filter(None, found), Settings({}, module.quantization.origin))


@_settings.per_checkpoint
def _targets(settings: Settings) -> tuple[dict[str, Settings], Targets, Targets]:
    """Each target with the settings of its weights: all by name, then the regular expressions, then the globs."""
    schemes = [(scheme, scheme.section("weights")) for scheme in _schemes(settings) if "weights" in scheme]
    targets = [(target, weights) for scheme, weights in schemes for target in scheme.items("targets", str, [])]
    patterns = [(target[3:], weights) for target, weights in targets if target.startswith("re:")]
    globs = [(target, weights) for target, weights in targets if set(target) & set("*?[")]
    return dict(reversed(targets)), patterns, globs


def _fp4(module: Module) -> Matrix:
    codes, scales = _parts.fp4_codes(module.take("weight_packed")), module.take("weight_scale")
    _require_no_zero_point(module)
    if scales.dtype in _parts.EXPONENTS and "weight_global_scale" not in module.tensors:
        return _parts.assemble(module, codes, _parts.group_scales(scales, codes, 32, _parts.EXPONENTS))
    by_group = _parts.group_scales(scales, codes, 16, ("F8_E4M3",))
    divisor = module.take("weight_global_scale")
    read_divisor = _parts.scalar(divisor)

    def reciprocal() -> float:
        if abs(value := read_divisor()) < 1e-38:
            raise CompileError(f"{divisor} is zero, and weights are divided by it. Use another checkpoint.")
        return 1 / value

    return _parts.assemble(module, codes, by_group, factor=reciprocal)


def _scaled(module: Module, settings: Settings) -> Matrix:
    packed = "weight_packed" in module.used
    codes = _packed_codes(module, settings) if packed else _parts.byte_codes(module.take("weight"))
    stored, order = module.take("weight_scale"), None
    block = _parts.block_size(settings, "block_structure", []) if settings.values.get("strategy") == "block" else None
    groups, stated = stored.shape[1] if len(stored.shape) == 2 else 1, _settings.stated_size(settings, "group_size")

    reordered = settings.values.get("actorder") in ("group", "dynamic", True) and groups > 1
    index = module.take("weight_g_idx") if reordered or "weight_g_idx" in module.tensors else None
    # Early versions save an index of all -1 when there is no order.
    if index and (reordered or (_parts.integers(index, codes.columns) != -1).any()):
        group, order = _parts.act_order(index, codes.columns, groups, stated)
        scales = _parts.group_scales(stored, codes, group, FLOATS)
    else:
        scales = _parts.any_scales(stored, codes, stated, block)

    zeros = None
    if codes.values != "int":
        _require_no_zero_point(module)
    elif "weight_zero_point" in module.tensors or not settings.flag("symmetric", True):
        zeros = _zero_points(module.take("weight_zero_point"), stored, codes)
    return _parts.assemble(module, codes, scales, zeros=zeros, order=order)


def _packed_codes(module: Module, settings: Settings) -> Codes:
    packed, shape = module.take("weight_packed"), module.take("weight_shape")
    (rows, words), stated = packed.matrix_shape(), _settings.stated_size(settings, "num_bits")
    packed.expect(("I32",), packed.shape)
    sides = [rows, 32 * words // stated] if stated and _parts.remote(shape) else _parts.integers(shape, 2).tolist()
    # Early versions pad each word at the odd widths, which could pass for a stream of another width.
    widths = (stated, *WIDTHS) if stated in (0, 2, 4, 8) else (stated,)
    bits = next((bits for bits in widths if _bits.words_for(sides[1], bits) == words), None)
    if stated not in (0, *WIDTHS) or (bits is None and len(widths) == 1):
        raise unsupported(f"{packed} is in a {stated}-bit layout that")
    if bits is None or sides[0] != rows or sides[1] > MAX_SIZE:
        raise CompileError(
            f"{packed} has the shape {list(packed.shape)}, which cannot hold the {sides} of its weight_shape. "
            "Download the model again."
        )
    return _parts.row_codes(packed, "int", bits, sides[1])


def _zero_points(zeros: Tensor, scales: Tensor, codes: Codes) -> _parts.Rows | None:
    """A bit stream down the rows, or signed bytes in the shape of the scales. None if they are all the middle."""
    middle, groups = 1 << codes.bits - 1, scales.shape[1] if len(scales.shape) == 2 else 1
    if zeros.dtype == "I32":
        zeros.expect(("I32",), (_bits.words_for(codes.rows, codes.bits), groups))

        def unpacked(start: int, stop: int) -> Array:
            words = zeros.rows(start // 32 * codes.bits, min(-(-stop // 32) * codes.bits, zeros.shape[0])).view(WORD)
            return _bits.transposed(_bits.unpack(words.T, codes.bits)[:, start % 32 : start % 32 + stop - start])

        return unpacked
    zeros.expect(("I8",), scales.shape)
    zeros = replace(zeros, shape=(zeros.size // groups, groups))
    signed = zeros.whole(np.dtype("i1"))
    if not signed.any():
        return None
    if not -middle <= signed.min() <= signed.max() < middle:
        raise CompileError(f"{zeros} has zero points beyond {codes.bits} bits. Download the model again.")
    if len(signed) not in (1, codes.rows):
        raise unsupported(f"{zeros} has a zero point for each block, which")

    def read(start: int, stop: int) -> Array:
        stored = zeros.rows(start, stop) if zeros.shape[0] > 1 else zeros.rows(0, 1).repeat(stop - start, axis=0)
        return stored + np.uint8(middle)

    return read


def _require_no_zero_point(module: Module) -> None:
    if "weight_zero_point" in module.tensors:
        zeros = module.take("weight_zero_point")
        if zeros.file.read(zeros.start, zeros.size).any():
            raise unsupported(f"{zeros} gives floats a zero point, which")
