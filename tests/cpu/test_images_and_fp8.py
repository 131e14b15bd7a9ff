"""Attention over images' tokens, and with an E4M3 cache, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from cpu import rig
from cpu.rig import assert_close, every_set, feed, make_step, open_device, open_runner, run
from qcompile._graph import Latent
from qcompile._stages import AttendStage, Edge, LatentStage, Scaling
from qrun._step import NOT_FINITE
from support.attention_oracle import attend, cached, hard_roundings, lay_out
from support.graphs import F16, random_matrix

LENGTH, HEADS, KV_HEADS, SIZE = 320, 6, 2, 26
TOKENS = np.random.default_rng(0).integers(40, size=LENGTH).tolist()
BAD_KEY, BAD_VALUE, INFINITE = range(40, 43)  # tokens
FREQUENCIES = np.geomspace(1, 1e-2, 9, dtype=np.float32)
AXES = np.arange(9, dtype=np.int32) % 3
SCALES = (0.007, 0.3)  # some keys saturate, and some values are subnormal
NORM = Scaling(np.linspace(0.5, 1.5, SIZE, dtype=np.float32), 0.1)
OTHERS = {"gain": 0.8, "cap": 3.0, "sinks": np.linspace(-3, 5, HEADS, dtype="f"), "gated": True, "key_scaling": NORM}
WITH_IMAGES = {
    "axes": {"axes": AXES},
    "mutual": {"mutual": True},
    "window": {"mutual": True, "window": 20},
    "all": {"axes": AXES, "mutual": True, "window": 280, "fp8_scales": SCALES, **OTHERS},
}
WITH_FP8 = ["fp8", "all", "f16", "bf16", "latent"]
LAYOUT = lay_out(3, (2, 2), 1, (9, 8), (1, 3), 217, (2, 3), 14)


def attention(dtype="f32", heads=HEADS, gated=False, **options):
    rows = np.random.default_rng(0).standard_normal((43, (heads * (1 + gated) + 2 * KV_HEADS) * SIZE), "f")
    rows[BAD_KEY, heads * SIZE + 21], rows[BAD_VALUE, (heads + KV_HEADS) * SIZE + 5] = np.nan, -np.nan
    rows[INFINITE, (heads + KV_HEADS) * SIZE + 5] = -np.inf
    source, shape = feed(rows, "qkv"), (heads, KV_HEADS, SIZE, 0.4, FREQUENCIES, None, None, dtype)
    return source, replace(AttendStage(Edge("logits", heads * SIZE), source.output, *shape), gated=gated, **options)


def latent():
    rng, heads, rank, plain, turned = np.random.default_rng(0), 5, 43, 19, 6
    rows = rng.standard_normal((43, heads * (plain + turned) + rank + turned), "f")
    rows[BAD_KEY, -1], rows[BAD_VALUE, -9], rows[INFINITE, -2] = np.nan, np.nan, np.inf
    ups = random_matrix("key_up", heads * rank, plain, F16, rng), random_matrix("value_up", heads * 9, rank, F16, rng)
    source, rule = feed(rows, "qkv"), Latent(heads, np.ones(rank, "f"), 0.2, *ups, FREQUENCIES[:3], 1.2, 0.2)
    return source, LatentStage(Edge("logits", heads * 9), source.output, rule, "bf16", 0.007)


def roundings(dtype, heads):
    """With a window of one token, the result is that token's value."""
    values = np.resize(hard_roundings(), (32, KV_HEADS * SIZE))
    source = feed(np.pad(values, ((0, 0), ((heads + KV_HEADS) * SIZE, 0))), "qkv")
    return source, replace(attention(dtype, heads, window=1, fp8_scales=(1.0, 1.0))[1], source=source.output)


@pytest.fixture(scope="module")
def models():
    models = {name: attention(**options) for name, options in WITH_IMAGES.items()}
    models |= {"fp8": attention(fp8_scales=SCALES), "latent": latent()}
    for dtype in ("f16", "bf16"):
        models |= {dtype: attention(dtype, 2, fp8_scales=SCALES), f"round-{dtype}": roundings(dtype, 2)}
    return models | {"round-f32": roundings("f32", HEADS)}


