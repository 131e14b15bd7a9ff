"""Matrix products: gemv for a few tokens, gemm for many, and paired_gemm for very many.

The last two are Hopper's. Other cards have mma_gemm.
"""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Literal

from qcompile_kernels.activation import Activation
from qcompile_kernels.cuda.chips import HOPPER, Chip
from qcompile_kernels.cuda.kernel import Unbuilt, block_threads, from_template
from qcompile_kernels.cuda.layout import CHUNK_COLUMNS, STRIP_ROWS, Layout, pitch
from qcompile_kernels.encoding import Encoding, Float
from qcompile_kernels.gains import NO_GAINS, Gains

DECODE_TOKENS = 16  # steps up to this size use gemv, and keep activations in its lane order
FP8_TOKENS = 65  # smaller steps wait for memory, so they keep 16-bit activations


@dataclass(frozen=True)
class Projection:
    rows: int
    columns: int
    encoding: Encoding
    operand: Float
    biased: bool
    epilogue: Literal["store", "add", "gate"]
    activation: Activation
    output_pitch: int
    output_dtype: Float
    fp8: bool = False  # whether gemm takes E4M3 activations
    gains: Gains = NO_GAINS

    @property
    def strips(self) -> int:
        return -(-self.rows // STRIP_ROWS)

    @property
    def chunks(self) -> int:
        return pitch(self.columns) // CHUNK_COLUMNS


@dataclass(frozen=True)
class GemvTile:
    tokens: int
    warps: int
    depth: int
    resident: int = 1  # blocks that must fit one processor's registers
    rolled: bool = False  # unroll only once round the ring: ptxas overlaps a longer run of chunks until it spills
    flat: bool = False  # unroll in full, and make room for that by holding one chunk's activations at a time

    def __str__(self) -> str:
        size = f"{self.tokens} tokens, {self.warps} warps, depth {self.depth}, {self.resident} resident"
        return f"gemv {size}{', rolled' * self.rolled}"


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    warpgroups: int
    warp_strips: int
    teams: int = 1  # of a block, that split the columns
    splits: int = 1  # blocks that split the columns
    most_stages: int = 5

    @property
    def strips(self) -> int:
        return self.warpgroups * 4 * self.warp_strips

    def __str__(self) -> str:
        size = f"{self.tokens} tokens by {self.warpgroups}x{64 * self.warp_strips} rows"
        return f"gemm {size}, {self.teams} teams, {self.splits} splits, up to {self.most_stages} stages"


@dataclass(frozen=True)
class PairedTile:
    """paired_gemm has one size."""

    tokens: ClassVar[int] = 256
    strips: ClassVar[int] = 8
    teams: ClassVar[int] = 1
    splits: ClassVar[int] = 1
    most_stages: ClassVar[int] = 5

    def __str__(self) -> str:
        return f"paired gemm {self.tokens} tokens by {self.strips * STRIP_ROWS} rows"


@dataclass(frozen=True)
class MmaTile:
    tokens: int
    warps: int
    warp_strips: int
    stages: int
    splits: int = 1

    @property
    def strips(self) -> int:
        return self.warps * self.warp_strips

    def __str__(self) -> str:
        size = f"{self.tokens} tokens by {self.warps}x{STRIP_ROWS * self.warp_strips} rows"
        return f"mma gemm {size}, {self.splits} splits, {self.stages} stages"


RingTile = GemmTile | PairedTile
Tile = GemvTile | RingTile | MmaTile


def takes_fp8(encoding: Encoding) -> bool:
    """Its levels must be exact in E4M3. With several scales to a chunk, unpacking costs more than FP8 saves."""
    small_integers = encoding.values == "int" and encoding.bits == 4 and encoding.offset != "min"
    return (small_integers or encoding.values == "e4m3") and encoding.group % CHUNK_COLUMNS == 0


def most_warps(layout: Layout, tokens: int, chip: Chip) -> int:
    """32 on a processor leave a thread 64 registers. More tokens need more, and so do small groups not abreast."""
    if not chip.native_mma:
        return 8 if tokens > 8 else 16
    return 16 if tokens > 8 else 24 if tokens == 8 and layout.group <= 32 else 32


def stage_bytes(p: Projection, tile: RingTile | MmaTile) -> int:
    return tile.tokens * CHUNK_COLUMNS * (1 if p.fp8 else 2) + tile.strips * Layout(p.encoding).chunk_bytes


def shared_bytes(p: Projection, tile: RingTile, count: int) -> int:
    """With `count` stages."""
    handed = (tile.teams - 1) * tile.strips * STRIP_ROWS * tile.tokens * 4
    return count * stage_bytes(p, tile) + handed + (2 * count + 1) * 8


def stages(p: Projection, tile: RingTile) -> int:
    """As many as fit, or 0."""
    counts = range(tile.teams, tile.most_stages + 1, tile.teams)
    return max((count for count in counts if shared_bytes(p, tile, count) <= HOPPER.shared_bytes), default=0)


def ring_bytes(p: Projection, tile: GemvTile) -> int:
    """Of one warp. Its sums end up there too."""
    return max(tile.depth * Layout(p.encoding).chunk_bytes, max(tile.tokens, 8) * STRIP_ROWS * 4)


def parameters(p: Projection, tile: Tile) -> dict[str, object]:
    """What the fragments of a gemv or gemm template need."""
    common: dict[str, object] = {"p": p, "tile": tile, "operand": p.operand}
    common |= {"encoding": p.encoding, "layout": Layout(p.encoding)}
    if isinstance(tile, MmaTile):
        return common
    if not isinstance(tile, GemvTile):
        assert p.gains == NO_GAINS, "Hopper has bf16"
        return common | {"stages": stages(p, tile), "registers": _registers(p, tile)}
    turns = -(-p.chunks // tile.warps)
    unroll = turns if turns <= (16 if tile.tokens <= 8 else 4) else 2  # any further, and registers spill
    return common | {"ring_bytes": ring_bytes(p, tile), "unroll": tile.depth if tile.rolled else unroll}


def _registers(p: Projection, tile: RingTile) -> dict[str, int] | None:
    """For each thread, if those that multiply need the registers of those that copy."""
    if isinstance(tile, GemmTile) and p.fp8 and tile.warpgroups == 3:
        return {"copying": 40, "multiplying": 152}
    if isinstance(tile, GemmTile) and tile.tokens * tile.warp_strips <= 128:
        return None
    return {"copying": 24, "multiplying": 240} if p.fp8 else {"copying": 40, "multiplying": 232}


@cache
def kernel(p: Projection, tile: Tile) -> Unbuilt:
    if isinstance(tile, GemvTile):
        return from_template("gemv", "gemv", tile.warps * 32, tile.warps * ring_bytes(p, tile), **parameters(p, tile))
    if isinstance(tile, MmaTile):
        size = tile.stages * stage_bytes(p, tile)
        return from_template("mma_gemm", "mma_gemm", tile.warps * 32, size, **parameters(p, tile))
    name, warpgroups = ("gemm", tile.warpgroups * tile.teams) if isinstance(tile, GemmTile) else ("paired_gemm", 2)
    return from_template(
        name, name, (warpgroups + 1) * 128, shared_bytes(p, tile, stages(p, tile)), **parameters(p, tile)
    )


@cache
def join(p: Projection, splits: int) -> tuple[Unbuilt, int]:
    """With the blocks for each 8 tokens."""
    return from_template("join_shares", "join_shares", 8 * 32, p=p, splits=splits), -(-p.strips // 8)


@cache
def to_fp8(width: int, dtype: Float) -> Unbuilt:
    return from_template("to_fp8", "to_fp8", block_threads(pitch(width) // 32, 512), dtype=dtype, pitch=pitch(width))
