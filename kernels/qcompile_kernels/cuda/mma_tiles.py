"""The tiles of mma_gemm, which takes gemm's place on every card but Hopper."""

from dataclasses import replace
from functools import cache
from itertools import product
from math import ceil

from qcompile_kernels.cuda.chips import Chip
from qcompile_kernels.cuda.layout import STRIP_ROWS, Layout
from qcompile_kernels.cuda.projection import DECODE_TOKENS, MmaTile, Projection, stage_bytes

_ARRANGEMENTS = ((4, 1), (4, 2), (8, 1), (8, 2), (8, 4))  # warps, and the strips of each
_SMALLEST = MmaTile(32, 4, 1, 1)
_MOST_STAGES = 4
_MOST_CHOICES = 8
_CYCLES_PER_MICROSECOND = 1500


def fitted(p: Projection, tokens: int, warps: int, warp_strips: int, chip: Chip) -> MmaTile | None:
    """With as many stages as the card has room for. None if it lacks the shared memory or the registers."""
    tile = MmaTile(tokens, warps, warp_strips, 1)
    stages = min(chip.block_bytes // stage_bytes(p, tile), _MOST_STAGES if chip.copies_async else 1)
    layout = Layout(p.encoding)
    registers = warp_strips * (tokens // 2 + p.encoding.bits + 12)
    if stages == 1:
        registers += 4 * (warp_strips * ceil(layout.chunk_bytes / 512) + tokens // 2 // warps)
    fits = stages and (registers <= (192 if chip.native_mma else 104) or tile == _SMALLEST)
    return replace(tile, stages=stages) if fits else None


@cache
def space(p: Projection, tokens: int, chip: Chip, processors: int, splitting: bool) -> list[MmaTile]:
    times = {}
    for rows, arrangement in product((32, 64, 128), _ARRANGEMENTS):
        if rows <= tokens and (tile := fitted(p, rows, *arrangement, chip)):
            filling = processors // (ceil(p.strips / tile.strips) * ceil(tokens / rows))
            for splits in (1, max(min(filling, p.chunks // 3, 16), 1)) if splitting else (1,):
                split = replace(tile, splits=splits)
                times[split] = _microseconds(p, split, tokens, processors)
    if tokens // 2 > DECODE_TOKENS:  # each tile is a kernel to build, so keep one that nearly wins
        earlier = space(p, tokens // 2, chip, processors, True)[0]
        if splitting or earlier.splits == 1:
            times[earlier] = 0.95 * _microseconds(p, earlier, tokens, processors) - 3
    return sorted(times, key=times.__getitem__)[:_MOST_CHOICES]


def _microseconds(p: Projection, tile: MmaTile, tokens: int, processors: int) -> float:
    """From instruction counts, for a card between an A100 and an RTX 3090. It only has to rank the tiles."""
    multiplying = tile.strips * (3 * tile.tokens + 30) + tile.warps * tile.tokens / 2
    chunk = max(multiplying * (1.25 if tile.warps == 4 else 1), stage_bytes(p, tile) / 24) + 150
    blocks = ceil(p.strips / tile.strips) * ceil(tokens / tile.tokens) * tile.splits
    block = chunk * ceil(p.chunks / tile.splits) + tile.strips * tile.tokens + 1500
    joining = 3 + 4e-6 * tile.splits * p.strips * STRIP_ROWS * tokens if tile.splits > 1 else 0
    return ceil(blocks / processors) * block / _CYCLES_PER_MICROSECOND + joining
