"""A vision tower's own kernels, against torch."""

import math
from dataclasses import replace

import numpy as np
import pytest

from cpu import qemu, rig
from qcompile import CompileError
from qcompile._targets.cpu import lower
from support import patch_stages
from support.marks import slow
from support.patch_stages import LIMITS, check_against_torch, check_splice, make_stages, places_of, with_text

STAGES = make_stages("f32", [(2, 72, True), (3, 13, False), (2, 4, True), (1, 512, False)])


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return rig.make_image(with_text(STAGES), tmp_path_factory.mktemp("patches"))


def open_device(image, instructions, threads=3):
    if not (image.kernels / f"{instructions}.so").exists():
        pytest.skip(f"this processor has no {instructions}")
    return rig.CpuDevice(image, replace(LIMITS, threads=threads), instructions)


@rig.every_set
@pytest.mark.parametrize("size", [(2, 2), (6, 6), (16, 10)], ids=str)
def test_each_stage_matches_torch(image, instructions, size):
    check_against_torch(open_device(image, instructions), STAGES, *size)


@rig.every_set
def test_only_a_step_with_images_is_spliced(image, instructions):
    check_splice(open_device(image, instructions))


@rig.every_set
def test_the_exact_gelu_is_good_to_float32_in_its_tail_too(image, instructions):
    def ramp(shape):
        return np.linspace(-9, 9, math.prod(shape)).reshape(shape)

    results = patch_stages.run(open_device(image, instructions), STAGES, places_of(4, 4), ramp)
    source, got = next((source, got) for name, source, got in results if name == "gelu")
    x = source.astype(np.float64)
    want = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
    # Rounding x * x costs the exponential that much.
    assert (np.abs(got[:, : x.shape[1]] - want) <= np.abs(want) * (8 + x * x) * 2**-24).all()


def test_threads_change_no_bit(image):
    def results(threads):
        device, rng = rig.CpuDevice(image, replace(LIMITS, threads=threads)), np.random.default_rng(0)
        return [got for *_, got in patch_stages.run(device, STAGES, places_of(18, 10), rng.standard_normal)]

    for alone, shared in zip(results(1), results(5), strict=True):
        np.testing.assert_array_equal(alone, shared)


def test_too_large_a_head_is_refused():
    with pytest.raises(CompileError, match="head sizes up to 512, not 516"):
        lower(with_text(make_stages("f32", [(1, 516, False)])))


@slow
@pytest.mark.skipif(not qemu.QEMU, reason="qemu-aarch64 is not installed: apt-get install qemu-user")
def test_aarch64_matches_torch(tmp_path):
    with qemu.emulated(tmp_path):
        image = rig.make_image(with_text(STAGES), tmp_path)
        for instructions in ("dotprod", "portable"):
            device = open_device(image, instructions)
            check_against_torch(device, STAGES, 16, 10)
            check_splice(device)
