"""AWQ's GEMM layout. Everything is stored transposed, and each word of qweight or qzeros holds eight outputs."""

from qcompile._containers.tensor import Tensor
from qcompile._formats import Module, _bits, _parts, _settings, unsupported
from qcompile._formats._parts import WORD
from qcompile._json import Settings
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array

SUPPORTED = "AWQ (gemm)"
METHODS = ("awq",)
NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word holds each of its outputs


def check(settings: Settings) -> list[str]:
    for key in ("version", "format", "checkpoint_format"):
        # transformers writes the name of its enumeration in some releases.
        if (layout := settings.text(key, "gemm").lower().rpartition(".")[2]) != "gemm":
            raise unsupported(f"{settings.origin}: the AWQ {key} {layout!r}")
    if (backend := settings.text("backend", "").lower()) in ("llm-awq", "llm_awq"):
        raise unsupported(f"{settings.origin}: the AWQ backend {backend!r}")
    return []


def read(module: Module) -> Matrix | None:
    packing = _settings.auto_round_packing(module.quantization) or module.method
    if "awq" not in packing or not module.tensors.keys() & {"qweight", "qzeros"}:
        return None
    settings = _settings.overridden(module)
    packed, scales, zeros = module.take("qweight"), module.take("scales"), module.take("qzeros")
    (columns, words), (groups, rows) = packed.matrix_shape(), scales.matrix_shape()
    if rows == 4 * words:
        raise unsupported(f"{packed} is 8-bit AWQ, which")
    packed.expect(("I32",), (columns, _bits.words_for(rows, 4)))
    zeros.expect(("I32",), (groups, words))
    stated = _settings.stated_size(settings, "group_size") or _settings.stated_size(settings, "q_group_size")
    group = _parts.group_size(scales, columns, groups, stated)
    codes = _parts.Codes(packed, "int", 4, rows, columns, _outputs(packed))
    points = None if _symmetric(zeros, rows, settings) else _outputs(zeros)
    return _parts.assemble(module, codes, _parts.column_scales(scales, codes, group), zeros=points)


def _symmetric(zeros: Tensor, rows: int, settings: Settings) -> bool:
    if _parts.remote(zeros):
        return settings.flag("sym")
    for groups in (1, zeros.shape[0]):  # the first group nearly always tells
        if (zeros.rows(0, groups).view(WORD)[:, : rows // 8] != 0x88888888).any():
            return False
    return bool((_outputs(zeros)(max(rows - 8, 0), rows) == 8).all())  # the last word may be partly filled


def _outputs(tensor: Tensor) -> _parts.Rows:
    def read(start: int, stop: int) -> Array:
        words = _bits.transposed(tensor.columns(start // 8, -(-stop // 8), WORD))
        return _bits.nibbles_to_rows(words, NIBBLES)[start % 8 : start % 8 + stop - start]

    return read
