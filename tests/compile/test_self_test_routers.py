"""The self-test's check of routers, against the reference's own routing."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from qcompile._graph import Routing
from qcompile._reference.routing import route
from qrun._self_test import TOKENS, Answers, Route, Rule

BIAS = np.random.default_rng(0).normal(0, 0.05, 256).astype(np.float32)
ROUTINGS = {
    "512 experts": (512, Routing(10, "softmax", True)),
    "2 experts": (2, Routing(1, "softmax", True)),
    "8 experts": (8, Routing(2, "softmax", True)),
    "best of each group": (160, Routing(6, "softmax", False, groups=8, kept_groups=3)),
    "biased groups": (256, Routing(8, "sigmoid", True, 2.5, BIAS, 8, 4, 2)),
}
every_routing = pytest.mark.parametrize(("experts", "routing"), ROUTINGS.values(), ids=ROUTINGS)


def rule_of(routing):
    return Rule(routing.score, routing.bias, routing.groups, routing.kept_groups, routing.group_best)


def seen(routing, logits):
    logits = logits.astype(np.float32)
    return route(routing, torch.from_numpy(logits)[None])[0][0].numpy().astype(np.int32), logits


class Model:
    """Router logits as a deep model has them: tokens rank the experts much alike, and errors grow with depth, are
    far larger at some tokens, and are partly the same at all of them.
    """

    def __init__(self, experts, routing, layers, seed=0):
        self.routing, self.rng = routing, np.random.default_rng(seed)
        self.exact = self.rng.normal(0, 1, (layers, 1, experts)) + self.rng.normal(-1, 0.7, (layers, TOKENS, experts))
        self.sizes = np.geomspace(0.002, 0.04, layers)[:, None, None] * self.rng.lognormal(0, 0.4, (TOKENS, 1))
        routes = [
            Route(*seen(routing, exact), {"cpu": rounded}, rule_of(routing))
            for exact, rounded in zip(self.exact, self.run(), strict=True)
        ]
        logits = np.eye(TOKENS, dtype=np.float32)
        self.content = Answers.record(range(TOKENS), logits, {"cpu": logits}, routes).to_bytes()
        self.answers = Answers.from_bytes(self.content)

    def run(self):
        layers, _, experts = self.exact.shape
        errors = self.rng.normal(0, 1, self.exact.shape) + self.rng.normal(0, 0.3, (layers, 1, experts))
        logits = self.exact + errors * self.sizes * self.rng.lognormal(0, 0.3, (TOKENS, 1))
        return [seen(self.routing, each) for each in logits]


@every_routing
def test_a_deep_model_passes_though_rounding_changes_many_choices(experts, routing):
    model = Model(experts, routing, 48)
    assert len(model.content) < 800_000
    for _ in range(3):
        run = model.run()
        assert model.answers.router_fault("cpu", run) is None
    pairs = zip(run, model.answers.routers, strict=True)
    assert sum((np.sort(own) != np.sort(router.choices)).any(axis=1).sum() for (own, _), router in pairs) > 10


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda logits: logits * 1.2, "the logits are .* off"),
        (lambda logits: logits + 1, "the logits are .* off"),
        (lambda logits: logits[:, [*range(300), 0, *range(301, 512)]], "the logits near expert 288 are"),
        (lambda logits: logits[[*range(64), 63, *range(65, TOKENS)]], "one position's logits"),
        (lambda logits: np.where(np.arange(TOKENS)[:, None] == 9, np.nan, logits), "the logits are not finite"),
    ],
    ids=["scale", "shift", "one expert's weights", "a stale row", "an unwritten row"],
)
def test_damaged_logits_are_caught_at_their_router(spoil, message):
    model = Model(*ROUTINGS["512 experts"], 6)
    run = model.run()
    run[4] = seen(model.routing, spoil(run[4][1]))
    assert re.match(f"at router 4, {message}", model.answers.router_fault("cpu", run))


@pytest.mark.parametrize(
    "change",
    [
        {"bias": None},
        {"bias": BIAS * 0.8},
        {"bias": np.where(np.arange(256) == 77, np.float32(0.6), BIAS)},
        {"kept_groups": 3},
        {"kept_groups": 5},
        {"group_best": 1},
        {"score": "softmax"},
    ],
    ids=["no bias", "a scaled bias", "one entry of the bias", "fewer groups", "more groups", "group_best", "score"],
)
def test_wrong_routing_of_the_right_logits_is_caught_even_at_the_noisiest_router(change):
    model = Model(*ROUTINGS["biased groups"], 3)
    run = model.run()
    run[2] = seen(replace(model.routing, **change), run[2][1])
    assert "at router 2, it takes the wrong experts" in model.answers.router_fault("cpu", run)


@every_routing
@pytest.mark.parametrize("spread", [0, 1, 100])
def test_ties_may_go_either_way(experts, routing, spread):
    """Whole-number logits tie often, and large ones saturate their scores."""
    rng = np.random.default_rng(1)
    logits = (spread * rng.integers(-2, 3, (200, experts))).astype(np.float32)
    choices, _ = seen(routing, logits + rng.uniform(-1e-4, 1e-4, logits.shape))
    assert rule_of(routing).allows(rng.permuted(choices, axis=1), logits).all()


@pytest.mark.parametrize("choices", [[3, 3], [3, -1], [3, 4], [3, 1]])
def test_a_repeated_missing_or_worse_expert_is_not_allowed(choices):
    logits = np.array([[0, 1, 1.01, 3]] * 2, np.float32)
    assert Rule().allows(np.array([[2, 3], choices], np.int32), logits).tolist() == [True, False]


def test_routers_of_several_shapes_are_stored_in_order():
    rng, names = np.random.default_rng(2), ["8 experts", "8 experts", "biased groups", "8 experts"]
    run = [seen(ROUTINGS[name][1], rng.normal(0, 1, (5, ROUTINGS[name][0]))) for name in names]
    routes = [Route(*each, {"cpu": each}, rule_of(ROUTINGS[name][1])) for each, name in zip(run, names, strict=True)]
    logits = np.eye(5, dtype=np.float32)
    answers = Answers.from_bytes(Answers.record(range(5), logits, {"cpu": logits}, routes).to_bytes())
    assert answers.router_fault("cpu", run) is None
    assert all(np.array_equal(router.choices, own) for router, (own, _) in zip(answers.routers, run, strict=True))
