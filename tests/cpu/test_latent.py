"""Latent attention against float64."""

from dataclasses import replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import assert_close, every_set, feed, make_step, open_device, run
from qcompile import CompileError
from qcompile._graph import Latent
from qcompile._stages import Edge, LatentStage
from qcompile._targets.cpu import lower
from qrun._step import NOT_FINITE
from support.graphs import F16, random_matrix
from support.stages import interpret

LENGTH = 150
POISON = LENGTH  # a token
# heads, rank, plain, turned, value size, cache type
SHAPES = {"odd": (5, 43, 19, 6, 37, "f32"), "round": (4, 64, 32, 16, 64, "bf16")}


def model(heads, rank, plain, turned, value_size, dtype):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((LENGTH + 1, heads * (plain + turned) + rank + turned))
    rows[POISON] = np.nan
    key_up = random_matrix("key_up", heads * rank, plain, F16, rng)
    value_up = random_matrix("value_up", heads * value_size, rank, F16, rng)
    norm, frequencies = rng.uniform(0.5, 1.5, rank).astype(np.float32), np.geomspace(1, 1e-3, turned // 2, dtype="f")
    source, latent = feed(rows, "qkv"), Latent(heads, norm, 0.2, key_up, value_up, frequencies, 1.2, 0.2)
    return [source, LatentStage(Edge("logits", heads * value_size), source.output, latent, dtype)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return rig.make_images({name: model(*shape) for name, shape in SHAPES.items()}, tmp_path_factory.mktemp("latent"))


@every_set
@pytest.mark.parametrize("name", SHAPES)
def test_latent_attention_matches_float64(images, instructions, name):
    step = make_step([(range(LENGTH), 0, np.random.default_rng(0).permutation(20)[:10])])
    got, want = run(open_device(images[name], instructions), step)[1], interpret(model(*SHAPES[name]), range(LENGTH))
    if SHAPES[name][-1] == "f32":
        assert_close(got, want)
    else:
        assert rig.row_errors(got, want).max() < 4 * 2**-8  # a few roundings of bf16


@every_set
@pytest.mark.parametrize("name", SHAPES)
def test_batching_changes_no_bit(images, instructions, name):
    rng = np.random.default_rng(1)
    rig.assert_batching_changes_no_bit(images[name], instructions, [rng.permutation(n).tolist() for n in (150, 70, 3)])


@every_set
def test_what_an_earlier_sequence_left_in_a_page_is_not_seen(images, instructions):
    device, clean = open_device(images["odd"], instructions), make_step([(range(21), 0, [1, 0])])
    _, want = run(device, clean)
    assert (run(device, make_step([([POISON] * 32, 0, [0, 1])]))[0] == NOT_FINITE).all()
    np.testing.assert_array_equal(run(device, clean)[1], want)


def test_only_the_latent_and_the_turned_key_are_cached(images):
    assert images["round"].plan.caches["kv"].page_bytes == (16 * (64 + 16) * 2,)


def test_a_latent_too_large_for_the_stack_is_refused():
    source, stage = model(*SHAPES["round"])
    with pytest.raises(CompileError, match="up to 2048 in all, not 4112"):
        lower([source, replace(stage, latent=replace(stage.latent, norm=np.ones(4096, np.float32)))])
