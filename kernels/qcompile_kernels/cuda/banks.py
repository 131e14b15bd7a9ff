"""Products with a bank of experts, and their tuning space.

A pair is a token and one of its choices. The smallest steps multiply each pair directly. Larger ones sort the pairs
by expert and cut them into runs, so that an expert's weights are read once for a run.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal

from qcompile_kernels.cuda import mma_tiles, projection
from qcompile_kernels.cuda.chips import CHIPS, HOPPER, Chip
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import Layout
from qcompile_kernels.cuda.projection import DECODE_TOKENS, GemmTile, GemvTile, Projection
from qcompile_kernels.tuning import Card

GEMV_RUN = 8  # the most rows of a run
BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)  # larger steps always take gemm
_SUM_WARPS = 16
_STATIC_BYTES = 4096  # room for what a kernel declares beside its rings
_KERNELS = ("bank_gemv", "bank_sum", "bank_gemm", "mma_bank_gemm")
# Each of the two direct kernels takes up to half a processor's shared memory, so that both have weights in flight.
_WARP_BYTES, _SUM_BYTES = 4864, 110 * 1024  # on Hopper
_GUESSED_BYTES = 24 << 20  # half of L2


@dataclass(frozen=True)
class BankShape:
    expert: Projection
    stride: int  # rows from one expert to the next
    chosen: int


@dataclass(frozen=True)
class Path:
    kind: Literal["direct", "gemv", "gemm"]
    turns: int = 0  # chunks to a warp of bank_gemv
    block_warps: int = 0
    flat: bool = False

    def __str__(self) -> str:
        sizes = f", {self.turns} turns, {self.block_warps} warps" if self.turns else ""
        return f"{self.kind}{sizes}{', flat' * self.flat}"


GEMM = Path("gemm")
_DIRECT = [Path("direct", *sizes) for sizes in ((4, 4), (2, 8), (4, 8))]
_SORTED = [Path("gemv", 8, 8), Path("gemv", 4, 8), Path("gemv", 8, 4, flat=True)]


@dataclass(frozen=True)
class Mixing:
    family: ClassVar[str] = "experts"
    templates: ClassVar[tuple[str, ...]] = tuple(f"cuda/{name}.cu.jinja" for name in _KERNELS)

    experts: int
    banks: tuple[BankShape, ...]
    usual: bool  # one bank for gate and up, one for down, and no act-order

    @property
    def shape(self) -> str:
        sizes = (f"{p.rows}x{p.columns} {p.encoding} by {p.operand}" for p in (bank.expert for bank in self.banks))
        return f"{self.banks[0].chosen} of {self.experts}, {', '.join(sizes)}{'' if self.usual else ', sorted'}"

    @property
    def kin(self) -> str:
        sizes = (f"{p.strips}x{p.chunks} {p.encoding.bits}" for p in (bank.expert for bank in self.banks))
        return f"{self.banks[0].chosen} {self.experts} {' '.join(sizes)}"

    def space(self, tokens: int, card: Card) -> list[Path]:
        """First comes the direct path while pairs seldom share an expert, and gemv until an average one has a run."""
        chosen, experts = self.banks[0].chosen, self.experts
        summed = chosen <= _sum_warps(self.banks[-1].expert, CHIPS[card.capability])
        direct = _DIRECT if self.usual and summed and tokens <= DECODE_TOKENS else []
        if direct and tokens * chosen <= 1.25 * experts * (1 - (1 - chosen / experts) ** tokens):
            return [*direct, *_SORTED]
        if tokens <= DECODE_TOKENS:
            return [*_SORTED, *direct]
        return [*_SORTED, GEMM] if tokens * chosen <= GEMV_RUN * experts else [GEMM, *_SORTED]


@cache
def gemv(bank: BankShape, path: Path, late: bool = False, chip: Chip = HOPPER) -> tuple[Unbuilt, int]:
    """With the blocks for each pair or run. Short shares spread one token over the GPU; strips share a run's L1.

    A `late` kernel must follow one that is not, on the same runs.
    """
    p, direct = bank.expert, path.kind == "direct"
    most = min(_fitting_warps(p, chip), 8)
    warps = min(-(-p.chunks // path.turns), most)
    jobs = min(max(min(path.block_warps, most) // warps, 1), p.strips)
    tile = _tile(p, direct, warps, jobs, _WARP_BYTES, chip)
    tile = replace(tile, flat=path.flat and p.chunks <= warps * path.turns)
    kernel = _gemv_kernel("bank_gemv", bank, tile, jobs, direct=direct, late=late, guessed_bytes=_GUESSED_BYTES)
    return kernel, -(-p.strips // jobs)


@cache
def weighted_sum(bank: BankShape, chip: Chip = HOPPER) -> Unbuilt:
    """Where rows are short, a block has few warps and all of its weights in flight, beside the kernel before it."""
    p = bank.expert
    warps = min(-(-p.chunks // 6), _sum_warps(p, chip) // bank.chosen)
    tile = _tile(p, True, warps, bank.chosen, _SUM_BYTES // (warps * bank.chosen), chip)
    unbiased = replace(bank, expert=replace(p, biased=False))  # biases go under the weights, not in the epilogue
    return _gemv_kernel("bank_sum", unbiased, tile, bank.chosen, biased=p.biased)


def _fitting_warps(p: Projection, chip: Chip) -> int:
    """How many warps of a block can each have a chunk in shared memory."""
    return (chip.block_bytes - _STATIC_BYTES) // Layout(p.encoding).chunk_bytes


def _sum_warps(p: Projection, chip: Chip) -> int:
    return min(_SUM_WARPS, _fitting_warps(p, chip))


def _tile(p: Projection, direct: bool, warps: int, jobs: int, ring_bytes: int, chip: Chip) -> GemvTile:
    """For `jobs` times `warps` to a block, each with a ring of about `ring_bytes`, or less on a smaller card."""
    layout, tokens = Layout(p.encoding), 1 if direct else GEMV_RUN
    ring_bytes = ring_bytes * chip.shared_bytes // HOPPER.shared_bytes
    fitting = _fitting_warps(p, chip) // (warps * jobs) if chip.copies_async else 1
    depth = min(max(ring_bytes // layout.chunk_bytes, 2), fitting, 6, -(-p.chunks // warps))
    return GemvTile(tokens, warps, depth, max(projection.most_warps(layout, tokens, chip) // (warps * jobs), 1))


def _gemv_kernel(name: str, bank: BankShape, tile: GemvTile, jobs: int, **options: int) -> Unbuilt:
    # One token's activations go round a ring of registers. With more tokens, unrolling further spills.
    parameters = projection.parameters(bank.expert, tile) | options | {"unroll": tile.depth if tile.tokens == 1 else 2}
    warps, ring_bytes = jobs * tile.warps, projection.ring_bytes(bank.expert, tile)
    return from_template(
        name, name, warps * 32, warps * ring_bytes, jobs=jobs, stride=bank.stride, chosen=bank.chosen, **parameters
    )


def gemm_run(chip: Chip) -> int:
    """The most rows of a run."""
    return 128 if chip.hopper else 64 if chip.native_mma else 32


@cache
def gemm(bank: BankShape, chip: Chip = HOPPER) -> tuple[Unbuilt, int]:
    """With the blocks for each run. There are many runs, so the largest tile still fills the GPU."""
    if not chip.hopper:
        return _mma_gemm(bank, chip)
    p, tile = bank.expert, GemmTile(gemm_run(chip), 2, 2)
    if p.strips <= tile.strips // 2 or projection.stages(p, tile) < 3:
        tile = GemmTile(gemm_run(chip), 2, 1)
    parameters = projection.parameters(p, tile) | {"stride": bank.stride, "chosen": bank.chosen}
    shared_bytes = projection.shared_bytes(p, tile, projection.stages(p, tile))
    return from_template("bank_gemm", "bank_gemm", 3 * 128, shared_bytes, **parameters), -(-p.strips // tile.strips)


def _mma_gemm(bank: BankShape, chip: Chip) -> tuple[Unbuilt, int]:
    p, arrangements = bank.expert, [(8, 2), (4, 2), (4, 1)]
    fitted = (mma_tiles.fitted(p, gemm_run(chip), *arrangement, chip) for arrangement in arrangements)
    *larger, smallest = filter(None, fitted)
    busy = (tile for tile in larger if p.strips > tile.strips // 2 and (tile.stages > 1 or not chip.copies_async))
    tile = next(busy, smallest)
    parameters = projection.parameters(p, tile) | {"stride": bank.stride, "chosen": bank.chosen}
    size = tile.stages * projection.stage_bytes(p, tile)
    kernel = from_template("mma_bank_gemm", "mma_bank_gemm", tile.warps * 32, size, **parameters)
    return kernel, -(-p.strips // tile.strips)
