"""Attention over the paged cache: the cache write, split decode attention, and flash attention for prefill."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from qcompile_kernels.cuda.kernel import Unbuilt, file_name, from_template
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.encoding import Float
from qcompile_kernels.source import Source

PAGE_TOKENS = 64
TILE_TOKENS = 128  # queries to a block of flash attention
LARGEST_HEAD = 256
ROPE_WARPS = 4
_DECODE_WARPS = 4
_DECODE_BLOCKS = 264  # two for each processor


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    dtype: Float  # of queries, keys and values
    output_dtype: Float

    @property
    def padded(self) -> int:
        return max(1 << (self.size - 1).bit_length(), 64)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * 2 * PAGE_TOKENS * self.padded * 2

    @property
    def batches(self) -> int:
        """Decode blocks to a KV head, each with up to 8 of its query heads."""
        return -(-self.heads // self.kv_heads // 8)

    @property
    def shares(self) -> int:
        return min(max(_DECODE_BLOCKS // (self.kv_heads * self.batches), 2), 32)

    @property
    def partial_bytes(self) -> int:
        return self.heads * (self.padded + 2) * 4


@cache
def rope(h: Heads, rotated: int) -> Unbuilt:
    sizes = {"rotated": rotated, "source_pitch": pitch((h.heads + 2 * h.kv_heads) * h.size), "warps": ROPE_WARPS}
    return from_template("rope", "rope", ROPE_WARPS * 32, 0, h=h, page_tokens=PAGE_TOKENS, **sizes)


@cache
def attend(h: Heads) -> Unbuilt:
    return _split_kernel("attend", _DECODE_WARPS * 32, h)


@cache
def merge(h: Heads) -> Unbuilt:
    return _split_kernel("merge", h.padded, h)


def _split_kernel(name: str, threads: int, h: Heads) -> Unbuilt:
    sizes = {"shares": h.shares, "warps": _DECODE_WARPS, "output_pitch": pitch(h.heads * h.size)}
    return from_template(name, name, threads, 0, h=h, page_tokens=PAGE_TOKENS, output_dtype=h.output_dtype, **sizes)


@cache
def flash(h: Heads) -> Unbuilt:
    """Its shared memory, and the parameters that Triton adds, are known once it is built."""
    pointer = {"f16": "*fp16", "bf16": "*bf16"}
    warps = 8
    settings = {
        "symbol": "flash",
        "capability": 90,
        "parameters": dict.fromkeys(("tiles", "lengths", "page_starts", "pages"), "*i32")
        | {"queries": pointer[h.dtype], "cache": pointer[h.dtype], "scale": "fp32", "output": pointer[h.output_dtype]},
        "constants": {
            "HEADS": h.heads,
            "KV_HEADS": h.kv_heads,
            "HEAD_SIZE": h.size,
            "PADDED": h.padded,
            "OUTPUT_PITCH": pitch(h.heads * h.size),
            "PAGE_TOKENS": PAGE_TOKENS,
            "TILE_TOKENS": TILE_TOKENS,
        },
        "options": {"num_warps": warps, "num_stages": 3 if h.padded <= 128 else 2},
    }
    text, options = Path(__file__).with_name("flash.py").read_text(encoding="utf-8"), json.dumps(settings)
    return Unbuilt(Source(file_name("flash", text, options), "triton", text, (options,)), "flash", warps * 32)
