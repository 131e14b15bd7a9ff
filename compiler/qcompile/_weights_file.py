"""Packed weights as a safetensors file of byte tensors, aligned for mmap and for a GPU's copy engine."""

import json
import struct
from collections.abc import Generator, Mapping

import numpy as np

from qcompile._targets.lowered import Packed
from qcompile._threads import in_order, thread_pool
from qrun._artifact import WEIGHT_ALIGNMENT

DATA_ALIGNMENT = 1 << 16  # a page on every system that we know of


def file_size(tensors: Mapping[str, Packed]) -> int:
    return len(header(tensors)) + sum(_padded(tensor.size) for tensor in tensors.values())


def contents(tensors: Mapping[str, Packed]) -> Generator[bytes | memoryview, None, None]:
    """The file, a piece at a time."""
    yield header(tensors)
    with thread_pool() as pool:
        pieces = in_order(pool, (piece for tensor in tensors.values() for piece in tensor.pieces))
        for name, tensor in tensors.items():
            size = 0
            for _ in tensor.pieces:
                piece = np.ascontiguousarray(next(pieces)).reshape(-1).view(np.uint8)
                size += len(piece)
                yield piece.data
            if size != tensor.size:
                raise AssertionError(f"{name} was packed into {size} bytes, but its target planned {tensor.size}")
            yield bytes(_padded(size) - size)


def _padded(size: int) -> int:
    """The format allows no gaps, so each tensor ends with the zeros that align the next."""
    return size + -size % WEIGHT_ALIGNMENT


def header(tensors: Mapping[str, Packed]) -> bytes:
    entries, start = {}, 0
    for name, tensor in tensors.items():
        size = _padded(tensor.size)
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % DATA_ALIGNMENT)
    return struct.pack("<Q", len(text)) + text
