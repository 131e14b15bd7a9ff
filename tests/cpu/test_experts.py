"""Routing and experts against float64, from each expert's own matrices."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import every_set, feed, lone_step, matrix, open_device, run
from qcompile import _banks
from qcompile._graph import Affine, Expert, Experts, Routing, Value
from qcompile._stages import Edge, ExpertsStage
from qcompile_kernels.activation import Activation, ClampedSwiglu
from qcompile_kernels.encoding import Encoding
from qrun._plan import REPLAY, REPLAY_ROWS, REPLAYING, Router
from qrun._step import NOT_FINITE
from support.encodings import random_block
from support.stages import activate, route, sigmoid, whole

TOKENS, WIDTH, INNER = 130, 147, 43
TIED = 0  # a token whose logits are all equal
FAULTS = [np.nan, np.inf, -np.inf]  # in the logits of the tokens from TOKENS on
F32, NVFP4 = Encoding.dense("f32"), Encoding("e2m1", 4, 16, "e4m3", "none", 64)


@dataclass
class Case:
    count: int
    routing: Routing
    encoding: Encoding = F32
    others: dict = field(default_factory=dict)  # encodings, by (expert, role)
    activation: Activation = "silu"
    biased: bool = False
    ordered: bool = False
    shared: str | None = None


def spread(count):
    return np.random.default_rng(count).uniform(-0.9, 0.1, count).astype(np.float32)


CASES = {
    "plain": Case(7, Routing(2, "softmax", True)),
    "one": Case(1, Routing(1, "softmax", False)),
    "all": Case(5, Routing(5, "sigmoid", False, 0.5), shared="whole"),
    "many": Case(67, Routing(10, "softmax", True), shared="gated"),
    "best-of-group": Case(21, Routing(4, "softmax", False, 16.0, None, 7, 2, 1)),
    "two-of-group": Case(20, Routing(6, "sigmoid", True, 2.5, spread(20), 4, 2, 2), shared="gated"),
    "biased": Case(6, Routing(3, "softmax", True), activation=ClampedSwiglu(1.0, 1.702), biased=True),
    "quantized": Case(6, Routing(3, "softmax", True), NVFP4),
    "banks": Case(6, Routing(3, "softmax", True), NVFP4, {(2, "gate"): F32, (2, "up"): F32, (4, "down"): F32}),
    "unfused": Case(6, Routing(3, "softmax", True), NVFP4, {(1, "up"): F32}, "gelu_tanh", biased=True),
    "ordered": Case(6, Routing(3, "softmax", True), NVFP4, {(3, "down"): F32}, ordered=True),
}


class Model:
    def __init__(self, case):
        rng, rows = np.random.default_rng(0), TOKENS + len(FAULTS)

        def affine(expert, role, *shape):
            weight = matrix(random_block(rng, case.others.get((expert, role), case.encoding), *shape)[0])
            order = rng.permutation(shape[1]).astype(np.int32) if case.ordered else None
            return Affine(replace(weight, order=order), rng.standard_normal(shape[0], "f") if case.biased else None)

        shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
        experts = tuple(Expert(*(affine(i, role, *shape) for role, shape in shapes.items())) for i in range(case.count))
        self.case, self.experts = case, experts
        self.residual, self.source, self.shared = rng.standard_normal((3, rows, WIDTH), np.float32)
        self.logits = rng.standard_normal((rows, case.count + (case.shared == "gated")), np.float32)
        self.logits[:, 0] += 2  # a popular expert
        self.logits[TIED], self.logits[TOKENS:, case.count - 1] = 0.5, FAULTS
        inputs = {"logits": self.residual, "normed": self.source, "update": self.shared, "routing": self.logits}
        feeds = [feed(values, role) for role, values in inputs.items()]
        output, source, shared, logits = (stage.output for stage in feeds)
        layer = Experts(*(Value(name, WIDTH) for name in "abc"), case.routing, experts, case.activation)
        banks = _banks.first_banks(layer), Edge("inner", INNER), _banks.down_banks(layer)
        options = case.activation, shared if case.shared else None, case.shared == "gated"
        self.stages = [*feeds, ExpertsStage(output, source, logits, case.routing, *banks, *options)]

    def expert(self, index):
        """Its result for every token."""

        def apply(part, x):
            x = x if part.weight.order is None else x[:, part.weight.order]
            x = rig.rounded_to_int8(x, 16) if part.weight.encoding.quantized else x
            return np.einsum("tc,rc->tr", x, whole(part.weight)) + (0 if part.bias is None else part.bias)

        (gate, up, down), source = self.experts[index], self.source[:TOKENS]
        return apply(down, activate(self.case.activation, apply(gate, source), apply(up, source)))

    def routed(self, token):
        return route(self.case.routing, self.logits[token, : self.case.count].astype(np.float64))

    def expected(self, routed):
        results = np.stack([self.expert(index) for index in range(self.case.count)], axis=1)
        mixed = [weights @ results[token, chosen] for token, (chosen, weights) in enumerate(map(routed, range(TOKENS)))]
        share = {None: 0, "whole": 1, "gated": sigmoid(self.logits[:, -1:])}[self.case.shared]
        return (self.residual + share * self.shared)[:TOKENS] + mixed


@pytest.fixture(scope="module")
def models():
    return {name: Model(case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def images(models, tmp_path_factory):
    stages = {name: model.stages for name, model in models.items()}
    stages["two-routers"] = stages["two-of-group"] + stages["plain"]
    return rig.make_images(stages, tmp_path_factory.mktemp("experts"))


@every_set
@pytest.mark.parametrize("name", CASES)
def test_experts_match_float64(models, images, instructions, name):
    _, got = run(open_device(images[name], instructions), lone_step(range(TOKENS)))
    errors = rig.row_errors(got, models[name].expected(models[name].routed))
    # An inner activation within float32's error of a rounding boundary may take either int8.
    assert (errors > 1e-5).sum() <= 2 * CASES[name].encoding.quantized
    assert errors.max() < 1 / 127


@every_set
@pytest.mark.parametrize("name", ["many", "two-of-group", "banks", "ordered"])
def test_results_depend_on_neither_threads_nor_batch(images, instructions, name):
    _, want = run(open_device(images[name], instructions, threads=1), lone_step(range(TOKENS)))
    for threads in (2, 5):
        device = open_device(images[name], instructions, threads)
        for size in (*range(1, 10), 17, 65):
            np.testing.assert_array_equal(run(device, lone_step(range(size, 2 * size)))[1], want[size : 2 * size])


@every_set
@pytest.mark.parametrize("name", ["one", "all", "many", "two-of-group"])
def test_a_fault_in_the_router_reaches_the_output_of_that_token_alone(images, instructions, name):
    device = open_device(images[name], instructions)
    _, want = run(device, lone_step([9]))
    sampled, got = run(device, lone_step([TOKENS, 9, TOKENS + 1, TOKENS + 2]))
    assert np.isnan(got[[0, 2, 3]]).all()
    assert (sampled == NOT_FINITE).tolist() == [True, False, True, True]
    np.testing.assert_array_equal(got[1], want[0])


@every_set
def test_a_replay_imposes_experts_and_records_each_routers_own(models, images, instructions):
    """The second layer starts from fresh inputs, so the output is its alone."""
    image, last = images["two-routers"], models["plain"]
    assert image.plan.routers == (Router(20, 6), Router(7, 2))
    device, step = open_device(image, instructions), lone_step(range(TOKENS))
    _, free = run(device, step)
    table = np.zeros((REPLAY_ROWS, 6 + 6 + 20 + 2 + 2 + 7), np.int32)
    imposed = table[:, 32:34] = np.random.default_rng(0).permuted(np.tile(np.arange(7), (REPLAY_ROWS, 1)), axis=1)[
        :, :2
    ]
    device.write(REPLAY, table)
    device.write(REPLAYING, np.ones(1, np.int32))
    run(device, lone_step(range(5, 9), first_position=70))
    moved = device.read(REPLAY, table.size).reshape(table.shape)
    np.testing.assert_array_equal(moved[70:74, 36:].view(np.float32), last.logits[5:9])
    _, got = run(device, step)

    def routed(token):
        if token >= REPLAY_ROWS:
            return last.routed(token)
        odds = np.exp(last.logits[token, imposed[token]].astype(np.float64))
        return imposed[token], odds / odds.sum()

    rig.assert_close(got, last.expected(routed))
    records = np.split(device.read(REPLAY, table.size).reshape(table.shape), [32], axis=1)
    for model, record in zip((models["two-of-group"], last), records, strict=True):
        _, own, logits = np.split(record, [model.case.routing.chosen, 2 * model.case.routing.chosen], axis=1)
        assert own.tolist() == [model.routed(token)[0] for token in range(REPLAY_ROWS)]
        np.testing.assert_array_equal(logits.view(np.float32), model.logits[:REPLAY_ROWS, : model.case.count])
    device.write(REPLAYING, np.zeros(1, np.int32))
    np.testing.assert_array_equal(run(device, step)[1], free)
