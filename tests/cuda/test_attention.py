"""The cache write, decode attention and flash attention against float64, on scattered pages full of NaN."""

import math

import numpy as np
import pytest

from emulator.rig import from_bits
from qcompile_kernels.cuda import attention
from qcompile_kernels.cuda.attention import PAGE_TOKENS, ROPE_WARPS, TILE_TOKENS, Heads
from qcompile_kernels.cuda.layout import pitch

# With how many pairs of each head rotate.
SHAPES = [
    (Heads(6, 2, 16, "f16", "bf16"), 8),
    (Heads(10, 1, 80, "bf16", "bf16"), 10),
    (Heads(4, 1, 128, "f16", "f16"), 64),
    (Heads(2, 2, 256, "f16", "f16"), 128),
]
LENGTHS = (203, 1, 64)
TOLERANCE = {"f16": 2**-9, "bf16": 2**-6}


@pytest.fixture(scope="module")
def rig(make_rig):
    families = (attention.attend, attention.merge, attention.flash)
    return make_rig([kernel for h, pairs in SHAPES for kernel in (attention.rope(h, pairs), *(f(h) for f in families))])


class Batch:
    """Three sequences, already written to the cache by the rope kernel."""

    def __init__(self, rig, h, pairs):
        rng, self.h = np.random.default_rng(h.size), h
        self.positions = np.concatenate([np.arange(length, dtype=np.int32) for length in LENGTHS])
        table_starts = np.cumsum([0, *(-(-length // PAGE_TOKENS) for length in LENGTHS)])
        self.pages = rng.permutation(table_starts[-1] + 2).astype(np.int32)
        self.page_starts = np.repeat(table_starts[:-1], LENGTHS).astype(np.int32)
        page = self.pages[self.page_starts + self.positions // PAGE_TOKENS]
        tokens, all_heads = len(self.positions), h.heads + 2 * h.kv_heads
        self.source = rng.standard_normal((tokens, pitch(all_heads * h.size))).astype(np.float32)
        self.frequencies = (100.0 ** (-np.arange(pairs) / pairs)).astype(np.float32)
        self.norms = rng.uniform(0.5, 2, (2, h.size)).astype(np.float32)
        self.queries = np.full((tokens, h.heads, h.padded), 0xFFFF, np.uint16)
        self.cache = np.full((len(self.pages), h.kv_heads, 2, PAGE_TOKENS, h.padded), 0xFFFF, np.uint16)
        rig.launch(
            attention.rope(h, pairs),
            [tokens, -(-all_heads // ROPE_WARPS)],
            *(self.frequencies, self.norms[0], 0.25, self.norms[1], 0.5),
            *(self.positions, page * PAGE_TOKENS + self.positions % PAGE_TOKENS, self.source, self.queries, self.cache),
        )
        self.q = from_bits(self.queries, h.dtype)[..., : h.size]
        stored = from_bits(self.cache[page, :, :, self.positions % PAGE_TOKENS], h.dtype)[..., : h.size]
        self.k, self.v = stored[:, :, 0], stored[:, :, 1]
        scale = h.size**-0.5 * math.log2(math.e)
        self.context = (self.positions + 1, self.page_starts, self.pages, self.queries, self.cache, scale)
        self.output = np.zeros((tokens, pitch(h.heads * h.size)), np.uint16)

    def check(self, tokens):
        h, got = self.h, from_bits(self.output, self.h.output_dtype)
        for token in tokens:
            seen = slice(token - self.positions[token], token + 1)
            k, v = (np.repeat(a[seen], h.heads // h.kv_heads, 1) for a in (self.k, self.v))
            weights = np.exp(np.einsum("hd,thd->ht", self.q[token], k) / h.size**0.5)
            want = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v).ravel()
            assert np.abs(got[token, : len(want)] - want).max() < TOLERANCE[h.output_dtype] * np.abs(want).max()
        assert not np.delete(got, tokens, 0).any() and not got[:, h.heads * h.size :].any()


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: f"{shape[0].heads}x{shape[0].size}")
def written(request, rig):
    return Batch(rig, *request.param)


@pytest.fixture
def batch(written):
    written.output[:] = 0
    return written


def test_heads_are_normed_rotated_and_cached(batch):
    h, pairs = batch.h, len(batch.frequencies)
    heads = (
        batch.source[:, : (h.heads + 2 * h.kv_heads) * h.size].astype(np.float64).reshape(len(batch.source), -1, h.size)
    )
    q, k, v = np.split(heads, [h.heads, h.heads + h.kv_heads], 1)
    for x, weight, epsilon, got in ((q, batch.norms[0], 0.25, batch.q), (k, batch.norms[1], 0.5, batch.k)):
        x = x / np.sqrt((x**2).mean(2, keepdims=True) + epsilon) * weight
        turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(
            1j * np.outer(batch.positions, batch.frequencies)
        )[:, None]
        want = np.concatenate([turned.real, turned.imag, x[..., 2 * pairs :]], 2)
        np.testing.assert_allclose(got, want, rtol=TOLERANCE[h.dtype] / 2, atol=1e-4)
    np.testing.assert_allclose(batch.v, v, rtol=TOLERANCE[h.dtype] / 2, atol=1e-6)


@pytest.mark.parametrize("tokens", [[202], [203, 267, 130], list(range(4, 268, 24)), list(range(1, 268, 14))], ids=len)
def test_decode(rig, batch, tokens):
    h, rows, count = batch.h, np.array(tokens, np.int32), len(tokens)
    results = (np.full((h.shares, h.partial_bytes), 0xFF, np.uint8), batch.output, 0)
    split = count <= h.shares // 2
    rig.launch(
        attention.attend(h),
        [h.shares if split else count, h.kv_heads, h.batches],
        rows,
        count,
        *batch.context,
        *results,
    )
    if split:
        rig.launch(attention.merge(h), [count, h.heads], rows, count, batch.positions + 1, *results)
    batch.check(tokens)


def test_prefill(rig, batch):
    tiles = np.array([(7, TILE_TOKENS), (7 + TILE_TOKENS, 203 - 7 - TILE_TOKENS), (204, 64)], np.int32)
    rig.launch(attention.flash(batch.h), [batch.h.heads, len(tiles)], tiles, *batch.context, batch.output)
    batch.check([*range(7, 203), *range(204, 268)])
