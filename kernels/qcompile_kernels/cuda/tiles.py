"""A projection's tuning space: which tiles fit a card, and a model of how long each takes."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from math import ceil
from typing import ClassVar

from qcompile_kernels.cuda import mma_tiles
from qcompile_kernels.cuda.chips import CHIPS, HOPPER, Chip
from qcompile_kernels.cuda.layout import STRIP_ROWS, Layout
from qcompile_kernels.cuda.projection import (
    DECODE_TOKENS,
    GemmTile,
    GemvTile,
    PairedTile,
    Projection,
    RingTile,
    Tile,
    most_warps,
    ring_bytes,
    shared_bytes,
    stages,
)
from qcompile_kernels.tuning import Card

BUCKETS = (1, 2, 8, DECODE_TOKENS, 32, 64, 128, 256, 512, 1024, 2048)
_KERNELS = ("gemv", "gemm", "paired_gemm", "mma_gemm", "join_shares")
_PAIRED_BUCKET = 1024  # smaller steps would often leave much of its tile idle
_NARROW_RING_BYTES = 160 * 1024
_ARRANGEMENTS = ((1, 1, 1), (1, 1, 2), (1, 1, 4), (2, 1, 1), (3, 1, 1), (2, 2, 1))  # warpgroups, their strips, teams
_HALF_A_PROCESSOR = HOPPER.shared_bytes // 2 - 1024
_MOST_CHOICES = 10
_HOPELESS = 1.3  # times the model's best


@dataclass(frozen=True)
class Tiling:
    family: ClassVar[str] = "projection"
    templates: ClassVar[tuple[str, ...]] = tuple(f"cuda/{name}.cu.jinja" for name in _KERNELS)

    p: Projection
    last_bucket: int = BUCKETS[-1]  # it also takes all larger steps

    @property
    def shape(self) -> str:
        p = self.p
        return f"{p.rows}x{p.columns} {p.encoding} by {'e4m3' if p.fp8 else p.operand}, {p.epilogue}"

    @property
    def kin(self) -> str:
        p = self.p
        return f"{p.strips}x{p.chunks} {p.encoding.bits} {Layout(p.encoding).group <= 32} {p.fp8}"

    def space(self, tokens: int, card: Card) -> list[Tile]:
        chip, splitting = CHIPS[card.capability], tokens < self.last_bucket
        if tokens <= DECODE_TOKENS:
            return [*_gemv_space(self.p, tokens, chip, card.processors)]
        if chip.hopper:
            return [*_gemm_space(self.p, tokens, card.processors, splitting)]
        return [*mma_tiles.space(self.p, tokens, chip, card.processors, splitting)]


@cache
def _gemv_space(p: Projection, tokens: int, chip: Chip, processors: int) -> list[GemvTile]:
    layout = Layout(p.encoding)
    usual = _gemv_tile(p, max(tokens, 2 if layout.group <= 32 else 8), chip, processors)
    tiles = []
    for more_warps, more_depth in ((1, 0), (0.5, 2), (0.5, 0), (1, -1), (2, 0)):
        for rows in (1, usual.tokens) if tokens == 1 else (usual.tokens,):
            most = most_warps(layout, rows, chip)
            warps = min(int(usual.warps * more_warps), most, 16, p.chunks) or 1
            turns = ceil(p.chunks / warps)
            tile = GemvTile(rows, warps, min(max(usual.depth + more_depth, 2), turns) if chip.copies_async else 1)
            size = warps * ring_bytes(p, tile)
            tile = replace(
                tile, resident=min(max(ceil(p.strips / processors), 2), most // warps, chip.shared_bytes // size)
            )
            if size <= chip.block_bytes:
                tiles += [replace(tile, rolled=True), tile] if rows == 1 and turns > tile.depth else [tile]
    return list(dict.fromkeys([usual, *tiles]))


def _gemv_tile(p: Projection, tokens: int, chip: Chip, processors: int) -> GemvTile:
    """Aim for 32 warps on each processor, in one wave of blocks if the matrix is narrow enough."""
    layout = Layout(p.encoding)
    most, blocks = most_warps(layout, tokens, chip), ceil(p.strips / processors)
    warps = 16 if blocks <= 2 and most == 32 and layout.chunk_bytes < 3072 else 8
    depth = 3 if blocks <= 3 and layout.chunk_bytes < 1536 else 2
    if not p.encoding.quantized and p.strips <= processors // 4:  # a router: too few blocks to hide any latency
        depth = max(min(min(_NARROW_RING_BYTES, chip.block_bytes) // (warps * layout.chunk_bytes), 5), depth)
    depth = depth if chip.copies_async else 1
    while warps * depth * layout.chunk_bytes > chip.block_bytes:
        warps //= 2
    resident = min(max(blocks, 2), most // warps, chip.shared_bytes // (warps * depth * layout.chunk_bytes))
    warps = min(warps, p.chunks)
    return GemvTile(tokens, warps, min(depth, ceil(p.chunks / warps)), resident)


@cache
def _gemm_space(p: Projection, tokens: int, processors: int, splitting: bool) -> list[RingTile]:
    times = {tile: _microseconds(p, tile, tokens, processors) for tile in _gemm_tiles(p, tokens, processors, splitting)}
    if tokens // 2 > (64 if p.fp8 else DECODE_TOKENS):  # each tile is a kernel to build, so keep one that nearly wins
        earlier = _gemm_space(p, tokens // 2, processors, True)[0]
        if splitting or earlier.splits == 1:
            times[earlier] = _microseconds(p, earlier, tokens, processors) - 0.7
    hopeful = [tile for tile in times if times[tile] < _HOPELESS * min(times.values())]
    return sorted(hopeful, key=times.__getitem__)[:_MOST_CHOICES]


def _gemm_tiles(p: Projection, tokens: int, processors: int, splitting: bool) -> list[RingTile]:
    tiles: list[RingTile] = [PairedTile()] if tokens >= _PAIRED_BUCKET and stages(p, PairedTile()) >= 3 else []
    for rows, (warpgroups, strips, teams) in product((128,) if p.fp8 else (32, 64, 128), _ARRANGEMENTS):
        alone = GemmTile(rows, warpgroups, strips, teams, most_stages=12)
        if rows > tokens or (rows == 128 and teams > 2) or teams > p.chunks:
            continue
        halved = [count for count in range(teams, 13, teams) if shared_bytes(p, alone, count) <= _HALF_A_PROCESSOR]
        pairs = rows < 128 and warpgroups * strips * teams <= 2 and halved  # two blocks fit a processor's registers
        for resident, tile in enumerate([alone, *([replace(alone, most_stages=halved[-1])] if pairs else [])], 1):
            filling = resident * processors // (ceil(p.strips / tile.strips) * ceil(tokens / rows))
            most_splits = max(min(filling, p.chunks // max(3, teams), 16), 1) if splitting else 1
            if stages(p, tile) >= 2 * teams + strips - 1:
                tiles += [replace(tile, splits=splits) for splits in {1, most_splits}]
    return tiles


def _microseconds(p: Projection, tile: RingTile, tokens: int, processors: int) -> float:
    """Fitted to an H200's times for 4-bit weights. Its errors are about 7%."""
    if isinstance(tile, PairedTile):
        jobs = ceil(p.strips / (2 * tile.strips)) * ceil(tokens / tile.tokens)
        return 3 + ceil(jobs / ceil(processors / 2)) * (p.chunks * (0.88 if p.fp8 else 1.28) + 1.5)
    slabs = tile.warpgroups * tile.warp_strips  # of 64 rows
    blocks = ceil(p.strips / tile.strips) * ceil(tokens / tile.tokens) * tile.splits
    resident = 1 + (blocks > processors and shared_bytes(p, tile, stages(p, tile)) <= _HALF_A_PROCESSOR)
    columns = tile.tokens / (2 if p.fp8 else 1)
    chunk = max(
        resident * slabs * (0.152 + 0.00172 * columns),  # unpacking and the tensor cores
        tile.warp_strips * (0.403 + 0.00282 * columns) / tile.teams,  # one warpgroup's latency
        resident * (columns * 256 + tile.strips * Layout(p.encoding).chunk_bytes) / 83_000,  # reading L2
    )
    if tile.tokens * tile.warp_strips > 128:  # it reads the least, and so is the last to be slowed for power
        chunk *= 0.92
    block = chunk * ceil(p.chunks / tile.splits) + 0.003 * slabs * tile.tokens + 0.8
    joining = 1.69 + 8.6e-7 * tile.splits * p.strips * STRIP_ROWS * tokens if tile.splits > 1 else 0
    return 2 + ceil(blocks / processors / resident) * block + joining
