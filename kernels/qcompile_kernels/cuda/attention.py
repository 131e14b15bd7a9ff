"""Attention over the paged cache: the cache write, split decode attention, and flash attention for prefill."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from qcompile_kernels.cuda.chips import HOPPER, Chip
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.cuda.specialize import POINTERS, from_triton
from qcompile_kernels.encoding import Float
from qcompile_kernels.tuning import Card

PAGE_TOKENS = 64
TILE_TOKENS = 128  # queries to a block of flash attention
LARGEST_HEAD = 256
ROPE_WARPS = 4
DECODE_WARPS = 4
MOST_SPLITS = 64  # of one token; merge holds a value from each in registers
_RING_STAGES = 2  # more are no faster


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    size: int
    dtype: Float  # of queries, keys and values
    output_dtype: Float
    window: int = 0
    cap: float = 0.0
    sinks: bool = False  # the kernels take them in base 2
    gated: bool = False
    tuned_shares: int = 0
    chip: Chip = HOPPER
    fp8: bool = False  # whether the cache holds keys and values as E4M3

    @property
    def stored(self) -> str:
        """The C type of the cache's elements."""
        return "u8" if self.fp8 else "u16"

    @property
    def pairs_fit(self) -> bool:
        """Whether a decode block has room for two tokens' heads. Under a window, their splits would not line up."""
        return self.heads <= 4 * self.kv_heads and not self.window

    @property
    def filling_blocks(self) -> int:
        """Two decode blocks for each processor, over all KV heads."""
        return 2 * self.chip.processors // (self.kv_heads * self.batches)

    @property
    def padded(self) -> int:
        return max(1 << (self.size - 1).bit_length(), 64)

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * 2 * PAGE_TOKENS * self.padded * (1 if self.fp8 else 2)

    @property
    def batches(self) -> int:
        """Decode blocks to a KV head, each with up to 8 of its query heads."""
        return -(-self.heads // self.kv_heads // 8)

    @property
    def shares(self) -> int:
        """Models with wide heads have so few KV heads that 32 blocks for each would leave the GPU idle."""
        return self.tuned_shares or min(max(self.filling_blocks, 2), 32 if self.padded <= 128 else 128)

    @property
    def roomy_tokens(self) -> int:
        """Up to here, blocks that each take a whole sequence leave the GPU room for twice their warps."""
        return self.filling_blocks if self.padded <= 128 else 0

    @property
    def partial_bytes(self) -> int:
        return self.heads * (self.padded + 2) * 4

    @property
    def gate_column(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.size

    @property
    def source_pitch(self) -> int:
        return pitch(self.gate_column + self.gated * self.heads * self.size)

    def score_scale(self, scale: float) -> float:
        """The kernels' `scale`: it turns a product into a score in base 2, or with a cap into tanh's argument."""
        return scale / self.cap if self.cap else scale * math.log2(math.e)


@dataclass(frozen=True)
class Splitting:
    """The tuning space of decode attention: how many blocks share a KV head."""

    family: ClassVar[str] = "attention"
    templates: ClassVar[tuple[str, ...]] = ("cuda/attend.cu.jinja", "cuda/merge.cu.jinja")

    h: Heads

    @property
    def shape(self) -> str:
        window = f", window {self.h.window}" if self.h.window else ""
        return f"{self.h.heads} heads on {self.h.kv_heads} of {self.h.size} {self.h.dtype}{window}"

    @property
    def kin(self) -> str:
        return f"{self.h.kv_heads} {self.h.batches} {self.h.padded} {self.h.window}"

    def space(self, tokens: int, card: Card) -> list[int]:
        most = 4 * card.processors // (self.h.kv_heads * self.h.batches)
        return list(dict.fromkeys([self.h.shares, *(shares for shares in (64, 32, 48, 16, 128) if shares <= most)]))


@cache
def rope(h: Heads, rotated: int, gain: float = 1.0, long: bool = False, axes: bool = False) -> Unbuilt:
    sizes = {"rotated": rotated, "source_pitch": h.source_pitch, "warps": ROPE_WARPS, "page_tokens": PAGE_TOKENS}
    return from_template("rope", "rope", ROPE_WARPS * 32, 0, h=h, gain=float(gain), long=long, axes=axes, **sizes)


@cache
def attend(h: Heads, warps: int = DECODE_WARPS, paired: bool = False, mutual: bool = False) -> Unbuilt:
    """`merge` can follow only the usual number of warps."""
    return split_kernel("attend", warps * 32, h, h.shares, warps=warps, paired=paired, mutual=mutual)


@cache
def merge(h: Heads) -> Unbuilt:
    return split_kernel("merge", h.padded, replace(h, fp8=False), h.shares)


def split_kernel(name: str, threads: int, h: Heads, shares: int, **parameters: object) -> Unbuilt:
    sizes = {"shares": shares, "most_splits": min(shares, MOST_SPLITS), "output_pitch": pitch(h.heads * h.size)}
    sizes |= {"page_tokens": PAGE_TOKENS, "warps": DECODE_WARPS}
    return from_template(name, name, threads, 0, h=h, **sizes | parameters)


def fits_ring(h: Heads) -> bool:
    """`flash_ring` keeps queries in registers, and stores results in pairs."""
    return h.padded <= 128 and h.size % 2 == 0


@cache
def flash_ring(h: Heads) -> Unbuilt:
    paired = h.heads // h.kv_heads % 2 == 0
    shared_bytes = _RING_STAGES * (4 * PAGE_TOKENS * h.padded * 2 + 32) + 8
    sizes = {"stages": _RING_STAGES, "page_tokens": PAGE_TOKENS, "output_pitch": pitch(h.heads * h.size)}
    return from_template("flash_ring", "flash_ring", 3 * 128, shared_bytes, h=h, paired=paired, **sizes)


@cache
def mma_flash(h: Heads, mutual: bool = False) -> Unbuilt:
    """A warp's queries, sums and scores must fit its registers."""
    wide = h.padded > 128
    keys = (32 if wide else 64) // (1 if h.chip.native_mma else 2)
    sizes = {
        "keys": keys,
        "parts": 2 if wide else 1,
        "page_tokens": PAGE_TOKENS,
        "output_pitch": pitch(h.heads * h.size),
    }
    return from_template("mma_flash", "mma_flash", TILE_TOKENS * 2, 0, h=h, mutual=mutual, **sizes)


def mma_flash_blocks(h: Heads) -> int:
    """For each tile."""
    return h.heads * (2 if h.padded > 128 else 1)


@cache
def flash(h: Heads) -> Unbuilt:
    cached = POINTERS[h.dtype]
    parameters = dict.fromkeys(("tiles", "lengths", "page_starts", "pages"), "*i32")
    parameters |= {"queries": cached, "cache": cached, "scale": "fp32", "output": POINTERS[h.output_dtype]}
    optional = {"gates": h.gated, "sinks": h.sinks}
    parameters |= {name: "*fp32" for name, present in optional.items() if present}
    constants = {name: None for name, present in optional.items() if not present} | {
        "HEADS": h.heads,
        "KV_HEADS": h.kv_heads,
        "HEAD_SIZE": h.size,
        "PADDED": h.padded,
        "OUTPUT_PITCH": pitch(h.heads * h.size),
        "SOURCE_PITCH": h.source_pitch,
        "PAGE_TOKENS": PAGE_TOKENS,
        "TILE_TOKENS": TILE_TOKENS,
        "WINDOW": h.window,
        "CAP": h.cap * math.log2(math.e),
    }
    return from_triton("flash", parameters, constants, warps=8, stages=3)
