"""Attention over images' tokens, with an E4M3 cache, and for pairs of tokens, against float64."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from cuda import test_attention_options as options
from cuda import test_latent as latent
from cuda.test_attention_options import make_stage, sinks
from qcompile._stages import LatentStage
from qcompile_kernels.build import build
from qcompile_kernels.cuda.attention import PAGE_TOKENS
from qcompile_kernels.cuda.chips import CHIPS
from support.attention_oracle import E4M3, attend, codes_of, hard_roundings, lay_out
from support.marks import slow
from support.paged_layer import PagedLayer, lower, on_card

SCALES = (0.007, 0.3)  # some keys saturate, and some values are subnormal
LAYOUT = lay_out(3, (2, 2), 1, (1, 3), 49, (2, 3), 10, (9, 8), 2, (3, 3), 31)
LENGTHS = (len(LAYOUT.images), 70, 20)
AXES = np.arange(9, dtype=np.int32) % 3
EVERYTHING = {"gated": True, "normed": True, "cap": 1.5, "gain": 1.2, "fp8_scales": SCALES}
# The slow tests take the others.
QUICK = {
    "fp8": make_stage(3, 1, 128, 16, "bf16", fp8_scales=SCALES),
    "fp8-images": make_stage(2, 2, 37, 9, axes=AXES, mutual=True, window=20, sinks=sinks(2), **EVERYTHING),
    "fp8-latent": replace(latent.make_stage(3, 75, 20, 6, 10, "bf16", "bf16"), fp8_scale=0.007),
}
STAGES = QUICK | {
    "images": make_stage(2, 1, 256, 9, "bf16", axes=AXES, mutual=True),
    "window-images": make_stage(2, 1, 128, 9, mutual=True, window=70),
    "axes": make_stage(4, 1, 64, 9, axes=AXES, sinks=sinks(4), gated=True),
    "fp8-wide": make_stage(4, 2, 200, 9, long_frequencies=np.geomspace(0.3, 1e-3, 9), axes=AXES, **EVERYTHING),
    "fp8-wide-images": make_stage(2, 1, 256, 9, "bf16", mutual=True, window=70, fp8_scales=SCALES),
    "fp8-many-heads": make_stage(10, 1, 64, 32, fp8_scales=SCALES),
    "fp8-real-latent": replace(latent.STAGES["real"], fp8_scale=0.007),
}


def each(*words):
    """Of the stages with all these words in their names."""
    names = (name for name in STAGES if all(word in name for word in words))
    return pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in names])


def has_images(stage):
    return not isinstance(stage, LatentStage) and (stage.mutual or stage.axes is not None)


@pytest.fixture(scope="module")
def rig(make_rig, card):
    stages = (QUICK if slow.args[0] else STAGES).values()
    return make_rig([kernel for stage in stages for kernel in lower(stage, card).kernels.values()])


@pytest.fixture(scope="module")
def check(rig):
    @cache
    def filled(name):
        stage = on_card(STAGES[name], rig.card)
        long = [0] if getattr(stage, "long_frequencies", None) is not None else []
        layer = PagedLayer(rig, stage, LENGTHS, long, {0: LAYOUT} if has_images(stage) else {})
        layer.fill()
        return layer, [attend(stage, x, layer.layouts.get(i), i in long) for i, x in enumerate(layer.sources)]

    def check(name, pieces, verifying=False):
        layer, wanted = filled(name)
        stage, layer.verifying = layer.stage, verifying
        heads, limits = (stage.latent.heads, latent) if "latent" in name else (stage.heads, options)
        assert layer.errors(pieces, wanted, heads).max() < limits.TOLERANCE[stage.cache_dtype]

    return check


@each()
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([(0, 189, 190)], id="text"),
        pytest.param([(0, 59, 67), (1, 69, 70)], id="image-across-pages"),
        pytest.param([(0, 0, 12), (2, 0, 6)], id="two-images"),
        pytest.param([(0, 149, 160), *[(2, 0, 16)] * 4], id="unsplit", marks=slow),
    ],
)
def test_decode(check, name, pieces):
    check(name, pieces)


@each()
@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([(0, 2, 160), (2, 0, 2)], id="image-across-tiles"),
        pytest.param([(0, 160, 190), (1, 50, 70)], id="text"),
    ],
)
def test_prefill(check, name, pieces):
    check(name, pieces)


@slow
@pytest.mark.cards("sm70", "sm75")
@each()
def test_older_cards(check, name):
    check(name, [(0, 59, 150), (1, 68, 70)])


@pytest.mark.parametrize("name", ["fp8", *(pytest.param(name, marks=slow) for name in ("images", "axes", "fp8-wide"))])
@pytest.mark.parametrize(
    "pieces",
    [
        [(0, 175, 179)],
        [(1, 63, 66), (2, 0, 5), (0, 189, 190)],
        [(0, 2, 7), (1, 9, 40)],
        [(0, 187, 189), *[(2, 0, 1)] * 13],  # two splits, so warps take several turns
    ],
)
def test_pairs_of_tokens_share_a_block(check, name, pieces):
    """The second of a pair may be alone in its run of 16 entries, or in its page."""
    check(name, pieces, verifying=True)


def test_every_code_is_written_and_read_as_torch_has_it(rig):
    """A sequence's first token sees only itself, so its result is its value."""
    values = np.resize(hard_roundings(), (13, 128))
    layer = PagedLayer(rig, replace(STAGES["fp8"], fp8_scales=(1.0, 1.0)), [1] * 13 + [17])
    for source, row in zip(layer.sources, values, strict=False):
        source[0, -128:] = row
    want = codes_of(values, 1.0)
    assert len(np.unique(want)) == 254  # all but the NaNs
    np.testing.assert_array_equal(layer.step([(i, 0, 1) for i in range(13)])[:, :128], E4M3[want])
    written = layer.cache.reshape(-1, 2, PAGE_TOKENS, 128)[np.concatenate(layer.tables[:13]), 1, 0]
    np.testing.assert_array_equal(E4M3[written], E4M3[want])
    for first in (0, 1):  # flash attention, whose first query sees one row of half of the codes
        layer.sources[13][0, -128:] = row = np.nan_to_num(E4M3[first::2])
        np.testing.assert_array_equal(layer.step([(13, 0, 17)])[0, :128], row)


