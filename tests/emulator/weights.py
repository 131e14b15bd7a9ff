"""Random blocks of any encoding, with their values worked out apart from the code under test."""

import numpy as np

from emulator.rig import from_bits, to_bits
from qcompile_kernels.encoding import Block


def _stored(values, dtype):
    if dtype == "f32":
        return values.astype(np.float32), values.astype(np.float32).astype(np.float64)
    bits = to_bits(values, dtype)
    return bits.view(np.float16) if dtype == "f16" else bits, from_bits(bits, dtype)


def random_block(rng, encoding, rows, columns):
    if not encoding.quantized:
        stored, values = _stored(rng.standard_normal((rows, columns)) / columns**0.5, encoding.values)
        return Block(encoding, stored), values
    levels, shape = 2**encoding.bits, (rows, -(-columns // encoding.group))
    group = np.arange(columns) // encoding.group
    codes = rng.integers(0, levels, (rows, columns), np.uint8)
    scales, scale = _stored(
        rng.uniform(0.5, 4, shape) * rng.choice([-1, 1], shape) / levels / columns**0.5, encoding.scale
    )
    if encoding.offset == "min":
        offsets, minimum = _stored(-scale * rng.uniform(0, levels, shape), encoding.scale)
        return Block(encoding, codes, scales, offsets), codes * scale[:, group] + minimum[:, group]
    zeros = rng.integers(0, levels, shape, np.uint8) if encoding.offset == "zero" else None
    centre = levels // 2 if zeros is None else zeros[:, group]
    return Block(encoding, codes, scales, zeros), (codes.astype(np.float64) - centre) * scale[:, group]