@pytest.fixture(scope="module")
def images(models, tmp_path_factory):
    return rig.make_images(models, tmp_path_factory.mktemp("fp8"))


def rows_of(source):
    return source.table.read(0, source.table.rows).weights()


def step_of(tokens, cached=0):
    step = make_step([(tokens, cached, range(19, -1, -1))])
    return replace(step, window_slots=step.slots, window_page_starts=step.page_starts, window_pages=step.pages)


def image_step(start, stop):
    positions, images, sights = (each[start:stop] for each in LAYOUT)
    step = replace(step_of(TOKENS[start:stop], start), positions=positions[:, 0])
    if (images < 0).all():
        return step
    splices = np.where(images < 0, -1, np.cumsum(images >= 0) - 1).astype(np.int32)
    spliced = np.zeros((splices.max() + 1, 1), np.float32)
    return replace(step, spliced=spliced, splices=splices, places=positions[:, 1:].ravel(), sights=sights)


@every_set
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_images_match_float64_however_the_steps_fall(models, images, instructions, name):
    """Steps of text follow steps with images, whose inputs are still there."""
    (source, stage), results = models[name], []
    for stops in ([LENGTH], [2, 7, 8, 83, 85, 299, 307, 308, LENGTH]):
        device = open_device(images[name], instructions, tokens=LENGTH, context=LENGTH)
        results.append([run(device, image_step(*span))[1] for span in zip([0, *stops], stops, strict=False)])
    assert_close(results[0][0], attend(stage, rows_of(source)[TOKENS], LAYOUT))
    np.testing.assert_array_equal(np.concatenate(results[1]), results[0][0])


@every_set
@pytest.mark.parametrize("name", WITH_FP8)
def test_an_fp8_cache_matches_float64_in_prefill_and_decode(models, images, instructions, name):
    source, stage = models[name]
    prefilled = open_runner(images[name], instructions, context=LENGTH).logits(TOKENS)
    assert_close(prefilled, attend(stage, rows_of(source)[TOKENS]))
    chunks = [1, 1, 2, 70, 1, 200, 1, 1, 9, 4, 2, 16, 1]
    (decoded,) = open_runner(images[name], instructions, 3, LENGTH).logits_batch([TOKENS], chunks)
    np.testing.assert_array_equal(decoded, prefilled)


@every_set
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_every_code_is_written_and_read_as_torch_has_it(models, images, instructions, dtype):
    (source, stage), device = models[f"round-{dtype}"], open_device(images[f"round-{dtype}"], instructions, context=320)
    want = cached(rows_of(source)[:, -KV_HEADS * SIZE :], 1.0)
    assert len(np.unique(want)) == 253  # all but the two NaNs and the second zero
    want = want.reshape(32, KV_HEADS, SIZE).repeat(stage.heads // KV_HEADS, axis=1).reshape(32, -1)
    np.testing.assert_array_equal(run(device, step_of(range(32)))[1], want)
    np.testing.assert_array_equal([run(device, step_of([token], token))[1][0] for token in range(32)], want)


@every_set
@pytest.mark.parametrize("name", ["f16", "bf16", "fp8", "latent"])
@pytest.mark.parametrize("fault", [BAD_KEY, BAD_VALUE, INFINITE])
def test_an_fp8_cache_hides_no_fault_and_leaves_none_behind(images, instructions, name, fault):
    device = open_device(images[name], instructions, context=LENGTH)
    want = [run(device, step)[1] for step in (step_of(range(5)), step_of([5], 5))]
    for step in (step_of([*range(9), fault]), step_of([1], 10), step_of([1, 2, 3], 11)):
        assert run(device, step)[0][-1] == NOT_FINITE
    for step, logits in zip((step_of(range(5)), step_of([5], 5)), want, strict=True):
        np.testing.assert_array_equal(run(device, step)[1], logits)


def test_an_fp8_page_has_a_byte_for_each_element(images):
    assert images["f16"].plan.caches["kv"][1:3] == ((16 * KV_HEADS * 2 * 32,), "e4m3")
    assert images["latent"].plan.caches["kv"][1:3] == ((16 * (48 + 16),), "e4m3")
