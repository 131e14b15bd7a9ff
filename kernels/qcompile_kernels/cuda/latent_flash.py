"""Causal flash attention over cached latents. A program serves one head, for ROWS of a tile's tokens.

It takes its queries through key_up and its result through value_up itself.
The Triton toolchain compiles this file's text in a worker process; the compiler itself never imports it.
"""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def latent_flash(
    key_up: tl.tensor,
    value_up: tl.tensor,
    tiles: tl.tensor,
    lengths: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    scale: tl.tensor,
    absorbed: tl.tensor,
    output: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,  # this and the next three are padded
    PLAIN: tl.constexpr,
    TURNED: tl.constexpr,
    VALUE_ROWS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    OUTPUT_PITCH: tl.constexpr,
    PAGE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,  # divides PLAIN and VALUE_ROWS
) -> None:
    head, skipped = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS
    first = tl.load(tiles + 2 * tl.program_id(1)) + skipped
    count = tl.minimum(tl.load(tiles + 2 * tl.program_id(1) + 1) - skipped, ROWS)
    if count <= 0:
        return
    rows, slots, run = tl.arange(0, ROWS), tl.arange(0, PAGE_TOKENS), tl.arange(0, RUN)
    ranks, turned = tl.arange(0, RANK), tl.arange(0, TURNED)
    tokens = (first + tl.minimum(rows, count - 1)).to(tl.int64)
    shortest, longest = tl.load(lengths + first), tl.load(lengths + first + count - 1)

    queries += (tokens[:, None] * HEADS + head) * (PLAIN + TURNED)
    key_up += (head * RANK + ranks[:, None]) * PLAIN + run[None, :]
    q = tl.zeros((ROWS, RANK), tl.float32)
    for start in tl.range(0, PLAIN, RUN, num_stages=1):
        q = tl.dot(tl.load(queries + start + run[None, :]), tl.trans(tl.load(key_up + start)), q)
    # Triton keeps an operand in shared memory only if it was loaded, and registers have no room for this one.
    absorbed += (tokens[:, None] * HEADS + head) * RANK + ranks[None, :]
    tl.store(absorbed, q.to(absorbed.dtype.element_ty), rows[:, None] < count)
    tl.debug_barrier()
    q, q_turned = tl.load(absorbed), tl.load(queries + PLAIN + turned[None, :])

    pages += tl.load(page_starts + first)
    sums = tl.zeros((ROWS, RANK), tl.float32)
    peak = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    # If the loop could be empty, ptxas would wait after every wgmma. What Triton would hoist from it spills.
    for page in tl.range(0, tl.maximum((longest + PAGE_TOKENS - 1) // PAGE_TOKENS, 1), disable_licm=True):
        at = cache + tl.load(pages + page).to(tl.int64) * (PAGE_TOKENS * (RANK + TURNED))
        at += slots[:, None] * (RANK + TURNED)
        cached = page * PAGE_TOKENS + slots
        written = (cached < longest)[:, None]  # other slots may hold anything, even NaN
        latents = tl.load(at + ranks[None, :], written, 0.0)
        keys = tl.load(at + RANK + turned[None, :], written, 0.0)
        # If Triton sees one product feed another, it has both warpgroups compute all of the first, as ROWS is too
        # few to divide. Scaling each apart, and the branch, hide that from it.
        scores = tl.dot(q, tl.trans(latents)) * scale + tl.dot(q_turned, tl.trans(keys)) * scale
        if (page + 1) * PAGE_TOKENS > shortest:
            scores = tl.where(cached[None, :] < tl.load(lengths + tokens)[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        sums = tl.dot(weights.to(latents.dtype), latents, sums * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    mixed = (sums / total[:, None]).to(cache.dtype.element_ty)
    value_up += (head * VALUE_ROWS + run[:, None]) * RANK + ranks[None, :]
    output += tokens[:, None] * OUTPUT_PITCH + head * VALUE_SIZE + run[None, :]
    for start in tl.range(0, VALUE_ROWS, RUN, num_stages=1):
        # Transposed, which leaves `mixed` in shared memory.
        result = tl.trans(tl.dot(tl.load(value_up + start * RANK), tl.trans(mixed)).to(output.dtype.element_ty))
        tl.store(output + start, result, (rows[:, None] < count) & (start + run[None, :] < VALUE_SIZE))
