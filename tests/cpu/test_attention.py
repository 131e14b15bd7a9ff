"""Head norms, rope, the paged cache and attention against float64."""

from typing import NamedTuple

import numpy as np
import pytest

from cpu.rig import every_set, feed, make_images, make_step, narrow, open_device, run
from qcompile._stages import AttendStage, Edge, Scaling
from qcompile_kernels.encoding import widen
from qrun._step import NOT_FINITE

LENGTH = 150  # over two spans of keys
POISON, HUGE = LENGTH, LENGTH + 1  # tokens


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    turned: int
    dtype: str
    normed: bool


SHAPES = [
    Shape(9, 3, 64, 32, "f16", False),
    Shape(7, 7, 22, 11, "bf16", True),
    Shape(7, 1, 80, 20, "f32", True),
    Shape(8, 2, 128, 64, "f32", False),
]


def model(shape):
    rng = np.random.default_rng(0)
    qkv = rng.standard_normal((LENGTH + 2, (shape.heads + 2 * shape.kv_heads) * shape.size), np.float32)
    qkv[POISON] = np.nan
    qkv[HUGE, shape.heads * shape.size] = -1e6
    frequencies = (10000.0 ** -np.linspace(0, 1, shape.turned)).astype(np.float32)
    scalings = [Scaling(rng.uniform(0.5, 1.5, shape.size).astype(np.float32), e) for e in (0.1, 0.3)]
    source, output = feed(qkv, "qkv"), Edge("logits", shape.heads * shape.size)
    scalings = scalings if shape.normed else [None, None]
    stage = AttendStage(output, source.output, *shape[:3], 2 * shape.size**-0.5, frequencies, *scalings, shape.dtype)
    return [source, stage], qkv


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return make_images({str(shape): model(shape)[0] for shape in SHAPES}, tmp_path_factory.mktemp("attention"))


@pytest.fixture(scope="module", params=SHAPES, ids=lambda shape: "-".join(map(str, shape)))
def case(request, images):
    (_, stage), qkv = model(request.param)
    return images[str(request.param)], stage, qkv


def attend(stage, qkv, first_position=0):
    def prepare(heads, scaling):
        if scaling:
            heads = heads / np.sqrt((heads**2).mean(axis=2, keepdims=True) + scaling.epsilon) * scaling.weight
        half = len(stage.frequencies)
        angles = (np.arange(len(heads)) + first_position)[:, None, None] * stage.frequencies.astype(np.float64)
        turned = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * half :]], axis=2)

    def cached(heads):
        stored = widen(narrow(heads, stage.cache_dtype), stage.cache_dtype)
        return stored.astype(np.float64).repeat(stage.heads // stage.kv_heads, axis=1)

    heads = qkv.astype(np.float64).reshape(len(qkv), -1, stage.head_size)
    queries, keys, values = np.split(heads, [stage.heads, stage.heads + stage.kv_heads], axis=1)
    queries, keys = prepare(queries, stage.query_scaling), cached(prepare(keys, stage.key_scaling))
    odds = np.tril(np.exp(np.einsum("qhd,khd->hqk", queries, keys) * stage.scale))
    return np.einsum("hqk,khd->qhd", odds / odds.sum(axis=2, keepdims=True), cached(values)).reshape(len(qkv), -1)


def scattered_tables(seed, sequences):
    return np.random.default_rng(seed).permutation(10 * sequences).reshape(sequences, 10).tolist()


@every_set
@pytest.mark.parametrize("first_position", [0, 1_000_000])
def test_attention_matches_float64(case, instructions, first_position):
    image, stage, qkv = case
    step = make_step([(range(LENGTH), 0, scattered_tables(0, 2)[0])], first_position=first_position)
    errors = np.abs(run(open_device(image, instructions), step)[1] - attend(stage, qkv[:LENGTH], first_position))
    # A key within float32's error of a rounding boundary may be cached as either neighbour.
    assert errors.max() < {"f32": 2e-5, "f16": 2e-3, "bf16": 2e-2}[stage.cache_dtype]
    assert np.median(errors) < 1e-6


@every_set
def test_any_chunking_among_any_neighbours_gives_the_same_bits(case, instructions):
    image, rng = case[0], np.random.default_rng(1)
    sequences, tables = [rng.permutation(LENGTH)[:length] for length in (LENGTH, 70, 33)], scattered_tables(1, 3)
    lone = open_device(image, instructions, threads=1)
    wanted = [run(lone, make_step([(tokens, 0, range(10))]))[1] for tokens in sequences]
    for threads, largest in ((1, 1), (2, 5), (5, 60)):
        device, done = open_device(image, instructions, threads), [0, 0, 0]
        while live := [i for i in rng.permutation(3) if done[i] < len(sequences[i])]:
            chunks = [slice(done[i], done[i] + rng.integers(1, largest + 1)) for i in live]
            step = make_step([(sequences[i][c], done[i], tables[i]) for i, c in zip(live, chunks, strict=True)])
            want = np.concatenate([wanted[i][c] for i, c in zip(live, chunks, strict=True)])
            np.testing.assert_array_equal(run(device, step)[1], want)
            for i, chunk in zip(live, chunks, strict=True):
                done[i] = chunk.stop


@every_set
def test_what_an_earlier_sequence_left_in_a_page_is_not_seen(case, instructions):
    device, clean = open_device(case[0], instructions), make_step([(range(21), 0, [1, 0])])
    _, want = run(device, clean)
    sampled, _ = run(device, make_step([([POISON] * 32, 0, [0, 1])]))
    assert (sampled == NOT_FINITE).all()
    np.testing.assert_array_equal(run(device, clean)[1], want)


@every_set
def test_a_key_that_overflows_the_cache_is_reported(case, instructions):
    image, stage, _ = case
    sampled, _ = run(open_device(image, instructions), make_step([([HUGE, *range(20)], 0, [0, 1])]))
    assert (sampled == NOT_FINITE).tolist() == [stage.cache_dtype == "f16"] * 21
