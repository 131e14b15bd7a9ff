"""Gated DeltaNet: one kernel for short spans, and three for the chunks of long ones."""

from dataclasses import dataclass
from functools import cache

from qcompile_kernels.cuda.chips import HOPPER, Chip
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import pitch
from qcompile_kernels.cuda.projection import DECODE_TOKENS
from qcompile_kernels.encoding import Float

CHUNK_TOKENS = 64  # as the runtime cuts them
LARGEST_HEAD = 256
MOST_TAPS = DECODE_TOKENS  # so a long span holds all the inputs that the convolution must remember
_MIXING_BYTES = 3 * CHUNK_TOKENS * 2
_FACTORS_BYTES = 16
_STATE_REGISTERS = 64  # of a thread in decode


@dataclass(frozen=True)
class Shape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    tiled: bool

    @property
    def keys(self) -> int:
        return -(-self.key_size // 32) * 32

    @property
    def values(self) -> int:
        return -(-self.value_size // 32) * 32

    @property
    def mixed(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def source_pitch(self) -> int:
        return pitch(self.mixed + self.value_heads * (self.value_size + 2))

    @property
    def output_pitch(self) -> int:
        return pitch(self.value_heads * self.value_size)

    @property
    def seat_bytes(self) -> int:
        return 4 * self.value_heads * (self.keys * self.values + max(self.taps - 1, 1) * (2 * self.keys + self.values))

    @property
    def scratch_bytes(self) -> dict[str, int]:
        """For each token, in the order of the kernels' parameters."""
        return {
            "directions": self.key_heads * 2 * self.keys * 2,
            "mixing": self.value_heads * _MIXING_BYTES,
            "factors": self.value_heads * _FACTORS_BYTES,
            "values": self.value_heads * self.values * 4,
        }

    @property
    def scan_blocks(self) -> int:
        """For each head. They take 64 rows of its state each, or 32 where that does not divide."""
        return self.values // (32 if self.values % 64 else 64)


@cache
def decode(s: Shape, dtype: Float, forking: bool = False) -> Unbuilt:
    """If `forking`, it also keeps the state after each token that has a spare seat."""
    shares = s.values // 32  # rows for each team of eight lanes, over all passes
    rows = max(r for r in range(1, shares + 1) if shares % r == 0 and r * s.keys // 8 <= _STATE_REGISTERS)
    shared_bytes = DECODE_TOKENS * (2 * s.keys + 2 * s.values + 2) * 4
    return _kernel("decode", 256, shared_bytes, s, dtype=dtype, rows=rows, most_tokens=DECODE_TOKENS, forking=forking)


def largest_key(chip: Chip) -> int:
    """A chunk's queries and keys must fit shared memory."""
    room = chip.block_bytes // CHUNK_TOKENS - _MIXING_BYTES - _FACTORS_BYTES
    return min(room // 4 // 32 * 32, LARGEST_HEAD)


@cache
def prepare(s: Shape, chip: Chip = HOPPER) -> Unbuilt:
    """On a card with little shared memory, the products take the directions' place."""
    warps, parts = 8, ((2 * s.keys + 8) * 2, 2 * (CHUNK_TOKENS + 8) * 4)
    tight = CHUNK_TOKENS * (sum(parts) + warps * 8) > chip.block_bytes
    token_bytes = (max(parts) if tight else sum(parts)) + warps * 8
    return _kernel("prepare", warps * 32, CHUNK_TOKENS * token_bytes, s, tight=tight)


@cache
def scan(s: Shape, chip: Chip = HOPPER) -> Unbuilt:
    warps, stage = s.values // s.scan_blocks // 16, CHUNK_TOKENS * (2 * s.keys * 2 + _MIXING_BYTES + _FACTORS_BYTES)
    stages = min(chip.block_bytes // stage, 2 if chip.copies_async else 1)
    return _kernel("scan", warps * 32, stages * stage, s, stages=stages)


@cache
def finish(s: Shape, dtype: Float) -> Unbuilt:
    return _kernel("finish", 512, 0, s, dtype=dtype)


def _kernel(part: str, threads: int, shared_bytes: int, s: Shape, **parameters: object) -> Unbuilt:
    name = f"delta_{part}"
    parameters |= {"s": s, "chunk_tokens": CHUNK_TOKENS, "shared_size": shared_bytes}
    return from_template(name, name, threads, shared_bytes, **parameters)
