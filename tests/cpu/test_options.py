"""The options of attention, and the small stages that only some models have, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import assert_close, every_set, feed, lone_step, make_step, open_device, open_runner, run
from qcompile._matrix import interleave
from qcompile._stages import GATE_RUN, AttendStage, CapStage, Edge, GateStage, NormAddStage, ProjectStage, Scaling
from qcompile._targets.cpu import lower
from qcompile_kernels.activation import ClampedSwiglu
from qrun._devices import cpu
from qrun._step import NOT_FINITE
from support.graphs import F32, random_matrix
from support.stages import interpret

LENGTH, HEADS, KV_HEADS, SIZE, LONG_ROPE = 150, 6, 2, 26, 40
POISON = LENGTH  # a token
SEQUENCES = [list(range(LENGTH)), list(range(LONG_ROPE, 0, -1))]
FREQUENCIES = np.geomspace(1, 1e-3, 9, dtype=np.float32)
SINKS = np.array([-200, -1, 0, 2, 5, 40], np.float32)
OPTIONS = {
    "gain": {"gain": 1.3},
    "long": {"long_frequencies": FREQUENCIES / 3},
    "cap": {"cap": 2.5},
    "sinks": {"sinks": SINKS},
    "gated": {"gated": True},
    **{f"window{size}": {"window": size} for size in (1, 5, 16, 70)},
    "everything": {"gain": 0.8, "cap": 3.0, "sinks": SINKS, "gated": True, "window": 37},
}
ACTIVATIONS = {"gelu": "gelu_tanh", "swiglu": ClampedSwiglu(2.5, 1.702)}
CAPS = {"cap0.5": 0.5, "cap30": 30.0, "cap1e6": 1e6}


def attention(rng, gated=False, **options):
    rows = rng.standard_normal((LENGTH + 1, (HEADS * (1 + gated) + 2 * KV_HEADS) * SIZE))
    rows[POISON] = np.nan
    source, shape = feed(rows, "qkv"), (HEADS, KV_HEADS, SIZE, 0.4, FREQUENCIES, None, None, "f32")
    return [source, AttendStage(Edge("logits", HEADS * SIZE), source.output, *shape, gated=gated, **options)]


@pytest.fixture(scope="module")
def models():
    rng = np.random.default_rng(0)
    models = {name: attention(rng, **options) for name, options in OPTIONS.items()}
    source, both = feed(rng.standard_normal((40, 51)) * 3), feed(rng.standard_normal((40, 86)) * 5, "gate_up")
    for name, activation in ACTIVATIONS.items():
        weight = interleave(*(random_matrix(role, 43, 51, F32, rng) for role in ("gate", "up")), GATE_RUN)
        logits = Edge("logits", 43)
        models[f"fused-{name}"] = [source, ProjectStage(logits, source.output, weight, None, "gate", 0, activation)]
        models[f"unfused-{name}"] = [both, GateStage(logits, both.output, activation)]
    scaled = replace(feed(rng.standard_normal((40, 51)), "logits"), scale=0.3)
    scaling = Scaling(rng.standard_normal(51, np.float32), 4.0)
    models["scale-and-norm-add"] = [scaled, source, NormAddStage(scaled.output, source.output, scaling)]
    values = rng.standard_normal((3, 9001)) * np.geomspace(1e-4, 1e3, 9001)
    values[2, -1] = np.inf
    logits = feed(values, "logits")
    return models | {name: [logits, CapStage(logits.output, cap)] for name, cap in CAPS.items()}


@pytest.fixture(scope="module")
def images(models, tmp_path_factory):
    images = rig.make_images(models, tmp_path_factory.mktemp("options"))
    return images | {"long": replace(images["long"], plan=images["long"].plan._replace(long_rope=LONG_ROPE))}


@pytest.fixture(scope="module", params=OPTIONS)
def option(request, models):
    name = request.param
    return name, [interpret(models[name], tokens, name == "long" and len(tokens) > LONG_ROPE) for tokens in SEQUENCES]


@every_set
def test_each_option_of_attention_matches_float64(images, instructions, option):
    name, wanted = option
    for got, want in zip(open_runner(images[name], instructions).logits_batch(SEQUENCES), wanted, strict=True):
        assert_close(got, want)


@every_set
@pytest.mark.parametrize("name", ["long", "window5", "window70", "everything"])
def test_no_option_lets_batching_change_a_bit(images, instructions, name):
    rng = np.random.default_rng(1)
    rig.assert_batching_changes_no_bit(images[name], instructions, [rng.permutation(n).tolist() for n in (150, 70, 3)])


def window_step(tokens, cached, table):
    step = make_step([(tokens, cached, range(13))])
    window = make_step([(tokens, cached, table)])
    return replace(step, window_slots=window.slots, window_page_starts=window.page_starts, window_pages=window.pages)


@every_set
@pytest.mark.parametrize("count", [1, 20])
def test_nothing_before_the_window_is_read(images, instructions, count, monkeypatch):
    """The window of token 125 starts at 89, in the middle of page 5 and of a span."""
    device, table = open_device(images["everything"], instructions), list(range(13))
    _, want = run(device, window_step(range(125 + count), 0, table))
    run(device, window_step([POISON] * 89 + list(range(89, 125)), 0, table))
    monkeypatch.setattr(cpu, "check_indices", lambda *arguments: None)
    unmapped = [2**31 - 1] * 5 + table[5:]
    np.testing.assert_array_equal(run(device, window_step(range(125, 125 + count), 125, unmapped))[1], want[125:])


@every_set
@pytest.mark.parametrize("name", [f"{how}-{name}" for how in ("fused", "unfused") for name in ACTIVATIONS])
def test_activations_match_float64(models, images, instructions, name):
    _, got = run(open_device(images[name], instructions), lone_step(range(40)))
    assert_close(got, interpret(models[name], range(40)))


@every_set
def test_a_scaled_embedding_and_a_normed_update_match_float64(models, images, instructions):
    _, got = run(open_device(images["scale-and-norm-add"], instructions), lone_step(range(40)))
    assert_close(got, interpret(models["scale-and-norm-add"], range(40)))


@every_set
@pytest.mark.parametrize("name", CAPS)
def test_capped_logits_are_accurate_at_every_size_and_hide_no_infinity(models, images, instructions, name):
    sampled, got = run(open_device(images[name], instructions), lone_step(range(3)))
    np.testing.assert_allclose(got[:2], interpret(models[name], range(2)), rtol=2e-6)
    assert (sampled == NOT_FINITE).tolist() == [False, False, True]


def test_a_model_builds_no_kernel_that_it_lacks(models):
    source = lower(models["gain"]).sources[0]
    assert "USES_" not in source.text
    assert not {"delta.h", "experts.h", "route.h"} & {name for name, _ in source.headers}
