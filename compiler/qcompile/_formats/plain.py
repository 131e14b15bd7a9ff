"""Unquantized matrices."""

from qcompile._containers.tensor import FLOATS
from qcompile._formats import Module
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Block, Encoding

SUPPORTED = "BF16, F16 and F32"
METHODS = ()


def read(module: Module) -> Matrix | None:
    if "weight" not in module.tensors or module.tensors["weight"].dtype not in FLOATS:
        return None
    weight = module.take("weight")
    dtype = FLOATS[weight.dtype]
    encoding = Encoding.dense(dtype)

    def read_rows(start: int, stop: int) -> Block:
        values = weight.rows(start, stop).view(STORAGE[dtype])
        weight.require_finite(values, dtype, "weights")
        return Block(encoding, values)

    return Matrix(module.name, *weight.matrix_shape(), encoding, read_rows)
