"""Matrix products: gemv for a few tokens and gemm for many, and which tile suits how many tokens."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

from qcompile_kernels.activation import Activation
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import CHUNK_COLUMNS, STRIP_ROWS, Layout, pitch
from qcompile_kernels.encoding import Encoding, Float

DECODE_TOKENS = 16  # steps up to this size use gemv, and keep activations in its lane order
_PROCESSORS = 132
_USUAL_STEP = 2048  # tokens; a tile that only larger steps would use is not worth building
SHARED_BYTES = 227 * 1024
_NARROW_RING_BYTES = 160 * 1024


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
    teams: int = 1  # that split the columns

    @property
    def strips(self) -> int:
        return self.warpgroups * 4 * self.warp_strips


Tile = GemvTile | GemmTile


def tiles(p: Projection) -> list[tuple[int | None, Tile]]:
    """The most tokens that each tile should take, in rising order."""
    few = (2, 8, DECODE_TOKENS) if Layout(p.encoding).group <= 32 else (8, DECODE_TOKENS)
    chosen: list[tuple[int | None, Tile]] = [(tokens, _gemv_tile(p, tokens)) for tokens in few]
    *smaller, largest = _gemm_tiles(p)
    for tile in smaller:
        most = _PROCESSORS // -(-p.strips // tile.strips) * tile.tokens  # in one wave of blocks
        if most >= _USUAL_STEP:
            return [*chosen, (None, tile)]
        if most > (chosen[-1][0] or 0):
            chosen.append((most, tile))
    if len(chosen) == len(few):  # so wide that any tile fills the GPU: just do not multiply much padding
        chosen.append((64, GemmTile(64, 2, 1)))
    return [*chosen, (None, largest)]


def _gemm_tiles(p: Projection) -> list[GemmTile]:
    """From small to large, as far as shared memory holds two stages for each team."""
    choices = [
        [GemmTile(64, 1, 1, teams) for teams in (4, 2, 1)],
        [GemmTile(128, 1, 1, teams) for teams in (2, 1)],
        [GemmTile(128, 2, 1)],
        [GemmTile(128, 2, 2)],
    ]
    fitting = (
        [tile for tile in tiles if stages(p, tile) >= 2 * tile.teams + tile.warp_strips - 1] for tiles in choices
    )
    return [tiles[0] for tiles in fitting if tiles]


def most_warps(layout: Layout, tokens: int) -> int:
    """32 on a processor leave a thread 64 registers. More tokens need more, and so do small groups not abreast."""
    return 16 if tokens > 8 else 24 if tokens == 8 and layout.group <= 32 else 32


def _gemv_tile(p: Projection, tokens: int) -> GemvTile:
    """Aim for 32 warps on each processor, in one wave of blocks if the matrix is narrow enough."""
    layout = Layout(p.encoding)
    most, blocks = most_warps(layout, tokens), -(-p.strips // _PROCESSORS)
    warps = 16 if blocks <= 2 and most == 32 and layout.chunk_bytes < 3072 else 8
    resident = min(max(blocks, 2), most // warps)
    depth = 3 if blocks <= 3 and layout.chunk_bytes < 1536 else 2
    if not p.encoding.quantized and p.strips <= _PROCESSORS // 4:  # a router: too few blocks to hide any latency
        depth = max(min(_NARROW_RING_BYTES // (warps * layout.chunk_bytes), 5), depth)
    resident = min(resident, SHARED_BYTES // (warps * depth * layout.chunk_bytes))
    warps = min(warps, p.chunks)
    return GemvTile(tokens, warps, min(depth, -(-p.chunks // warps)), resident)


def shared_bytes(p: Projection, tile: GemmTile, count: int) -> int:
    """With `count` stages."""
    stage = tile.tokens * CHUNK_COLUMNS * 2 + tile.strips * Layout(p.encoding).chunk_bytes
    handed = (tile.teams - 1) * tile.strips * STRIP_ROWS * tile.tokens * 4
    return count * stage + handed + (2 * count + 1) * 8


def stages(p: Projection, tile: GemmTile) -> int:
    """As many as fit, or 0. A small tile with one team takes few, so that blocks can share a processor."""
    most = 12 if tile.teams > 1 else 5 if tile.tokens > 64 else 3
    counts = range(tile.teams, most + 1, tile.teams)
    return max((count for count in counts if shared_bytes(p, tile, count) <= SHARED_BYTES), default=0)


def ring_bytes(p: Projection, tile: GemvTile) -> int:
    """Of one warp. Its sums end up there too."""
    return max(tile.depth * Layout(p.encoding).chunk_bytes, max(tile.tokens, 8) * STRIP_ROWS * 4)


def parameters(p: Projection, tile: Tile) -> dict[str, object]:
    """What the fragments of a gemv or gemm template need."""
    common = {"p": p, "tile": tile, "encoding": p.encoding, "layout": Layout(p.encoding), "operand": p.operand}
    if isinstance(tile, GemmTile):
        return common | {"stages": stages(p, tile)}
    turns = -(-p.chunks // tile.warps)
    unroll = turns if turns <= (16 if tile.tokens <= 8 else 4) else 2  # any further, and registers spill
    return common | {"ring_bytes": ring_bytes(p, tile), "unroll": unroll}


@cache
def kernel(p: Projection, tile: Tile) -> Unbuilt:
    if isinstance(tile, GemvTile):
        return from_template("gemv", "gemv", tile.warps * 32, tile.warps * ring_bytes(p, tile), **parameters(p, tile))
    threads = (tile.warpgroups * tile.teams + 1) * 128
    return from_template("gemm", "gemm", threads, shared_bytes(p, tile, stages(p, tile)), **parameters(p, tile))
