"""GPTQ. Everything is stored transposed: qweight packs eight inputs to a word, and qzeros eight outputs."""

import numpy as np
from numpy.typing import NDArray

from qcompile._containers.tensor import FLOATS
from qcompile._formats import Module, unsupported
from qcompile._matrix import Matrix
from qcompile_kernels.encoding import STORAGE, Array, Block, Encoding

SUPPORTED = "4-bit GPTQ without act-order"
METHODS = ("gptq",)
WORD = np.dtype("<u4")
CHUNK = 1 << 18  # a temporary of this size stays in the cache
# Version 1 stores each zero point less one. It subtracts from whole words, so a zero point of 0 borrows from the next.
ZERO_BIAS = {"gptq": 0x11111111, "gptq_v2": 0}


def read(module: Module) -> Matrix | None:
    if module.method != "gptq" or "qweight" not in module.tensors:
        return None
    bias = _zero_bias(module)
    packed, scales, zeros = module.take("qweight"), module.take("scales"), module.take("qzeros")
    words, rows = packed.matrix_shape()
    columns, group = 8 * words, _group(module, words)
    groups = -(-columns // group)
    packed.expect(("I32",), packed.shape)
    scales.expect(tuple(FLOATS), (groups, rows))
    zeros.expect(("I32",), (groups, -(-rows // 8)))
    if groups > 1 and group % 16:
        raise unsupported(f"{packed} has a group size of {group}, not a multiple of 16, which")
    stored = _nibbles(zeros.whole(WORD))[:, :rows]
    # Some symmetric files name the wrong version. Their zero point is 8 all the same.
    eights = (7, 8) if module.quantization.flag("sym") else (8 - bias % 16,)
    symmetric = any((stored == eight).all() for eight in eights)
    scale = FLOATS[scales.dtype]
    encoding = Encoding("int", 4, -(-group // 16) * 16, scale, "none" if symmetric else "zero")

    def read_rows(start: int, stop: int) -> Block:
        factors = _transposed(scales.columns(start, stop, STORAGE[scale]))
        scales.require_finite(factors, scale, "scales")
        points = None
        if not symmetric:
            fields = _nibbles(zeros.columns(start // 8, -(-stop // 8), WORD) + np.uint32(bias))
            points = _transposed(fields[:, start % 8 : start % 8 + stop - start])
        return Block(encoding, _nibbles(_transposed(packed.columns(start, stop, WORD))), factors, points)

    return Matrix(module.name, rows, columns, encoding, read_rows)


def _zero_bias(module: Module) -> int:
    settings = module.quantization
    layout = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    if settings.flag("is_marlin_format"):
        layout = "marlin"
    if layout not in ZERO_BIAS:
        raise unsupported(f"{settings.origin}: the GPTQ checkpoint_format {layout!r}")
    return ZERO_BIAS[layout]


def _group(module: Module, words: int) -> int:
    """The group size. Settings can differ by module, so the width and the groups come from the tensors."""
    packed, settings, columns = module.tensors["qweight"], module.quantization, 8 * words
    groups, zero_words = module.tensors["qzeros"].matrix_shape()
    if zero_words != -(-packed.shape[1] // 8) and (bits := 32 * zero_words / packed.shape[1]) in (2, 3, 5, 6, 8):
        raise unsupported(f"{packed} is {bits:.0f}-bit GPTQ, which")
    if "g_idx" not in module.tensors:
        if settings.flag("desc_act") and groups > 1:
            module.take("g_idx")  # act-order cannot do without it
        stated = settings.integer("group_size", -1, least=-1)
        return stated if 0 < stated < columns and -(-columns // stated) == groups else -(-columns // groups)
    index = module.take("g_idx")
    index.expect(("I32", "I64"), (columns,))
    members = index.whole(np.dtype("<i4" if index.dtype == "I32" else "<i8"))
    group = max(int(np.count_nonzero(members == 0)), 1)
    if not np.array_equal(members, np.arange(columns) // group):
        raise unsupported(f"{index} reorders the inputs (GPTQ act-order, or desc_act), which")
    return group


def _transposed(array: Array) -> Array:
    """Rows that lie a multiple of 4 KB apart evict each other from the cache, so copy them to an odd pitch first."""
    rows, columns = array.shape
    staged = np.empty((rows, columns // 32 * 32 + 48), array.dtype)[:, :columns]
    staged[:] = array
    return staged.T.copy()


def _nibbles(words: Array) -> NDArray[np.uint8]:
    """Each row's 4-bit fields, lowest first."""
    pairs: Array = words.view(np.uint8).astype("<u2")
    flat = pairs.reshape(-1)
    for start in range(0, len(flat), CHUNK):
        part = flat[start : start + CHUNK]
        part |= part << 4
        part &= 0x0F0F
    return pairs.view(np.uint8)
