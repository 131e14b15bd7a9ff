"""Cutting a model changes no weight, and the ranks together compute what the whole graph does."""

from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qcompile import CompileError, _columns, _matrix
from qcompile._dtypes import resolve
from qcompile._matrix import Matrix
from qcompile._reference import evaluate
from qcompile._rescale import rescaled
from qcompile._split import layers, shares, stages_by_rank
from qcompile._stages import Edge, EmbedStage, PermuteStage, matrices_in
from qcompile_kernels.cpu.layout import Layout as CpuLayout
from qcompile_kernels.cuda.layout import Layout as CudaLayout
from qcompile_kernels.encoding import Encoding
from qrun._split import Split
from support.encodings import encodings, random_block
from support.extremes import stretched
from support.graphs import BF16, FAMILIES, INT8, attention, delta_net, random_graph
from support.stages import interpret_ranks, whole

TOKENS = [5, 299, 0, 17, 5, 123, 160, 159, 256]
PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down", "head")


def matrix_of(block, order=None):
    return Matrix("w", *block.codes.shape, block.encoding, lambda start, stop: block[start:stop], order)


def check(graph, split, tolerance=2e-4, target="sm90"):
    reference = evaluate(graph, TOKENS)
    dtypes = resolve(graph, target, peaks=reference.peaks)
    ranks = stages_by_rank(rescaled(graph, dtypes.scales), dtypes, split)
    np.testing.assert_allclose(interpret_ranks(ranks, TOKENS)[split.sampler], reference.logits, atol=tolerance)
    return ranks


