"""Matrix products: gemv for a few tokens and gemm for many, and which tile suits how many tokens."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Literal

from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import CHUNK_COLUMNS, STRIP_ROWS, Layout, pitch
from qcompile_kernels.encoding import Encoding, Float

DECODE_TOKENS = 16  # steps up to this size use gemv, and keep activations in its lane order
_PROCESSORS = 132
_SHARED_BYTES = 227 * 1024


@dataclass(frozen=True)
class Projection:
    rows: int
    columns: int
    encoding: Encoding
    operand: Float
    biased: bool
    epilogue: Literal["store", "add", "gate"]
    activation: Literal["silu"]
    output_pitch: int
    output_dtype: Float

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


@dataclass(frozen=True)
class GemmTile:
    tokens: int
    warpgroups: int
    warp_strips: int

    @property
    def strips(self) -> int:
        return self.warpgroups * 4 * self.warp_strips


Tile = GemvTile | GemmTile


def tiles(p: Projection) -> list[tuple[int | None, Tile]]:
    """The most tokens that each tile should take, in rising order."""
    few = (2, 8, DECODE_TOKENS) if Layout(p.encoding).group <= 32 else (8, DECODE_TOKENS)
    chosen: list[tuple[int | None, Tile]] = [(tokens, _gemv_tile(p, tokens)) for tokens in few]
    candidates = [GemmTile(64, 1, 1), GemmTile(128, 2, 1), GemmTile(128, 2, 2)]
    candidates = [tile for tile in candidates if _stages(p, tile) >= (3 if tile.warp_strips > 1 else 2)]
    # Move on to the next tile once it would keep most of the processors busy.
    for tile, larger in itertools.pairwise(candidates):
        most = max(_PROCESSORS * 2 // 3 // -(-p.strips // larger.strips) * larger.tokens, 64)
        if most > (chosen[-1][0] or 0):
            chosen.append((most, tile))
    return [*chosen, (None, candidates[-1])]


def _gemv_tile(p: Projection, tokens: int) -> GemvTile:
    """Aim for 32 warps on each processor, in one wave of blocks if the matrix is narrow enough."""
    layout = Layout(p.encoding)
    # That leaves a thread 64 registers. More tokens need more, and so do small groups that are not abreast.
    most_warps = 16 if tokens > 8 else 24 if tokens == 8 and layout.group <= 32 else 32
    blocks = -(-p.strips // _PROCESSORS)
    warps = 16 if blocks <= 2 and most_warps == 32 and layout.chunk_bytes < 3072 else 8
    resident = min(max(blocks, 2), most_warps // warps)
    depth = 3 if blocks <= 3 and layout.chunk_bytes < 1536 else 2
    resident = min(resident, _SHARED_BYTES // (warps * depth * layout.chunk_bytes))
    warps = min(warps, p.chunks)
    return GemvTile(tokens, warps, min(depth, -(-p.chunks // warps)), resident)


def _stage_bytes(p: Projection, tile: GemmTile) -> int:
    barriers = 16
    return tile.tokens * CHUNK_COLUMNS * 2 + tile.strips * Layout(p.encoding).chunk_bytes + barriers


def _stages(p: Projection, tile: GemmTile) -> int:
    return min(_SHARED_BYTES // _stage_bytes(p, tile), 5 if tile.warpgroups > 1 else 3)


@cache
def kernel(p: Projection, tile: Tile) -> Unbuilt:
    layout = Layout(p.encoding)
    common = {"p": p, "tile": tile, "encoding": p.encoding, "layout": layout, "operand": p.operand}
    if isinstance(tile, GemvTile):
        ring_bytes = max(tile.depth * layout.chunk_bytes, max(tile.tokens, 8) * STRIP_ROWS * 4)
        turns = -(-p.chunks // tile.warps)
        unroll = turns if turns <= (16 if tile.tokens <= 8 else 4) else 2  # any further, and registers spill
        sizes = {"ring_bytes": ring_bytes, "unroll": unroll}
        return from_template("gemv", "gemv", tile.warps * 32, tile.warps * ring_bytes, **sizes, **common)
    stages = _stages(p, tile)
    return from_template(
        "gemm", "gemm", (tile.warpgroups + 1) * 128, stages * _stage_bytes(p, tile), stages=stages, **common
    )
