"""Windows, caps, sinks, gates and ropes, through a stage's own launches, against float64."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

import qrun
from qcompile import CompileError, _checkpoint, _pipeline
from qcompile._dtypes import resolve
from qcompile._progress import Progress
from qcompile._reference import evaluate
from qcompile._stages import AttendStage, Edge, Scaling
from support import checkpoints, stages
from support.graphs import FAMILIES, attention
from support.marks import slow
from support.paged_layer import PagedLayer, lower

LENGTHS = (420, 70, 20)
# Queries, keys, values, softmax weights and the result are each rounded once.
TOLERANCE = {"f16": 4 * 2**-11, "bf16": 4 * 2**-8}


def make_stage(heads, kv_heads, size, pairs, dtype="f16", normed=False, gated=False, **options):
    frequencies = (100.0 ** (-np.arange(pairs) / pairs)).astype(np.float32)
    output = Edge("attended", heads * size, dtype)
    source = Edge("mixed", (heads + 2 * kv_heads + gated * heads) * size)
    norm = Scaling(np.linspace(0.5, 1.2, size, dtype=np.float32), 1e-6) if normed else None
    sizes = heads, kv_heads, size
    return AttendStage(output, source, *sizes, size**-0.5, frequencies, norm, norm, dtype, gated=gated, **options)


def sinks(heads):
    return np.linspace(-1, 6, heads, dtype=np.float32)


STAGES = {
    "wide-gated": make_stage(8, 1, 256, 32, normed=True, gated=True),
    "wide-all": make_stage(4, 2, 200, 100, "bf16", gated=True, window=70, cap=1.5, sinks=sinks(4)),
    "gated": make_stage(2, 1, 128, 16, "bf16", gated=True),
    "narrow-window": make_stage(10, 1, 64, 32, window=9, sinks=sinks(10)),
    "odd": make_stage(3, 3, 37, 9),
    "long-rope": make_stage(2, 2, 96, 36, gain=1.2, long_frequencies=np.geomspace(0.3, 1e-3, 36), window=256, cap=50),
}


@pytest.fixture(scope="module")
def rig(make_rig, card):
    return make_rig([kernel for stage in STAGES.values() for kernel in lower(stage, card).kernels.values()])


@pytest.fixture(scope="module")
def check(rig):
    @cache
    def filled(name):
        stage = STAGES[name]
        long = [0] if stage.long_frequencies is not None else []
        layer = PagedLayer(rig, stage, LENGTHS, long)
        layer.fill()
        return layer, [stages.attend(stage, x.astype(float), i in long) for i, x in enumerate(layer.sources)]

    def check(name, pieces):
        layer, wanted = filled(name)
        assert layer.errors(pieces, wanted, layer.stage.heads).max() < TOLERANCE[layer.stage.cache_dtype]

    return check


@pytest.mark.parametrize("name", [name for name in STAGES if name != "odd"])
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([(0, 419, 420)], id="one"),
        pytest.param([(0, 326, 329), (1, 69, 70), (2, 0, 2)], id="split"),
        pytest.param([(0, 382, 385), *[(2, 0, 16)] * 4], id="unsplit"),
    ],
)
def test_decode(check, name, pieces):
    check(name, pieces)


@pytest.mark.cards("sm75")
@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("wide-all", [(0, 120, 200)]),  # the last queries see nothing of the first page
        ("narrow-window", [(0, 100, 130), (1, 0, 70)]),
        ("gated", [(0, 384, 420), (1, 0, 64)]),  # round the ring, and an odd page at the end
        ("long-rope", [(1, 63, 65), (0, 263, 420), (2, 0, 20)]),  # whole pages lie between the masked ones
        ("odd", [(1, 3, 70)]),
    ],
)
def test_prefill(check, name, pieces):
    check(name, pieces)


def test_more_than_32_splits_are_merged(rig):
    layer = PagedLayer(rig, STAGES["wide-gated"], [2200])
    layer.fill()
    source, stage = layer.sources[0].astype(np.float64), layer.stage
    heads = source.reshape(2200, -1, 256)
    normed = stages.rms_norm(heads[:, :9], stage.key_scaling.weight, 1e-6)
    turned = (normed[..., :32] + 1j * normed[..., 32:64]) * stages.turns(2200, stage.frequencies, 1)
    normed = np.concatenate([turned.real, turned.imag, normed[..., 64:]], 2)
    weights = np.exp(normed[-1, :8] @ normed[:, 8].T * stage.scale)
    want = weights @ heads[:, 9] / weights.sum(1, keepdims=True) * stages.sigmoid(heads[-1, 10:])
    assert layer.errors([(0, 2199, 2200)], [np.broadcast_to(want, (2200, 8, 256))], 8).max() < TOLERANCE["f16"]


def test_a_sink_far_above_the_scores_gives_zero(rig):
    layer = PagedLayer(rig, replace(STAGES["narrow-window"], sinks=np.full(10, 1e3, np.float32)), [20])
    assert not layer.step([(0, 0, 19)]).any() and not layer.step([(0, 19, 20)]).any()


def test_heads_past_the_limit_are_refused():
    with pytest.raises(CompileError, match=r"size 320 are too large for sm90.*--target cpu"):
        lower(make_stage(2, 1, 320, 8))


@slow
def test_a_model_with_gemmas_and_phis_options_matches_the_reference(drivers, tmp_path):
    mixer = partial(attention, norms=True, window=21, cap=1.5, turned=24, gain=1.2, long=True)
    graph = FAMILIES["gemma"](mixers=[mixer], layers=1, long_rope=90)
    tokens = np.random.default_rng(0).integers(300, size=120).tolist()
    checkpoint = replace(_checkpoint.load(checkpoints.safetensors(tmp_path / "model").path), graph=graph)
    artifact = _pipeline.compile_checkpoint(checkpoint, _pipeline.Options(("sm90",), tmp_path / "out"), Progress()).path
    with qrun.load(artifact, device="cuda", max_num_seqs=4) as engine:
        results = [engine.logits(tokens, step=[86, 12, 1, 1, 20]), *engine.logits_batch([tokens[:5], tokens[:30]])]
    for got in results:
        reference = evaluate(graph, tokens[: len(got)], [resolve(graph, "sm90").rounding])
        (rounded,) = reference.rounded.values()
        limit = 3 * checkpoints.relative_errors(rounded, reference.logits).max()  # what f16 between stages does alone
        assert checkpoints.relative_errors(got, reference.logits).max() < limit
