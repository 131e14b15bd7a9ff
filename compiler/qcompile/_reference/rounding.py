"""Where targets lose precision."""

from dataclasses import replace

import torch
from torch import Tensor

from qcompile._dtypes import Rounding
from qcompile._fp8_cache import E4M3_MAX
from qcompile._matrix import Matrix
from qcompile._reference.tensors import slices
from qcompile_kernels.cuda.projection import takes_fp8
from qcompile_kernels.encoding import Encoding

_INT8_BLOCK = 32
SIGNIFICANT_BITS = {"bf16": 8, "f16": 11, "f32": 24}


def round_input(source: Tensor, rounding: Rounding, matrix: Matrix) -> Tensor:
    if rounding.inputs == "int8":
        return _round_int8(source) if _takes_int8(matrix.encoding) else source
    if rounding.fp8 and takes_fp8(matrix.encoding):
        factor = (source.abs().amax(-1, keepdim=True) / E4M3_MAX).clamp_min(torch.finfo(torch.float32).tiny)
        return round_e4m3(source, factor)
    # A GPU also rounds weights of any other type to the input's. One bit fewer stands in for that.
    return round_float(source, SIGNIFICANT_BITS[rounding.inputs] - (matrix.encoding.values != rounding.inputs))


def _takes_int8(encoding: Encoding) -> bool:
    """The cpu target multiplies in integers where the levels are small whole numbers, or halves of them."""
    if encoding.values == "table":
        return all(level in range(-128, 128) for level in encoding.table)
    return encoding.values in ("int", "e2m1")


def round_table(encoding: Encoding, rounding: Rounding) -> Encoding:
    """A GPU holds a table in its operands' type. Every weight of one level is then off in the same way."""
    if encoding.values != "table" or rounding.inputs == "int8":
        return encoding
    levels = round_float(torch.tensor(encoding.table, dtype=torch.float32), SIGNIFICANT_BITS[rounding.inputs])
    return replace(encoding, table=tuple(levels.tolist()))


def round_float(source: Tensor, bits: int) -> Tensor:
    """Keep `bits` significant bits. Range is no concern: a type is chosen only where the values fit it."""
    dropped = 24 - bits
    if not dropped:
        return source
    return ((source.view(torch.int32) + (1 << dropped - 1)) & -(1 << dropped)).view(torch.float32)


def round_e4m3(source: Tensor, scale: Tensor | float) -> Tensor:
    return (source / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float() * scale


def _round_int8(source: Tensor) -> Tensor:
    width = source.shape[-1]
    blocks = slices(torch.nn.functional.pad(source, (0, -width % _INT8_BLOCK)), _INT8_BLOCK)
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
    return ((blocks / step).round() * step).flatten(-2)[..., :width]
