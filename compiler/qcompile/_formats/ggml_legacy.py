"""llama.cpp's plain integer types. A block is a scale, perhaps a minimum, perhaps 32 fifth bits, then the codes."""

from qcompile._containers.gguf_blocks import Blocks, stacked
from qcompile._formats import Module
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Block, Encoding

SUPPORTED = "GGUF Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and Q8_K"
METHODS = ()
# Each type's encoding, and the byte at which its codes start.
TYPES = {
    "Q4_0": (Encoding("int", 4, 32, "f16"), 2),
    "Q4_1": (Encoding("int", 4, 32, "f16", "min"), 4),
    "Q5_0": (Encoding("int", 5, 32, "f16"), 6),
    "Q5_1": (Encoding("int", 5, 32, "f16", "min"), 8),
    "Q8_0": (Encoding("int", 8, 32, "f16"), 2),
    "Q8_K": (Encoding("int", 8, 256, "f32"), 4),
}


def read(module: Module) -> Matrix | None:
    if "weight" not in module.tensors or module.tensors["weight"].dtype not in TYPES:
        return None
    weight = module.take("weight")
    encoding, first = TYPES[weight.dtype]

    def read_rows(start: int, stop: int) -> Block:
        blocks = Blocks(weight, start, stop)
        if encoding.bits == 8:
            codes = blocks.take(first, first + encoding.group)
            codes ^= 0x80
        else:
            codes = blocks.fields(first, first + 16, 4, 16)
        if encoding.bits == 5:
            codes = stacked(codes, blocks.fields(first - 4, first, 1, 1), 4)
        scales = blocks.scales(0, dtype="f32" if encoding.scale == "f32" else "f16")
        return Block(encoding, codes, scales, blocks.scales(2, "minimums") if encoding.offset == "min" else None)

    return Matrix(module.name, *weight.matrix_shape(), encoding, read_rows)
