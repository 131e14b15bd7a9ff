"""Latent attention in its absorbed form: queries go through key_up, attend to the latents, and go through value_up."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from qcompile_kernels.cuda import attention
from qcompile_kernels.cuda.attention import PAGE_TOKENS, TILE_TOKENS, Heads
from qcompile_kernels.cuda.chips import HOPPER, Chip
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.cuda.specialize import POINTERS, from_triton
from qcompile_kernels.encoding import Array, Block, Float

# What a processor's shared memory and registers have room for.
LARGEST_RANK, LARGEST_PLAIN, LARGEST_TURNED = 512, 512, 64
BY_HEAD_TOKENS, BY_HEAD_ROWS = 32, 32  # to a block
_FLASH_ROWS = 64
FLASH_PARTS = TILE_TOKENS // _FLASH_ROWS
_RUN = 64


@dataclass(frozen=True)
class Latents:
    """Queries are [token][head][plain, turned], and the cache is [slot][latent, turned]. Zeros pad each part."""

    heads: int
    rank: int
    plain: int
    turned: int
    value_size: int
    dtype: Float  # of the queries, the cache and both matrices
    output_dtype: Float
    chip: Chip = HOPPER
    fp8: bool = False  # whether the cache is E4M3 instead

    @property
    def has_flash(self) -> bool:
        """Otherwise decode's kernels also prefill. Other cards' shared memory has room for only 16 rows of queries."""
        return self.chip.hopper and not self.fp8

    @property
    def padded_rank(self) -> int:
        return max(1 << (self.rank - 1).bit_length(), 64)

    @property
    def padded_turned(self) -> int:
        return max(1 << (self.turned - 1).bit_length(), 32)

    @property
    def padded_plain(self) -> int:
        return -(-self.plain // _RUN) * _RUN

    @property
    def padded_value(self) -> int:
        return -(-self.value_size // _RUN) * _RUN

    @property
    def source_pitch(self) -> int:
        return pitch(self.heads * (self.plain + self.turned) + self.rank + self.turned)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * (self.padded_rank + self.padded_turned) * (1 if self.fp8 else 2)

    @property
    def absorbed(self) -> Heads:
        """Between the two matrices, this is attention with one KV head."""
        return Heads(self.heads, 1, self.padded_rank, self.dtype, self.dtype, chip=self.chip, fp8=self.fp8)

    @property
    def batches(self) -> int:
        """Decode blocks to a token and split, each with up to 16 heads."""
        return -(-self.heads // 16)

    @property
    def shares(self) -> int:
        return max(2 * self.chip.processors // self.batches, 2)


def pack(block: Block, rows: int, padded_rows: int, padded_columns: int) -> Array:
    """The matrices of some whole heads, `rows` to each."""
    heads = block.codes.reshape(-1, rows, block.codes.shape[1])
    padded = np.pad(heads, ((0, 0), (0, padded_rows - rows), (0, padded_columns - heads.shape[2])))
    return np.ascontiguousarray(padded)


@cache
def rope(latent: Latents) -> Unbuilt:
    return from_template("latent_rope", "latent_rope", attention.ROPE_WARPS * 32, latent=latent, h=latent.absorbed)


@cache
def absorb(latent: Latents) -> Unbuilt:
    rank, plain = latent.padded_rank, latent.padded_plain
    sizes = {"rows": rank, "padded_rows": rank, "columns": plain, "source_head": plain + latent.padded_turned}
    return _by_head(latent, latent.dtype, latent.heads * rank, sizes)


@cache
def expand(latent: Latents) -> Unbuilt:
    rank = latent.padded_rank
    sizes = {"rows": latent.value_size, "padded_rows": latent.padded_value, "columns": rank, "source_head": rank}
    return _by_head(latent, latent.output_dtype, pitch(latent.heads * latent.value_size), sizes)


def _by_head(latent: Latents, output_dtype: Float, output_pitch: int, sizes: dict[str, int]) -> Unbuilt:
    sizes = sizes | {"heads": latent.heads, "tokens": BY_HEAD_TOKENS, "output_pitch": output_pitch}
    threads = BY_HEAD_ROWS // 16 * 32
    return from_template("by_head", "by_head", threads, 0, dtype=latent.dtype, output_dtype=output_dtype, **sizes)


@cache
def attend(latent: Latents) -> Unbuilt:
    threads = attention.DECODE_WARPS * 32
    return attention.split_kernel("latent_attend", threads, latent.absorbed, latent.shares, latent=latent)


@cache
def merge(latent: Latents) -> Unbuilt:
    h = latent.absorbed
    return attention.split_kernel("merge", h.padded, h, latent.shares, output_pitch=h.heads * h.padded)


@cache
def flash(latent: Latents) -> Unbuilt:
    cached = POINTERS[latent.dtype]
    parameters = {"key_up": cached, "value_up": cached}
    parameters |= dict.fromkeys(("tiles", "lengths", "page_starts", "pages"), "*i32")
    parameters |= {"queries": cached, "cache": cached, "scale": "fp32"}
    parameters |= {"absorbed": cached, "output": POINTERS[latent.output_dtype]}
    constants = {
        "HEADS": latent.heads,
        "RANK": latent.padded_rank,
        "PLAIN": latent.padded_plain,
        "TURNED": latent.padded_turned,
        "VALUE_ROWS": latent.padded_value,
        "VALUE_SIZE": latent.value_size,
        "OUTPUT_PITCH": pitch(latent.heads * latent.value_size),
        "PAGE_TOKENS": PAGE_TOKENS,
        "ROWS": _FLASH_ROWS,
        "RUN": _RUN,
    }
    return from_triton("latent_flash", parameters, constants, warps=8 if latent.padded_rank > 256 else 4, stages=3)
