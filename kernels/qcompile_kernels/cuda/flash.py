"""Causal flash attention over the paged cache. A program serves one head, for one tile of a sequence's tokens.

The Triton toolchain compiles this file's text in a worker process; the compiler itself never imports it.
"""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _absorb(
    scores: tl.tensor, values: tl.tensor, sums: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return sums, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit  # type: ignore[untyped-decorator]
def flash(
    tiles: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scale: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUT_PITCH: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    first = tl.load(tiles + 2 * tl.program_id(1))
    count = tl.load(tiles + 2 * tl.program_id(1) + 1)
    rows, slots, elements = tl.arange(0, TILE_TOKENS), tl.arange(0, PAGE_TOKENS), tl.arange(0, PADDED)
    tokens = (first + tl.minimum(rows, count - 1)).to(tl.int64)
    visible = tl.load(lengths + tokens)
    shortest, longest = tl.load(lengths + first), tl.load(lengths + first + count - 1)
    q = tl.load(queries + (tokens[:, None] * HEADS + head) * PADDED + elements[None, :])

    pages += tl.load(page_starts + first)
    half: tl.constexpr = PAGE_TOKENS * PADDED
    keys = cache + head // (HEADS // KV_HEADS) * 2 * half + slots[:, None] * PADDED + elements[None, :]
    sums = tl.zeros((TILE_TOKENS, PADDED), tl.float32)
    peak = tl.full((TILE_TOKENS,), float("-inf"), tl.float32)
    total = tl.zeros((TILE_TOKENS,), tl.float32)

    # Pages that every query sees whole need no mask.
    for page in range(0, shortest // PAGE_TOKENS):
        at = keys + tl.load(pages + page).to(tl.int64) * (KV_HEADS * 2 * half)
        scores = tl.dot(q, tl.trans(tl.load(at))) * scale
        sums, peak, total = _absorb(scores, tl.load(at + half), sums, peak, total)
    for page in range(shortest // PAGE_TOKENS, (longest + PAGE_TOKENS - 1) // PAGE_TOKENS):
        at = keys + tl.load(pages + page).to(tl.int64) * (KV_HEADS * 2 * half)
        cached = page * PAGE_TOKENS + slots
        written = (cached < longest)[:, None]  # other slots may hold anything, even NaN
        scores = tl.dot(q, tl.trans(tl.load(at, written, 0.0))) * scale
        scores = tl.where(cached[None, :] < visible[:, None], scores, float("-inf"))
        sums, peak, total = _absorb(scores, tl.load(at + half, written, 0.0), sums, peak, total)

    to = output + tokens[:, None] * OUTPUT_PITCH + head * HEAD_SIZE + elements[None, :]
    result = (sums / total[:, None]).to(output.dtype.element_ty)
    tl.store(to, result, (rows[:, None] < count) & (elements[None, :] < HEAD_SIZE))
