import numpy as np

from qcompile_kernels.cuda.layout import Layout
from qcompile_kernels.encoding import Encoding
from support.encodings import random_block


def test_a_lane_holds_the_a_fragment_of_the_ptx_manual():
    """Lane 4g + t has rows g and g + 8, columns 2t, 2t + 1, 2t + 8 and 2t + 9, in this order of registers."""
    names = (np.arange(16)[:, None] * 128 + np.arange(128)).astype(np.float16)
    block, _ = random_block(np.random.default_rng(0), Encoding.dense("f16"), 16, 128)
    block.codes[:] = names
    registers = Layout(block.encoding).pack(block).view(np.float16).reshape(8, 32, 8)
    step, g, t = 5, 3, 2
    rows, columns = g + np.array([0, 0, 8, 8, 0, 0, 8, 8]), 16 * step + 2 * t + np.array([0, 1, 0, 1, 8, 9, 8, 9])
    assert np.array_equal(registers[step, 4 * g + t], names[rows, columns])
