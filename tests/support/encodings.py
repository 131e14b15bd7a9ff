"""Random blocks of any encoding, with their values worked out apart from the code under test."""

import numpy as np
import torch
from hypothesis import strategies as st

from qcompile_kernels.encoding import Block, Encoding

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_FLOATS = {
    "f16": (torch.float16, torch.float16),
    "bf16": (torch.bfloat16, torch.uint16),
    "f32": (torch.float32, torch.float32),
    "e4m3": (torch.float8_e4m3fn, torch.uint8),
    "e8m0": (torch.float8_e8m0fnu, torch.uint8),
}


@st.composite
def encodings(draw):
    """Every kind that a target must take."""
    floats = st.sampled_from(["f16", "bf16", "f32"])
    values = draw(st.sampled_from(["int", "int", "int", "e2m1", "e4m3", "table", "dense"]))
    if values == "dense":
        return Encoding.dense(draw(floats))
    bits = draw(st.sampled_from([2, 3, 4, 5, 6, 8])) if values == "int" else 8 if values == "e4m3" else 4
    group = draw(st.sampled_from([16, 32, 48, 64, 128, 256, 336]))
    scale = draw(floats | st.sampled_from(["e4m3", "e8m0", "i8", "u4"]))
    offset = draw(st.sampled_from(["none", "zero", "min"])) if values == "int" else "none"
    outer_group = group * draw(st.sampled_from([1, 8, 21] if scale in ("i8", "u4") else [0, 0, 8, 21]))
    level = st.integers(-127, 127) if draw(st.booleans()) else st.integers(-(2**20), 2**20).map(lambda n: n / 2**20)
    table = tuple(draw(st.lists(level, min_size=16, max_size=16))) if values == "table" else ()
    return Encoding(values, bits, group, scale, offset, outer_group, draw(floats) if outer_group else "f32", table)


def _stored(values, dtype):
    """As the type holds them, and what they then are."""
    if dtype in ("i8", "u4"):
        whole = np.rint(values) if dtype == "i8" else np.rint(np.abs(values))
        return whole.astype(np.int8 if dtype == "i8" else np.uint8), whole
    rounded = torch.tensor(np.abs(values) if dtype == "e8m0" else values).float().to(_FLOATS[dtype][0])
    return rounded.view(_FLOATS[dtype][1]).numpy(), rounded.float().double().numpy()


def _factors(rng, encoding, rows, columns, size):
    """A table of scales or minimums of about `size`, its outer table, and their product for every weight."""

    def draw(group, dtype, largest):
        shape = (rows, -(-columns // group))
        stored, values = _stored(rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape) * largest, dtype)
        return stored, values[:, np.arange(columns) // group]

    largest = {"i8": 127, "u4": 15, "e4m3": 448 if encoding.outer_group else 1}.get(encoding.scale, size)
    inner, values = draw(encoding.group, encoding.scale, largest)
    if not encoding.outer_group:
        return inner, None, values
    outer, outer_values = draw(encoding.outer_group, encoding.outer, size / largest)
    return inner, outer, values * outer_values


def random_block(rng, encoding, rows, columns):
    if not encoding.quantized:
        stored, values = _stored(rng.standard_normal((rows, columns)) / columns**0.5, encoding.values)
        return Block(encoding, stored), values
    count, zeros = 2**encoding.bits, None
    codes = rng.integers(0, count, (rows, columns), np.uint8)
    if encoding.values == "e4m3":
        codes[codes % 128 == 127] = 0
        levels = torch.tensor(codes).view(torch.float8_e4m3fn).double().numpy()
    elif encoding.values != "int":
        levels = (E2M1 if encoding.values == "e2m1" else np.array(encoding.table))[codes]
    elif encoding.offset == "zero":
        zeros = rng.integers(0, count, (rows, -(-columns // encoding.group)), np.uint8)
        levels = codes.astype(np.float64) - zeros[:, np.arange(columns) // encoding.group]
    else:
        levels = codes.astype(np.float64) - (count // 2 if encoding.offset == "none" else 0)
    size = 4 / max(np.abs(levels).max(), 1) / columns**0.5
    scales, outer_scales, scale = _factors(rng, encoding, rows, columns, size)
    if encoding.offset != "min":
        return Block(encoding, codes, scales, zeros, outer_scales), levels * scale
    offsets, outer_offsets, minimum = _factors(rng, encoding, rows, columns, size * count / 2)
    return Block(encoding, codes, scales, offsets, outer_scales, outer_offsets), levels * scale + minimum
