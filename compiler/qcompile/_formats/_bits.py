"""Bit streams: a row's words laid end to end, little-endian, and cut into unsigned fields from the low end."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qcompile_kernels.encoding import Array

Fields = NDArray[np.uint8]
CHUNK_BYTES = 1 << 18  # a temporary of this size stays in the cache


def words_for(fields: int, bits: int, word_bits: int = 32) -> int:
    return -(-fields * bits // word_bits)


def unpack(words: Array, bits: int, count: int | None = None) -> Fields:
    """The first `count` fields of each row, one to a byte."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    rows, width = packed.shape
    if bits == 8:
        return packed[:, :count]
    # A unit is the fewest bytes that hold whole fields. It is loaded into a lane with one byte for each of them.
    unit, fields = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8)
    lanes: Array
    if unit == 1:
        lanes = packed.astype(f"<u{fields}")
    else:
        padded = np.zeros((rows, width + 8), np.uint8)
        padded[:, :width] = packed
        overlapping = np.ndarray((rows, -(-width // unit)), f"<u{fields}", padded, strides=(width + 8, unit))
        lanes = overlapping & (1 << 8 * unit) - 1
    flat, step = lanes.reshape(-1), CHUNK_BYTES // fields
    for start in range(0, len(flat), step):
        _spread(flat[start : start + step], bits)
    return lanes.view(np.uint8)[:, : 8 * width // bits if count is None else count]


def _spread(lanes: Array, bits: int) -> None:
    """Move the upper half of a lane's fields to its upper half, then do the same within each half."""
    half = lanes.itemsize // 2
    while half:
        lower = sum((1 << half * bits) - 1 << 8 * byte for byte in range(0, lanes.itemsize, 2 * half))
        moved = lanes << half * (8 - bits)
        if bits > 4:  # the two copies would overlap
            moved &= lower << 8 * half
            lanes &= lower
        lanes |= moved
        if bits <= 4:
            lanes &= lower | lower << 8 * half
        half //= 2


def unpack_high_first(packed: Fields) -> Fields:
    """4-bit fields, with each byte's high nibble before its low one."""
    lanes = packed.reshape(-1).astype("<u2")
    for start in range(0, len(lanes), CHUNK_BYTES):
        part = lanes[start : start + CHUNK_BYTES]
        high = part >> 4
        part <<= 8
        part |= high
        part &= 0x0F0F
    return lanes.view(np.uint8)


def nibbles_to_rows(words: Array, places: Sequence[int]) -> Fields:
    """Each row of 32-bit words becomes eight rows. Row k of the eight takes nibble places[k]."""
    rows, columns = words.shape
    fields = np.empty((rows, 8, columns), np.uint8)
    step = max(CHUNK_BYTES // (4 * columns), 1)
    for top in range(0, rows, step):
        part = fields[top : top + step]
        for byte in range(4):
            both = (words[top : top + step] >> 8 * byte).astype(np.uint8)
            np.bitwise_and(both, 15, out=part[:, places.index(2 * byte)])
            np.right_shift(both, 4, out=part[:, places.index(2 * byte + 1)])
    return fields.reshape(8 * rows, columns)


def transposed(array: Array) -> Array:
    """Rows that lie a multiple of 4 KB apart evict each other from the cache, so copy them to an odd pitch first."""
    rows, columns = array.shape
    staged = np.empty((rows, columns // 32 * 32 + 48), array.dtype)[:, :columns]
    staged[:] = array
    return staged.T.copy()
