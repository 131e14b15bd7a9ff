"""GPTQ. Everything is stored transposed: qweight is a bit stream down the inputs, and qzeros one along the outputs."""

import re
from functools import lru_cache

import numpy as np

from qcompile._containers.tensor import Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _bits, _parts, _settings, unsupported
from qcompile._formats._parts import WORD
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array

SUPPORTED = "GPTQ and auto-round of 2, 3, 4 and 8 bits"
METHODS = ("gptq", "auto-round", "auto_round", "intel/auto-round")
Release = tuple[int, ...]
WIDTHS = (4, 8, 3, 2)
VERSIONS = {"gptq": 1, "gptq_v2": 2}
AUTO_ROUND_VERSIONS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto_round:gptq:exllamav2", "gptq:exllamav2"), 1),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), 2),
}


def check(settings: Settings) -> list[str]:
    if settings.values.get("adapter"):
        raise unsupported(f"{settings.origin}: an adapter that corrects the quantized weights")
    packing = _settings.auto_round_packing(settings)
    if packing is None or not re.search("awq|fp8|mlx|llm_compressor$", packing):  # other formats read those
        _version(settings)
    bits = _settings.stated_size(settings, "act_bits")
    return _settings.activations_note({f"{bits} bits"} if 0 < bits < 16 else set())


def read(module: Module) -> Matrix | None:
    packing = _settings.auto_round_packing(module.quantization) or ""
    if module.method not in METHODS or "awq" in packing or not module.tensors.keys() & {"qweight", "qzeros"}:
        return None
    settings = _settings.overridden(module)
    packed, scales, zeros = module.take("qweight"), module.take("scales"), module.take("qzeros")
    (words, rows), groups = packed.matrix_shape(), zeros.matrix_shape()[0]
    packed.expect(("I32",), packed.shape)
    bits = _width(zeros, rows, _settings.stated_size(settings, "bits"))
    zeros.expect(("I32",), zeros.shape)

    columns, order, stated = 32 * words // bits, None, _settings.stated_size(settings, "group_size")
    if "g_idx" in module.tensors or (settings.flag("desc_act") and not settings.flag("static_groups") and groups > 1):
        index = module.take("g_idx")
        if len(index.shape) == 1 and _bits.words_for(index.shape[0], bits) == words:
            columns = index.shape[0]  # the last word may be partly filled
        group, order = _parts.act_order(index, columns, groups, stated)
    else:
        group = _parts.group_size(zeros, columns, groups, stated)
    zeros.expect(("I32",), (-(-columns // group), zeros.shape[1]))

    def read_codes(start: int, stop: int) -> Array:
        return _bits.unpack(_bits.transposed(packed.columns(start, stop, WORD)), bits, columns)

    codes = _parts.Codes(packed, "int", bits, rows, columns, read_codes)
    points = _zero_points(zeros, bits, rows, settings)
    return _parts.assemble(module, codes, _parts.column_scales(scales, codes, group), zeros=points, order=order)


def _version(settings: Settings) -> int:
    if packing := _settings.auto_round_packing(settings):
        if packing not in AUTO_ROUND_VERSIONS:
            raise unsupported(f"{settings.origin}: auto-round's packing_format {packing!r}")
        return AUTO_ROUND_VERSIONS[packing]
    layout = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    if settings.flag("is_marlin_format"):
        layout = "marlin"
    if layout not in VERSIONS:
        raise unsupported(f"{settings.origin}: the GPTQ checkpoint_format {layout!r}")
    return VERSIONS[layout]


def _width(zeros: Tensor, rows: int, stated: int) -> int:
    """Settings can differ by module, so the bits come from how many words the zero points fill."""
    for bits in (stated, *WIDTHS):
        if _bits.words_for(rows, bits) == zeros.shape[1]:
            if bits not in WIDTHS:
                raise unsupported(f"{zeros} is {bits}-bit GPTQ, which")
            return bits
    raise CompileError(
        f"{zeros} has the shape {list(zeros.shape)}, which is not {rows} zero points of 2, 3, 4 or 8 bits to a row. "
        "Download the model again, or use a checkpoint of one of those widths."
    )


def _zero_points(zeros: Tensor, bits: int, rows: int, settings: Settings) -> _parts.Rows | None:
    """None if they are all in the middle of the range."""
    version, release, symmetric = _convention(settings)

    def read(start: int, stop: int) -> Array:
        words = zeros.columns(start // 32 * bits, -(-stop // 32) * bits, WORD)  # 32 fields fill whole words
        return _bits.transposed(_restored(words, bits, version, release)[:, start % 32 : start % 32 + stop - start])

    if _parts.remote(zeros):
        return None if symmetric else read
    groups = zeros.shape[0]
    for count in (groups,) if symmetric else (min(groups, 2), groups):  # two groups nearly always show a difference
        stored = zeros.rows(0, count)
        if stored.tobytes() != (first := stored[0].tobytes()) * count:
            return read
    return None if _centred(first, bits, rows, version, release, symmetric) else read


@_settings.per_checkpoint
def _convention(settings: Settings) -> tuple[int, Release, bool]:
    return _version(settings), _gptqmodel_release(settings), settings.flag("sym")


@lru_cache(maxsize=16)  # symmetric modules of one size all store the same bytes
def _centred(group: bytes, bits: int, rows: int, version: int, release: Release, symmetric: bool) -> bool:
    words, middle = np.frombuffer(group, WORD)[None], 1 << bits - 1
    stored = _bits.unpack(words, bits, rows)
    # Some symmetric files name the wrong version. Their zero point is the middle all the same.
    misnamed = symmetric and any((stored == field).all() for field in (middle - 1, middle))
    return misnamed or bool((_restored(words, bits, version, release)[:, :rows] == middle).all())


def _restored(words: Array, bits: int, version: int, release: Release) -> Array:
    """Version 1 stores each zero point less one."""
    less = int(version == 1)
    # GPTQModel has subtracted from whole words, so that a zero point of 0 borrows from the next field.
    if less and bits == 3 and () < release < (7,):
        added, less = np.array([0x24924924, 0x92492492, 0x49249249], WORD), 0  # which takes 4 from each, not 1
    elif less and bits != 3 and release <= (7, 7, 0):
        added, less = np.array([0xFFFFFFFF // ((1 << bits) - 1)], WORD), 0
    else:
        added = np.zeros(1, WORD)
    return (_bits.unpack(words + np.resize(added, words.shape[1]), bits) + less) & (1 << bits) - 1


def _gptqmodel_release(settings: Settings) -> Release:
    """Empty if another tool wrote the checkpoint."""
    meta = settings.values.get("meta")
    tools = str(meta.get("quantizer")) if isinstance(meta, dict) else ""
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})\.(\d{1,9})", tools)
    return tuple(map(int, found.groups())) if found else ()
