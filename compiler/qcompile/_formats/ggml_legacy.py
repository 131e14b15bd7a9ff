"""llama.cpp's plain integer types. A block is a scale, perhaps a minimum, perhaps 32 fifth bits, then the codes."""

from qcompile._containers.gguf_blocks import Blocks, stacked
from qcompile._formats import Module, _ggml
from qcompile._formats._ggml import Fields
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Encoding

SUPPORTED = "GGUF Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and Q8_K"
METHODS = ()


def _type(encoding: Encoding, first: int) -> _ggml.Type:
    """`first` is the byte at which a block's codes start."""

    def unpack(blocks: Blocks) -> Fields:
        if encoding.bits == 8:
            codes = blocks.take(first, first + encoding.group)
            codes ^= 0x80
        else:
            codes = blocks.fields(first, first + 16, 4, 16)
        if encoding.bits == 5:
            codes = stacked(codes, blocks.fields(first - 4, first, 1, 1), 4)
        scales = blocks.scales(0, dtype="f32" if encoding.scale == "f32" else "f16")
        return codes, scales, blocks.scales(2, "minimums") if encoding.offset == "min" else None

    return encoding, unpack


TYPES = {
    "Q4_0": _type(Encoding("int", 4, 32, "f16"), 2),
    "Q4_1": _type(Encoding("int", 4, 32, "f16", "min"), 4),
    "Q5_0": _type(Encoding("int", 5, 32, "f16"), 6),
    "Q5_1": _type(Encoding("int", 5, 32, "f16", "min"), 8),
    "Q8_0": _type(Encoding("int", 8, 32, "f16"), 2),
    "Q8_K": _type(Encoding("int", 8, 256, "f32"), 4),
}


def read(module: Module) -> Matrix | None:
    return _ggml.read(module, TYPES)
