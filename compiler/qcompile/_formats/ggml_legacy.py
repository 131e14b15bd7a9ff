"""llama.cpp's types with blocks of 32 weights: a scale, perhaps a minimum, perhaps 32 fifth bits, then the codes."""

import numpy as np
from numpy.typing import NDArray

from qcompile._formats import Module
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Block, Encoding

SUPPORTED = "GGUF Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0"
METHODS = ()
ENCODINGS = {
    "Q4_0": Encoding("int", 4, 32, "f16"),
    "Q4_1": Encoding("int", 4, 32, "f16", "min"),
    "Q5_0": Encoding("int", 5, 32, "f16"),
    "Q5_1": Encoding("int", 5, 32, "f16", "min"),
    "Q8_0": Encoding("int", 8, 32, "f16"),
}


def read(module: Module) -> Matrix | None:
    if "weight" not in module.tensors or module.tensors["weight"].dtype not in ENCODINGS:
        return None
    weight = module.take("weight")
    encoding = ENCODINGS[weight.dtype]
    # Opaque fields, so that NumPy gathers each with one move instead of a loop over its bytes.
    fields = [("scale", "<f2")]
    fields += [("minimum", "<f2")] if encoding.offset == "min" else []
    fields += [("fifth", "<u4")] if encoding.bits == 5 else []
    layout = np.dtype([*fields, ("codes", "V32" if encoding.bits == 8 else "V16")])

    def read_rows(start: int, stop: int) -> Block:
        blocks = weight.rows(start, stop).view(layout)
        scales = blocks["scale"].copy()
        weight.require_finite(scales, "f16", "scales")
        minimums = None
        if encoding.offset == "min":
            minimums = blocks["minimum"].copy()
            weight.require_finite(minimums, "f16", "minimums")
        codes = blocks["codes"].copy().view(np.uint8)
        if encoding.bits == 8:
            codes ^= 0x80
        else:
            codes = _split_nibbles(codes)
        if encoding.bits == 5:
            fifth = np.unpackbits(blocks["fifth"].copy().view(np.uint8), axis=1, bitorder="little")
            fifth *= 16
            codes |= fifth
        return Block(encoding, codes, scales, minimums)

    return Matrix(module.name, *weight.matrix_shape(), encoding, read_rows)


def _split_nibbles(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Each 16 bytes become their 16 low nibbles, then their 16 high ones."""
    halves = np.empty((len(packed), packed.shape[1] // 16, 2), "V16")
    halves[..., 0] = packed.view("V16")
    halves[..., 1] = (packed.view("<u8") >> 4).view("V16")
    codes = halves.view(np.uint8).reshape(len(packed), 2 * packed.shape[1])
    codes &= 15
    return codes
