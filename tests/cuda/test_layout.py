import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile_kernels.cuda.layout import Layout
from qcompile_kernels.encoding import Encoding
from support.encodings import encodings, random_block


@settings(max_examples=300, deadline=None, derandomize=True)
@given(encodings(), st.integers(1, 50), st.integers(1, 400))
def test_packing_changes_no_weight(encoding, rows, columns):
    block, values = random_block(np.random.default_rng(rows * columns), encoding, rows, columns)
    layout = Layout(encoding)
    packed = layout.pack(block)
    assert packed.nbytes == layout.size(rows, columns) and layout.chunk_bytes % 16 == 0
    unpacked = layout.unpack(packed, rows, columns)
    assert np.array_equal(unpacked.codes, block.codes)
    assert np.array_equal(unpacked.weights(), block.weights())
    np.testing.assert_allclose(unpacked.weights(), values, rtol=1e-6, atol=1e-6)


def test_a_lane_holds_the_a_fragment_of_the_ptx_manual():
    """Lane 4g + t has rows g and g + 8, columns 2t, 2t + 1, 2t + 8 and 2t + 9, in this order of registers."""
    names = (np.arange(16)[:, None] * 128 + np.arange(128)).astype(np.float16)
    block, _ = random_block(np.random.default_rng(0), Encoding.dense("f16"), 16, 128)
    block.codes[:] = names
    registers = Layout(block.encoding).pack(block).view(np.float16).reshape(8, 32, 8)
    step, g, t = 5, 3, 2
    rows, columns = g + np.array([0, 0, 8, 8, 0, 0, 8, 8]), 16 * step + 2 * t + np.array([0, 1, 0, 1, 8, 9, 8, 9])
    assert np.array_equal(registers[step, 4 * g + t], names[rows, columns])
