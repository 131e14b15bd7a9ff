"""What the cpu and CUDA weight layouts both promise, for every codec."""

from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile_kernels.cpu.layout import Layout as CpuLayout
from qcompile_kernels.cuda.layout import Layout as CudaLayout
from qcompile_kernels.encoding import Block, Encoding
from support.encodings import encodings, random_block

both_layouts = pytest.mark.parametrize("layout_of", [CpuLayout, CudaLayout], ids=["cpu", "cuda"])
LEVELS = tuple(range(16))
# Each format's encoding, and the bits that a weight takes in its files.
FORMATS = {
    "Q4_0": (Encoding("int", 4, 32, "f16"), 18 / 4),
    "Q5_1": (Encoding("int", 5, 32, "f16", "min"), 24 / 4),
    "Q8_0": (Encoding("int", 8, 32, "f16"), 34 / 4),
    "Q2_K": (Encoding("int", 2, 16, "u4", "min", 256, "f16"), 84 / 32),
    "Q3_K": (Encoding("int", 3, 16, "i8", "none", 256, "f16"), 110 / 32),
    "Q4_K": (Encoding("int", 4, 32, "i8", "min", 256, "f16"), 144 / 32),
    "Q5_K": (Encoding("int", 5, 32, "i8", "min", 256, "f16"), 176 / 32),
    "Q6_K": (Encoding("int", 6, 16, "i8", "none", 256, "f16"), 210 / 32),
    "IQ4_XS": (Encoding("table", 4, 32, "i8", "none", 256, "f16", LEVELS), 136 / 32),
    "MXFP4": (Encoding("e2m1", 4, 32, "e8m0"), 17 / 4),
    "NVFP4": (Encoding("e2m1", 4, 16, "e4m3", "none", 4096), 36 / 8),
    "block FP8": (Encoding("e4m3", 8, 128), 8),
    "NF4": (Encoding("table", 4, 64, table=tuple(level / 16 for level in LEVELS)), 4 + 8 / 64),
    "GPTQ 2": (Encoding("int", 2, 32, "f16", "zero"), 2 + 18 / 32),
    "GPTQ 3": (Encoding("int", 3, 128, "f16", "zero"), 3 + 19 / 128),
}


@both_layouts
@settings(max_examples=400, deadline=None, derandomize=True)
@given(encodings(), st.integers(1, 100), st.integers(1, 700))
def test_packing_changes_no_weight(layout_of, encoding, rows, columns):
    block, values = random_block(np.random.default_rng(rows * columns), encoding, rows, columns)
    layout = layout_of(encoding)
    packed = layout.pack(block)
    assert packed.nbytes == layout.size(rows, columns)
    if layout_of is CudaLayout:
        assert layout.chunk_bytes % 16 == 0

    unpacked = layout.unpack(packed, rows, columns)
    assert np.array_equal(unpacked.codes, block.codes)
    assert np.array_equal(unpacked.weights(), block.weights())
    np.testing.assert_allclose(unpacked.weights(), values, rtol=1e-6, atol=1e-6)

    # The compiler packs a matrix in pieces, from whatever views its reader gives.
    arrays = [getattr(block, field.name) for field in fields(Block)[1:]]
    strided = Block(encoding, *(array if array is None else np.asfortranarray(array) for array in arrays))
    pieces = [layout.pack(strided[top : top + 32]).tobytes() for top in range(0, rows, 32)]
    assert b"".join(pieces) == packed.tobytes()


@both_layouts
@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed_at_real_widths(layout_of, name):
    encoding, source_bits = FORMATS[name]
    assert 1 <= layout_of(encoding).size(14336, 4096) * 8 / (14336 * 4096 * source_bits) <= 1.15
