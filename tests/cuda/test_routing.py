"""Routing and sorting, at the sizes of real models."""

import numpy as np
import pytest

from qcompile._graph import Routing
from qcompile_kernels.cuda import routing
from qcompile_kernels.cuda.layout import pitch
from support import stages

CHOICE = np.dtype([("expert", "<i4"), ("weight", "<f4")])
BIAS = np.random.default_rng(0).uniform(-0.9, 0.1, 256).astype(np.float32)
ROUTERS = {
    "top-10 of 512": (512, Routing(10, "softmax", True)),
    "all of 3": (3, Routing(3, "sigmoid", False, 0.5)),
    "groups by their best two": (256, Routing(8, "sigmoid", True, 2.5, BIAS, 8, 4, 2)),
    "groups by their best": (160, Routing(6, "softmax", False, 16.0, None, 40, 3, 1)),
}
each_router = pytest.mark.parametrize(("experts", "rule"), ROUTERS.values(), ids=ROUTERS)
SORTS = [(512, 10), (32, 4)]
REPLAY_ROWS = 4


def kernel(experts, r):
    options = r.score, r.normalize, r.bias is not None, r.groups, r.kept_groups, r.group_best
    return routing.route(routing.Rule(experts, r.chosen, *options), pitch(experts + 1), REPLAY_ROWS)


@pytest.fixture(scope="module")
def rig(make_rig):
    return make_rig([kernel(*router) for router in ROUTERS.values()] + [routing.sort(*sizes) for sizes in SORTS])


def route(rig, rule, logits, positions=None, replay=None):
    tokens, experts = logits.shape
    rows = np.full((tokens, pitch(experts + 1)), 99, np.float32)  # as a shared expert's gate would follow
    rows[:, :experts] = logits
    choices, replaying = np.zeros((tokens, rule.chosen), CHOICE), np.array([replay is not None], np.int32)
    positions = np.arange(tokens, dtype=np.int32) if positions is None else positions
    arguments = [rule.bias, rule.scale, positions, rows, choices, replaying, replay]
    rig.launch(kernel(experts, rule), [tokens], *arguments, 0 if replay is None else replay.shape[1])
    return choices


@each_router
def test_choices_and_weights(rig, experts, rule):
    logits = np.random.default_rng(1).normal(0, 2, (40, experts)).astype(np.float32)
    logits[1] += 200 * (rule.score == "softmax")
    for got, row in zip(route(rig, rule, logits), logits, strict=True):
        chosen, weights = stages.route(rule, row.astype(np.float64))
        assert got["expert"].tolist() == chosen
        np.testing.assert_allclose(got["weight"], weights, rtol=1e-5)


def test_the_lowest_index_wins_among_equals(rig):
    logits = np.zeros((2, 512), np.float32)
    logits[1, [511, 33, 32, 64, 1]] = 1
    got = route(rig, ROUTERS["top-10 of 512"][1], logits)["expert"]
    assert got.tolist() == [list(range(10)), [1, 32, 33, 64, 511, 0, 2, 3, 4, 5]]
    logits = np.zeros((1, 160), np.float32)
    logits[0, [159, 100, 50, 9]] = 1
    assert route(rig, ROUTERS["groups by their best"][1], logits)["expert"].tolist() == [[9, 50, 100, 8, 10, 11]]


@each_router
def test_nan_gives_valid_experts_and_a_nan_weight(rig, experts, rule):
    logits = np.random.default_rng(2).normal(0, 2, (5, experts)).astype(np.float32)
    logits[0], logits[1, -1], logits[2, 1], logits[3] = np.nan, np.nan, np.uint32(2**32 - 1).view(np.float32), -np.inf
    got = route(rig, rule, logits)
    assert all(len(set(row) & set(range(experts))) == rule.chosen for row in got["expert"])
    assert np.isnan(got["weight"][:3]).any(1).all() and np.isfinite(got["weight"][4]).all()


def test_replay_imposes_experts_and_records_the_routers_own(rig):
    (experts, rule), rng = ROUTERS["groups by their best two"], np.random.default_rng(3)
    logits, positions = rng.normal(0, 2, (3, experts)).astype(np.float32), np.array([2, REPLAY_ROWS, 0], np.int32)
    replay = rng.integers(experts, size=(REPLAY_ROWS, 16 + experts + 5), dtype=np.int32)
    want, own = replay.copy(), route(rig, rule, logits)
    got = route(rig, rule, logits, positions, replay)
    for token in (0, 2):
        row = want[positions[token]]
        row[8:16], row[16 : 16 + experts] = own["expert"][token], logits[token].view(np.int32)
        scores = 1 / (1 + np.exp(-logits[token, row[:8]].astype(np.float64)))
        assert np.array_equal(got["expert"][token], row[:8])
        np.testing.assert_allclose(got["weight"][token], 2.5 * scores / scores.sum(), rtol=1e-5)
    assert np.array_equal(replay, want) and np.array_equal(got[1], own[1])


@pytest.mark.parametrize(("experts", "chosen"), SORTS)
@pytest.mark.parametrize(("tokens", "run_rows"), [(1, 8), (77, 8), (2100, 128)])
def test_runs_cover_the_sorted_pairs(rig, experts, chosen, tokens, run_rows):
    choices = np.zeros(tokens * chosen, CHOICE)
    choices["expert"] = experts - 1 - (np.random.default_rng(tokens).random(len(choices)) ** 3 * experts).astype(int)
    places, runs = np.zeros(len(choices), np.int32), np.full((chosen * -(-tokens // run_rows) + experts, 4), -1, "<i4")
    rig.launch(routing.sort(experts, chosen), [1], choices, places, runs, run_rows, tokens)
    expert, first, count = runs[:, :3].T
    assert sorted(places) == list(range(len(choices)))
    assert np.array_equal(np.repeat(expert, count)[places], choices["expert"])
    used = (-(-np.bincount(choices["expert"]) // run_rows)).sum()
    assert np.array_equal(first[:used], (np.cumsum(count) - count)[:used])
    assert count.max() <= run_rows and not count[used:].any()
