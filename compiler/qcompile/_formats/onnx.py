"""onnxruntime's blocks of integers, for MatMulNBits and GatherBlockQuantized: a weight is (code - zero) * scale."""

import numpy as np

from qcompile._containers.onnx_weights import Codes
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._formats import Module, _bits, _parts, unsupported
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Array, widen

SUPPORTED = "ONNX MatMulNBits"
METHODS = ()


def read(module: Module) -> Matrix | None:
    if not isinstance(weight := module.tensors.get("weight"), Codes):
        return None
    rows, columns = module.take("weight").matrix_shape()
    groups, order = -(-columns // weight.group), None

    def read_codes(start: int, stop: int) -> Array:
        return _unsigned(weight, _bits.unpack(weight.rows(start, stop), weight.bits, columns))

    codes = _parts.Codes(weight, "int", weight.bits, rows, columns, read_codes)
    group = weight.group
    if "block_index" in module.tensors:
        group, order = _parts.act_order(module.take("block_index"), columns, groups, group)
    scales = _parts.group_scales(module.take("block_scales"), codes, group, FLOATS)
    return _parts.assemble(module, codes, scales, zeros=_zeros(module, weight, groups), order=order)


def _zeros(module: Module, weight: Codes, groups: int) -> _parts.Rows | None:
    if "block_zeros" not in module.tensors:
        # The default is the middle of the range, except for the type uint4.
        return (lambda start, stop: np.zeros((stop - start, groups), np.uint8)) if weight.packed_as == "U4" else None
    zeros = module.take("block_zeros")

    def read_packed(start: int, stop: int) -> Array:
        # The rows of a 4-bit tensor need not start on a byte.
        first, last = (row * weight.zero_stride for row in (start, stop))
        per_byte = 8 // weight.bits
        packed = zeros.file.read(zeros.start + first // per_byte, -(-last // per_byte) - first // per_byte)
        fields = _bits.unpack(packed[None], weight.bits)[0, first % per_byte :][: last - first]
        return _unsigned(weight, fields).reshape(stop - start, weight.zero_stride)[:, :groups]

    def read_floats(start: int, stop: int) -> Array:
        return _whole_numbers(zeros, start, stop, weight.bits)

    return read_floats if zeros.dtype in FLOATS else read_packed


def _unsigned(weight: Codes, fields: Array) -> Array:
    return fields ^ 8 if weight.packed_as == "I4" else fields


def _whole_numbers(zeros: Tensor, start: int, stop: int, bits: int) -> Array:
    dtype = FLOATS[zeros.dtype]
    stored = zeros.rows(start, stop).view(STORAGE[dtype])
    zeros.require_finite(stored, dtype, "zero points")
    values = widen(stored, dtype)
    points = values.clip(0, (1 << bits) - 1).astype(np.uint8)
    if (points != values).any():
        raise unsupported(f"{zeros} has zero points that are fractions or outside the codes' range, which")
    return np.asarray(points)
