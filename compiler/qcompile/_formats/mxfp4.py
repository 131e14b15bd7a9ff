"""gpt-oss's experts: MXFP4, with each row's codes in blocks of 16 bytes."""

from dataclasses import replace

from qcompile._formats import Module, _parts
from qcompile._matrix import Matrix

SUPPORTED = "gpt-oss MXFP4"
METHODS = ("mxfp4",)


def read(module: Module) -> Matrix | None:
    if "weight" in module.tensors or not (module.method in METHODS or "blocks" in module.tensors):
        return None
    blocks, scales = module.take("blocks"), module.take("scales")
    rows, groups = scales.matrix_shape()
    blocks.expect(("U8",), (rows, groups, 16))
    codes = _parts.fp4_codes(replace(blocks, shape=(rows, groups * 16)))
    return _parts.assemble(module, codes, _parts.group_scales(scales, codes, 32, _parts.EXPONENTS))
