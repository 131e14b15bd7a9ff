"""llama.cpp's types of small floats. NVFP4 and FP8 have a factor for the whole matrix in a tensor of its own."""

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.gguf_blocks import Blocks
from qcompile._containers.tensor import FLOATS, Tensor
from qcompile._errors import CompileError
from qcompile._formats import Module, _parts
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Block, Encoding

SUPPORTED = "GGUF MXFP4, NVFP4 and F8_E4M3"
METHODS = ()


def read(module: Module) -> Matrix | None:
    readers = {"MXFP4": _mxfp4, "NVFP4": _nvfp4, "E4M3": _fp8}
    if "weight" not in module.tensors or module.tensors["weight"].dtype not in readers:
        return None
    weight = module.take("weight")
    return readers[weight.dtype](module, weight, *weight.matrix_shape())


def _mxfp4(module: Module, weight: Tensor, rows: int, columns: int) -> Matrix:
    encoding = Encoding("e2m1", 4, 32, "e8m0")

    def read_rows(start: int, stop: int) -> Block:
        blocks = Blocks(weight, start, stop)
        scales = blocks.take(0, 1)
        _require_below(weight, scales, 255, "NaN scales")
        return Block(encoding, blocks.fields(1, 17, 4, 16), scales)

    return Matrix(module.name, rows, columns, encoding, read_rows)


def _nvfp4(module: Module, weight: Tensor, rows: int, columns: int) -> Matrix:
    encoding, factor = Encoding("e2m1", 4, 16, "e4m3", outer_group=_parts.row_group(columns)), _factor(module)

    def read_rows(start: int, stop: int) -> Block:
        blocks = Blocks(weight, start, stop)
        scales = blocks.take(0, 4)
        _require_below(weight, scales, 127, "NaN or negative scales")
        return Block(encoding, blocks.fields(4, 36, 4, 8), scales, outer_scales=_for_rows(factor, stop - start))

    return Matrix(module.name, rows, columns, encoding, read_rows)


def _fp8(module: Module, weight: Tensor, rows: int, columns: int) -> Matrix:
    encoding, factor = Encoding("e4m3", 8, _parts.row_group(columns)), _factor(module)

    def read_rows(start: int, stop: int) -> Block:
        codes = weight.rows(start, stop)
        _require_below(weight, codes & np.uint8(127), 127, "NaN weights")
        return Block(encoding, codes, _for_rows(factor, stop - start))

    return Matrix(module.name, rows, columns, encoding, read_rows)


def _factor(module: Module) -> Tensor | None:
    """The converter leaves out a factor of 1. It is read with the rows, since a file may have one for each expert."""
    if "scale" not in module.tensors:
        return None
    factor = module.take("scale")
    factor.expect(tuple(FLOATS), (1,) * len(factor.shape))
    return factor


def _for_rows(factor: Tensor | None, count: int) -> NDArray[np.float32]:
    return np.full((count, 1), _parts.floats(factor, 1)[0] if factor else 1, np.float32)


def _require_below(weight: Tensor, stored: NDArray[np.uint8], limit: int, what: str) -> None:
    if stored.max(initial=0) >= limit:
        raise CompileError(f"{weight} has {what}. Download it again, or use another checkpoint.")
