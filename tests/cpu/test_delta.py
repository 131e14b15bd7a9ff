"""Gated DeltaNet against float64."""

from dataclasses import replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import assert_close, every_set, feed, make_step, open_device, open_runner, run
from qcompile import CompileError
from qcompile._graph import DeltaRule
from qcompile._stages import DeltaStage, Edge
from qcompile._targets.cpu import lower
from qrun._speculation.rehearsal import logits_past_wrong_guesses
from qrun._step import NOT_FINITE
from support.stages import interpret

LENGTH = 80
POISON = LENGTH  # a token
# key heads, key size, value heads, value size, taps, tiled
SHAPES = {
    "real": (1, 128, 2, 128, 4, False),
    "odd": (3, 21, 6, 75, 3, False),
    "tiled": (2, 7, 18, 5, 6, True),
    "one-tap": (2, 16, 2, 48, 1, False),
}


def model(key_heads, key_size, value_heads, value_size, taps, tiled):
    rng, width = np.random.default_rng(0), value_heads * value_size
    channels = 2 * key_heads * key_size + width
    rows = rng.standard_normal((LENGTH + 1, channels + width + 2 * value_heads))
    rows[:, -2 * value_heads :] *= 3
    rows[[10, 20], -1], rows[POISON] = (-200, 200), np.nan  # a state that is kept whole, and one that is dropped
    convolution, bias, norm = (rng.standard_normal(n, np.float32) for n in ((channels, taps), value_heads, value_size))
    rates = np.geomspace(0.01, 2, value_heads, dtype=np.float32)
    source, rule = feed(rows, "mixed"), DeltaRule(key_heads, key_size, convolution, rates, bias, norm, 1e-3, tiled)
    return [source, DeltaStage(Edge("logits", width), source.output, rule)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return rig.make_images({name: model(*shape) for name, shape in SHAPES.items()}, tmp_path_factory.mktemp("delta"))


@every_set
@pytest.mark.parametrize("name", SHAPES)
def test_the_delta_rule_matches_float64(images, instructions, name):
    got = open_runner(images[name], instructions).logits(list(range(LENGTH)))
    assert_close(got, interpret(model(*SHAPES[name]), range(LENGTH)))


@every_set
@pytest.mark.parametrize("name", SHAPES)
def test_batching_changes_no_bit(images, instructions, name):
    rng = np.random.default_rng(1)
    rig.assert_batching_changes_no_bit(images[name], instructions, [rng.permutation(n).tolist() for n in (80, 33, 2)])


@every_set
@pytest.mark.parametrize("name", ["odd", "tiled"])
def test_a_state_follows_its_seat_and_a_new_sequence_ignores_it(images, instructions, name):
    device = open_device(images[name], instructions)

    def seated(*pieces):
        step = make_step([(tokens, cached, [0, 1]) for _, tokens, cached in pieces])
        return run(device, replace(step, seats=np.array([seat for seat, _, _ in pieces], np.int32)))

    _, want = seated((0, range(20), 0))
    assert (seated(*((seat, [POISON] * 9, 0) for seat in range(8)))[0] == NOT_FINITE).all()
    first = seated((5, [0], 0), (4, [POISON], 9))[1][:1]
    rest = seated((6, [POISON] * 3, 9), (5, range(1, 20), 1))[1][3:]
    np.testing.assert_array_equal(np.concatenate([first, rest]), want)


@every_set
@pytest.mark.parametrize("name", SHAPES)
def test_going_on_from_before_a_wrong_guess_changes_no_bit(images, instructions, name):
    runner, tokens = open_runner(images[name], instructions), list(range(LENGTH))
    got = logits_past_wrong_guesses(runner.device, runner.cache, runner.limits, tokens)
    np.testing.assert_array_equal(got, runner.logits(tokens))


def test_an_absurd_convolution_is_refused():
    with pytest.raises(CompileError, match="up to 64 taps, not 65"):
        lower(model(1, 4, 1, 4, 65, False))
