"""Sequences long enough that their keys make several streams, which decode spreads over the threads."""

import numpy as np
import pytest

from cpu import rig
from cpu.rig import assert_close, every_set, feed, open_runner
from qcompile._graph import Latent
from qcompile._stages import AttendStage, Edge, LatentStage
from support.graphs import F16, random_matrix
from support.stages import rms_norm, whole

VOCABULARY, SIZE, HEADS, CONTEXT = 90, 6, 16, 2700
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT).tolist()
STILL = np.zeros(1, np.float32)  # a rope that turns nothing
SINKS = np.linspace(-3, 9, HEADS, dtype=np.float32)
# With 8 key heads there are 8 streams, so the first gets a second segment at 2048 keys.
OPTIONS = {"plain": {}, "window": {"window": 600, "sinks": SINKS}}
NAMES = [*OPTIONS, "latent"]


@pytest.fixture(scope="module")
def models():
    rng, logits = np.random.default_rng(1), Edge("logits", HEADS * SIZE)
    source = feed(rng.standard_normal((VOCABULARY, 2 * HEADS * SIZE)), "qkv")
    shape = (HEADS, HEADS // 2, SIZE, 0.7, STILL, None, None, "f32")
    models = {name: [source, AttendStage(logits, source.output, *shape, **each)] for name, each in OPTIONS.items()}
    source = feed(rng.standard_normal((VOCABULARY, 2 * 7 + 11 + 2)), "qkv")
    key_up, value_up = random_matrix("key_up", 2 * 11, 5, F16, rng), random_matrix("value_up", 96, 11, F16, rng)
    latent = Latent(2, np.ones(11, np.float32), 0.1, key_up, value_up, STILL, 1.0, 0.5)
    return models | {"latent": [source, LatentStage(logits, source.output, latent, "f32")]}


@pytest.fixture(scope="module")
def images(models, tmp_path_factory):
    return rig.make_images(models, tmp_path_factory.mktemp("long"))


def heads_of(table, stage):
    """Each token's queries, keys and values, as [token, head, element], and the scale of their scores."""
    rows = whole(table)[TOKENS]
    if isinstance(stage, AttendStage):
        queries, keys, values = np.split(rows.reshape(CONTEXT, -1, SIZE), [HEADS, HEADS * 3 // 2], axis=1)
        return queries, keys.repeat(2, axis=1), values.repeat(2, axis=1), stage.scale
    latent, (queries, compressed, turned) = stage.latent, np.split(rows, [14, 25], axis=1)
    normed = rms_norm(compressed, latent.norm, latent.epsilon)
    plain = np.einsum("hrp,tr->thp", whole(latent.key_up).reshape(2, 11, 5), normed)
    values = np.einsum("hvr,tr->thv", whole(latent.value_up).reshape(2, -1, 11), normed)
    keys = np.concatenate([plain, turned[:, None].repeat(2, axis=1)], axis=2)
    return queries.reshape(CONTEXT, 2, 7), keys, values, latent.scale


@every_set
@pytest.mark.parametrize("name", NAMES)
def test_decode_matches_float64_and_has_the_bits_of_prefill(models, images, instructions, name):
    prefilled = open_runner(images[name], instructions, threads=1, context=CONTEXT).logits(TOKENS)
    chunks = [250, *[1] * 20, 240, 1, 1, 1, 330, *[1] * 20, 1183, 1, 1, 1, 1, 600, *[1] * 9, 2, 9, 4, 16, 8]
    decoded, short = open_runner(images[name], instructions, 3, CONTEXT).logits_batch([TOKENS, TOKENS[:860]], chunks)
    np.testing.assert_array_equal(decoded, prefilled)
    np.testing.assert_array_equal(short, prefilled[:860])

    source, stage = models[name]
    queries, keys, values, scale = heads_of(source.table, stage)
    for token in (255, 256, 512, 855, 2047, 2048, CONTEXT - 1):
        seen = slice(max(token - 599, 0) if name == "window" else 0, token + 1)
        odds = np.exp(np.einsum("hd,khd->hk", queries[token], keys[seen]) * scale)
        totals = odds.sum(axis=1) + (np.exp(SINKS) if name == "window" else 0)
        want = np.einsum("hk,khd->hd", odds, values[seen]) / totals[:, None]
        assert_close(decoded[token, None], want.reshape(1, -1), token)
