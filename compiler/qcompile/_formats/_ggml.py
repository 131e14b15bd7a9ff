"""What GGUF's block types have in common."""

from collections.abc import Callable, Mapping

from qcompile._containers.gguf_blocks import Blocks
from qcompile._formats import Module
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import Array, Block, Encoding

Fields = tuple[Array, *tuple[Array | None, ...]]  # those of a Block, after its encoding
Type = tuple[Encoding, Callable[[Blocks], Fields]]
Types = Mapping[str, Type]


def read(module: Module, types: Types) -> Matrix | None:
    if "weight" not in module.tensors or module.tensors["weight"].dtype not in types:
        return None
    weight = module.take("weight")
    encoding, unpack = types[weight.dtype]

    def read_rows(start: int, stop: int) -> Block:
        return Block(encoding, *unpack(Blocks(weight, start, stop)))

    return Matrix(module.name, *weight.matrix_shape(), encoding, read_rows)
