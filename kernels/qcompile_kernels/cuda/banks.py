"""Products with a bank of experts, and which kind suits how many tokens.

A pair is a token and one of its choices. The smallest steps multiply each pair directly. Larger ones sort the pairs
by expert and cut them into runs, so that an expert's weights are read once for a run.
"""

from dataclasses import dataclass, replace
from functools import cache

from qcompile_kernels.cuda import projection
from qcompile_kernels.cuda.kernel import Unbuilt, from_template
from qcompile_kernels.cuda.layout import Layout
from qcompile_kernels.cuda.projection import DECODE_TOKENS, GemmTile, GemvTile, Projection

GEMV_RUN, GEMM_RUN = 8, 128  # the most rows of a run
_SUM_WARPS = 16
# Each of the two direct kernels takes up to half a processor's shared memory, so that both have weights in flight.
_WARP_BYTES, _SUM_BYTES = 4864, 110 * 1024


@dataclass(frozen=True)
class BankShape:
    expert: Projection
    stride: int  # rows from one expert to the next
    chosen: int


def direct_tokens(experts: int, chosen: int) -> int:
    """The most tokens whose pairs seldom share an expert, if routing is even. It may be none."""
    if chosen > _SUM_WARPS:
        return 0
    return max(
        tokens
        for tokens in range(1, DECODE_TOKENS + 1)
        if tokens * chosen <= 1.25 * experts * (1 - (1 - chosen / experts) ** tokens)
    )


def gemv_tokens(experts: int, chosen: int) -> int:
    """The most tokens for which an average expert has one gemv run."""
    return max(GEMV_RUN * experts // chosen, DECODE_TOKENS)


@cache
def gemv(bank: BankShape, direct: bool) -> tuple[Unbuilt, int]:
    """With the blocks for each pair or run. Short shares spread one token over the GPU; strips share a run's L1."""
    p = bank.expert
    turns, block_warps = (4, 4) if direct else (8, 8)
    warps = min(-(-p.chunks // turns), 8)
    jobs = min(max(block_warps // warps, 1), p.strips)
    kernel = _gemv_kernel("bank_gemv", bank, _tile(p, direct, warps, jobs, _WARP_BYTES), jobs, direct=direct)
    return kernel, -(-p.strips // jobs)


@cache
def weighted_sum(bank: BankShape) -> Unbuilt:
    """Where rows are short, a block has few warps and all of its weights in flight, beside the kernel before it."""
    p = bank.expert
    warps = min(-(-p.chunks // 6), _SUM_WARPS // bank.chosen)
    tile = _tile(p, True, warps, bank.chosen, _SUM_BYTES // (warps * bank.chosen))
    unbiased = replace(bank, expert=replace(p, biased=False))  # biases go under the weights, not in the epilogue
    return _gemv_kernel("bank_sum", unbiased, tile, bank.chosen, biased=p.biased)


def _tile(p: Projection, direct: bool, warps: int, jobs: int, ring_bytes: int) -> GemvTile:
    """For `jobs` times `warps` to a block, each with a ring of about `ring_bytes`."""
    layout, tokens = Layout(p.encoding), 1 if direct else GEMV_RUN
    two_fit = 2 * warps * jobs * layout.chunk_bytes < projection.SHARED_BYTES - 4096
    depth = min(max(ring_bytes // layout.chunk_bytes, 1 + two_fit), 6, -(-p.chunks // warps))
    return GemvTile(tokens, warps, depth, max(projection.most_warps(layout, tokens) // (warps * jobs), 1))


def _gemv_kernel(name: str, bank: BankShape, tile: GemvTile, jobs: int, **options: bool) -> Unbuilt:
    # One token's activations go round a ring of registers. With more tokens, unrolling further spills.
    parameters = projection.parameters(bank.expert, tile) | options | {"unroll": tile.depth if tile.tokens == 1 else 2}
    warps, ring_bytes = jobs * tile.warps, projection.ring_bytes(bank.expert, tile)
    return from_template(
        name, name, warps * 32, warps * ring_bytes, jobs=jobs, stride=bank.stride, chosen=bank.chosen, **parameters
    )


@cache
def gemm(bank: BankShape) -> tuple[Unbuilt, int]:
    """With the blocks for each run. There are many runs, so the largest tile still fills the GPU."""
    p, tile = bank.expert, GemmTile(GEMM_RUN, 2, 2)
    if p.strips <= tile.strips // 2 or projection.stages(p, tile) < 3:
        tile = GemmTile(GEMM_RUN, 2, 1)
    parameters = projection.parameters(p, tile) | {"stride": bank.stride, "chosen": bank.chosen, "folds_scales": True}
    shared_bytes = projection.shared_bytes(p, tile, projection.stages(p, tile))
    return from_template("bank_gemm", "bank_gemm", 3 * 128, shared_bytes, **parameters), -(-p.strips // tile.strips)
