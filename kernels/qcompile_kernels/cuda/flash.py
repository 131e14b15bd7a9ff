"""Causal flash attention over the paged cache. A program serves one head, for one tile of a sequence's tokens.

The Triton toolchain compiles this file's text in a worker process; the compiler itself never imports it.
"""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _score(q: tl.tensor, keys: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    scores = tl.dot(q, tl.trans(keys)) * scale
    if CAP > 0:
        # Good to about 3e-7 of the cap. The tanh instruction is good to only 5e-4.
        scores = CAP - 2 * CAP / (1 + tl.exp2(scores * 2.8853900817779268))
    return scores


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
    gates: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUT_PITCH: tl.constexpr,
    SOURCE_PITCH: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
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
    # A window can hide a query's first pages whole, and then an infinite peak would give NaN.
    peak = tl.full((TILE_TOKENS,), -1e38 if WINDOW > 0 else float("-inf"), tl.float32)
    total = tl.zeros((TILE_TOKENS,), tl.float32)

    # Pages that every query sees whole need no mask.
    whole_start, whole_stop = 0, shortest // PAGE_TOKENS
    edge_start, skipped = whole_stop, 0
    if WINDOW > 0:
        whole_start = (tl.maximum(longest - WINDOW, 0) + PAGE_TOKENS - 1) // PAGE_TOKENS
        whole_stop = tl.maximum(whole_stop, whole_start)
        edge_start, skipped = tl.maximum(shortest - WINDOW, 0) // PAGE_TOKENS, whole_stop - whole_start
    for page in range(whole_start, whole_stop):
        at = keys + tl.load(pages + page).to(tl.int64) * (KV_HEADS * 2 * half)
        scores = _score(q, tl.load(at), scale, CAP)
        sums, peak, total = _absorb(scores, tl.load(at + half), sums, peak, total)
    # The pages on either side of those.
    for edge in range(edge_start, (longest + PAGE_TOKENS - 1) // PAGE_TOKENS - skipped):
        page = tl.where(edge < whole_start, edge, edge + skipped) if WINDOW > 0 else edge
        at = keys + tl.load(pages + page).to(tl.int64) * (KV_HEADS * 2 * half)
        cached = page * PAGE_TOKENS + slots
        written = (cached < longest)[:, None]  # other slots may hold anything, even NaN
        scores = _score(q, tl.load(at, written, 0.0), scale, CAP)
        scores = tl.where(cached[None, :] < visible[:, None], scores, float("-inf"))
        if WINDOW > 0:
            scores = tl.where(cached[None, :] >= visible[:, None] - WINDOW, scores, float("-inf"))
        sums, peak, total = _absorb(scores, tl.load(at + half, written, 0.0), sums, peak, total)

    to = output + tokens[:, None] * OUTPUT_PITCH + head * HEAD_SIZE + elements[None, :]
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head) - peak)
    result = sums / total[:, None]
    if gates is not None:
        gates += tokens[:, None] * SOURCE_PITCH + (HEADS + 2 * KV_HEADS + head) * HEAD_SIZE + elements[None, :]
        # Rounded first, as registers cannot hold a tile of wide heads and its gates, both in float32.
        result = result.to(cache.dtype.element_ty).to(tl.float32)
        result *= tl.sigmoid(tl.load(gates, elements[None, :] < HEAD_SIZE, 0.0))
    tl.store(to, result.to(output.dtype.element_ty), (rows[:, None] < count) & (elements[None, :] < HEAD_SIZE))