@each("fp8")
@pytest.mark.parametrize(("part", "fault"), [("key", np.nan), ("value", -np.nan), ("value", np.inf)])
def test_an_fp8_cache_hides_no_fault(rig, name, part, fault):
    layer = PagedLayer(rig, STAGES[name], [20])
    stage = layer.stage
    if isinstance(stage, LatentStage):
        column = -1 if part == "key" else -stage.latent.turned - 2
    else:
        column = (stage.heads + stage.kv_heads * (part == "value") + 1) * stage.head_size - 2
    layer.sources[0][2, column] = fault
    layer.fill()
    for start in (19, 3):
        assert np.isnan(layer.step([(0, start, 20)])[:, 0]).all()


@each("fp8")
def test_an_fp8_page_has_half_the_bytes_and_its_kernels_take_any_scale(name):
    stage, field = STAGES[name], "fp8_scale" if "latent" in name else "fp8_scales"
    fp8, plain = lower(stage), lower(replace(stage, **{field: None}))
    for ours, theirs in zip(fp8.caches.values(), plain.caches.values(), strict=True):
        assert [2 * size for size in ours.page_bytes] == list(theirs.page_bytes)
        assert ours.dtype == ("e4m3" if ours.page_bytes else "")
    assert lower(replace(stage, **{field: 2.0 if "latent" in name else (2.0, 3.0)})).kernels == fp8.kernels


@slow
@pytest.mark.parametrize("target", CHIPS)
def test_the_kernels_build_without_spilling(target):
    kernels = {name: kernel for stage in STAGES.values() for name, kernel in lower(stage, target).kernels.items()}
    binaries = build([kernel.source for kernel in kernels.values() if kernel.source.toolchain == "nvrtc"])
    assert {file for file, binary in binaries.items() if binary.facts["spilled_bytes"]} == set()
    assert max(binary.facts["static_bytes"] for binary in binaries.values()) <= 48 * 1024