@settings(max_examples=150, deadline=None, derandomize=True)
@given(encodings(), st.integers(1, 700), st.booleans(), st.sampled_from([1, 8, 16, 48, 128]), st.data())
def test_any_columns_keep_their_weights_and_can_be_packed(encoding, width, shuffled, grain, data):
    rng = np.random.default_rng(width)
    block, values = random_block(rng, encoding, 5, width)
    order = rng.permutation(width).astype(np.int32) if shuffled else None
    start = data.draw(st.integers(0, (width - 1) // grain)) * grain
    inputs = range(start, data.draw(st.integers(start + 1, width)))
    if data.draw(st.booleans()):  # every other run, as with tiled heads
        inputs = np.array([column for column in inputs if (column - start) // grain % 2 == 0])
    cut = _columns.columns_of(matrix_of(block, order), inputs)

    places = np.arange(cut.columns) if cut.order is None else cut.order
    assert sorted(places[places >= 0]) == list(range(len(inputs)))
    natural = values if order is None else values[:, np.argsort(order)]
    stored = block.weights() if order is None else block.weights()[:, np.argsort(order)]
    for layout in (CpuLayout(cut.encoding), CudaLayout(cut.encoding)):
        got = layout.unpack(layout.pack(cut.read(0, 5)), 5, cut.columns).weights()[:, places >= 0]
        np.testing.assert_array_equal(got, stored[:, np.asarray(inputs)[places[places >= 0]]])
        np.testing.assert_allclose(got, natural[:, np.asarray(inputs)[places[places >= 0]]], rtol=1e-5, atol=1e-6)
    assert np.abs(whole(_columns.zeroed(cut))).max() <= 2**-120 * (encoding.scale == "e8m0")  # which has no zero


@pytest.mark.parametrize(
    ("encoding", "inputs", "expected"),
    [
        (Encoding("int", 4, 128, "f16"), range(256, 512), "int4_g128_f16"),
        (Encoding("int", 4, 128, "f16"), range(192, 384), "int4_g64_f16"),
        (Encoding("int", 4, 32, "i8", "min", 256, "f16"), range(384, 768), "int4_g32_i8_min_g128_f16"),
        (Encoding("e4m3", 8, 768, "f32"), range(112, 400), "e4m3_g768_f32"),
        (Encoding("e2m1", 4, 16, "e4m3", outer_group=768), range(400, 768), "e2m1_g16_e4m3_g768_f32"),
    ],
    ids=["between groups", "in a group", "in an outer group", "a scale for the row", "a global scale"],
)
def test_groups_shrink_no_further_than_the_cut_needs(encoding, inputs, expected):
    cut = _columns.columns_of(Matrix("w", 8, 768, encoding, None), inputs)
    assert (str(cut.encoding), cut.columns, cut.order) == (expected, len(inputs), None)


def test_scattered_rows_are_read_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(_matrix, "BLOCK_WEIGHTS", 640)
    block, _ = random_block(np.random.default_rng(0), INT8, 200, 64)
    spans, rows = [], np.sort(np.random.default_rng(0).choice(200, 50, replace=False))
    matrix = replace(matrix_of(block), read=lambda start, stop: spans.append(stop - start) or block[start:stop])
    np.testing.assert_array_equal(whole(_matrix.pick(matrix, "some", rows)), block.weights()[rows])
    np.testing.assert_array_equal(whole(_columns.columns_of(matrix, range(32, 64))), block.weights()[:, 32:])
    assert max(spans) == 10


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(1, 20_000), st.integers(1, 12), st.integers(1, 9), st.integers(1, 17))
def test_every_column_and_head_has_one_rank(width, key_heads, group, ranks):
    columns = shares.of_width(width, ranks)
    assert [column for part in columns for column in part] == list(range(width)) and len(columns) == ranks
    assert all(part.start % 16 == 0 for part in columns if part)
    assert max(map(len, columns)) == len(columns[0]) <= max(1.03 * width / ranks, width / ranks + 16)
    heads = shares.of_heads(key_heads * group, key_heads, ranks)
    assert sorted(head for part in heads for head in part.own) == list(range(key_heads * group)) and len(heads) == ranks
    assert all({head // group for head in own} == set(shared) for own, shared in heads if own) and heads[0].own


def test_a_width_of_4304_is_cut_where_tiles_end():
    assert shares.of_width(4304, 2) == [range(2176), range(2176, 4304)]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.data())
def test_no_other_cut_of_the_layers_has_a_lighter_heaviest_part(sizes, data):
    parts = data.draw(st.integers(1, len(sizes)))
    stages = [[EmbedStage(Edge("residual", 1), Matrix("w", size, 1, INT8, None))] for size in sizes]
    found = layers.divide(stages, parts)
    assert len(found) == parts and all(found) and [layer for part in found for layer in part] == [*range(len(sizes))]
    cuts = ([0, *inner, len(sizes)] for inner in combinations(range(1, len(sizes)), parts - 1))
    best = min(max(sum(sizes[start:stop]) for start, stop in pairwise(cut)) for cut in cuts)
    assert max(sum(sizes[layer] for layer in part) for part in found) == best


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("split", [Split(2), Split(3), Split(8), Split(1, 2), Split(2, 2)], ids=str)
def test_each_familys_ranks_compute_what_its_graph_does(family, split):
    check(FAMILIES[family](), split, 4e-3 if family == "latent" else 2e-4)


@pytest.mark.parametrize("family", ["gemma", "hybrid", "gpt-oss"])
def test_ranks_keep_the_scales_of_a_card_with_no_bf16(family):
    graph = stretched(FAMILIES[family]())
    check(graph, Split(2), 1e-3 * np.abs(evaluate(graph, TOKENS).logits).max(), "sm75")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    encodings=st.dictionaries(st.sampled_from(PROJECTIONS), st.sampled_from([INT8, BF16])),
    biased=st.sets(st.sampled_from(PROJECTIONS)),
    orders=st.dictionaries(st.sampled_from(PROJECTIONS), st.integers(0, 1)),
    key_heads=st.integers(1, 5),
    group=st.integers(1, 3),
    size=st.sampled_from([8, 24, 32]),
    hidden=st.integers(1, 200),
    tiled=st.booleans(),
    tp=st.integers(2, 7),
)
def test_any_heads_widths_and_orders_can_be_shared_out(key_heads, group, size, tiled, tp, **options):
    mixers = [
        partial(attention, heads=(key_heads * group, key_heads), size=size, turned=8, norms=True, sinks=True),
        partial(delta_net, tiled=tiled, key_heads=key_heads, value_heads=key_heads * group, value_size=size),
    ]
    check(random_graph(mixers=mixers, **options), Split(tp))


def test_ranks_hold_their_share_of_the_weights_and_no_more():
    mixers = [partial(attention, heads=(8, 4), size=64)]
    graph = random_graph(mixers=mixers, layers=4, width=256, hidden=1024, vocabulary=1024, orders={"down": 1})

    def held(split):
        ranks = stages_by_rank(graph, resolve(graph, "sm90"), split)
        assert all(stage.order.min() >= 0 for rank in ranks for stage in rank if isinstance(stage, PermuteStage))
        return [sum(matrix.code_bytes for stage in rank for matrix in matrices_in(stage)) for rank in ranks]

    (total,) = held(Split())
    assert held(Split(4)) == held(Split(2, 2)) == [total // 4] * 4


def test_more_parts_than_layers_are_refused():
    graph = random_graph(layers=3)
    with pytest.raises(CompileError, match="--pp 4 needs a layer for each rank, and this model has 3"):
        stages_by_rank(graph, resolve(graph, "cpu"), Split(1, 4))
