"""Latent attention's launches against float64."""

import numpy as np
import pytest

from qcompile import CompileError, _matrix
from qcompile._graph import Latent
from qcompile._stages import Edge, LatentStage
from qcompile_kernels.encoding import Encoding
from support import stages
from support.graphs import random_matrix
from support.paged_layer import PagedLayer, lower, on_card

LENGTHS = (300, 70, 20)
# Queries before and after key_up, the cache, softmax weights, their sum and the result are each rounded once.
TOLERANCE = {"f16": 5 * 2**-11, "bf16": 5 * 2**-8}


def make_stage(heads, rank, plain, turned, value_size, dtype="f16", output_dtype="f16"):
    rng, encoding = np.random.default_rng(rank), Encoding.dense(dtype)
    key_up = random_matrix("key_up", heads * rank, plain, encoding, rng, (plain / rank) ** 0.5)
    value_up = random_matrix("value_up", heads * value_size, rank, encoding, rng)
    frequencies = np.geomspace(1, 1e-3, turned // 2, dtype=np.float32)
    norm, scale = rng.uniform(0.5, 1.5, rank).astype(np.float32), (plain + turned) ** -0.5
    latent = Latent(heads, norm, 0.25, key_up, value_up, frequencies, 1.1, scale)
    source = Edge("mixed", heads * (plain + turned) + rank + turned)
    return LatentStage(Edge("attended", heads * value_size, output_dtype), source, latent, dtype)


STAGES = {
    "real": make_stage(2, 512, 128, 64, 128),
    "odd": make_stage(3, 75, 70, 6, 67, "bf16", "bf16"),
    "many-heads": make_stage(125, 24, 16, 8, 10, "f16", "bf16"),
}


@pytest.fixture(scope="module")
def rig(make_rig, card):
    return make_rig([kernel for stage in STAGES.values() for kernel in lower(stage, card).kernels.values()])


@pytest.fixture(scope="module")
def check(rig):
    filled = {}

    def check(name, pieces, lengths=LENGTHS):
        stage = on_card(STAGES[name], rig.card)
        if (name, lengths) not in filled:
            layer = PagedLayer(rig, stage, lengths)
            layer.fill()
            filled[name, lengths] = layer, [stages.attend_latent(stage.latent, x.astype(float)) for x in layer.sources]
        layer, wanted = filled[name, lengths]
        assert layer.errors(pieces, wanted, stage.latent.heads).max() < TOLERANCE[stage.output.dtype]

    return check


@pytest.mark.parametrize("name", ["real", "odd"])
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([(0, 299, 300)], id="one"),
        pytest.param([(0, 255, 258), (1, 69, 70), (2, 0, 6)], id="split"),
    ],
)
def test_decode(check, name, pieces):
    check(name, pieces)


def test_prefill(check):
    check("real", [(0, 50, 182)])
    check("odd", [(1, 63, 65), (1, 40, 70), (2, 0, 20)])


@pytest.mark.cards("sm75")
def test_a_step_of_long_and_short_sequences(check):
    """On other cards than Hopper, decode's kernels take them all."""
    check("odd", [(1, 63, 65), (2, 0, 20)])


def test_blocks_that_take_several_pages(check):
    """With this many tokens, each has two splits."""
    check("odd", [(0, 297, 300), *[(2, 0, 15)] * 6])
    check("real", [(0, 299, 300), *[(2, 0, 1)] * 132])


@pytest.mark.cards("sm75")
@pytest.mark.parametrize("pieces", [[(0, 128, 130)], [(0, 129, 130), (0, 0, 16)]], ids=["split", "unsplit"])
def test_heads_span_several_blocks(check, pieces):
    check("many-heads", pieces, (130,))


def test_matrices_are_packed_in_pieces_of_whole_heads(rig, monkeypatch):
    whole = PagedLayer(rig, STAGES["odd"], [1]).weights
    monkeypatch.setattr(_matrix, "BLOCK_WEIGHTS", 2 * 75 * 70 + 100)
    layer = PagedLayer(rig, STAGES["odd"], [1])
    assert (
        len(layer.program.weights.packed["key_up.bf16" if layer.stage.cache_dtype == "bf16" else "key_up"].pieces) == 2
    )
    assert all(np.array_equal(layer.weights[name], whole[name]) for name in whole)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((513, 16, 16), "Latents of size 513"), ((16, 520, 16), "Unturned.* 520"), ((16, 16, 66), "Turned.* 66")],
)
def test_sizes_past_the_limits_are_refused(sizes, message):
    with pytest.raises(CompileError, match=f"{message} are too large.*sm90.*--target cpu"):
        lower(make_stage(2, *sizes, 16))
