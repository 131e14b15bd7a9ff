"""The aarch64 kernels, run under qemu-user against the oracles of test_projections."""

import subprocess

import numpy as np
import pytest

from cpu import qemu, rig
from cpu import test_projections as projections
from cpu.rig import assert_close, feed, lone_step, make_image, matrix, open_device, run
from cpu.test_projections import side_by_side  # noqa: F401
from qcompile._stages import Edge, ProjectStage
from qcompile._targets.cpu import lower
from qcompile_kernels.cpu.library import MACHINES
from qcompile_kernels.encoding import Encoding
from support.encodings import random_block

pytestmark = pytest.mark.skipif(not qemu.QEMU, reason="qemu-aarch64 is not installed: apt-get install qemu-user")
SETS = MACHINES["aarch64"]


@pytest.fixture(scope="module", autouse=True)
def guest(tmp_path_factory):
    """Every encoding is built only for dotprod, which halves the time."""
    with qemu.emulated(tmp_path_factory.mktemp("qemu")) as guest, pytest.MonkeyPatch.context() as patch:
        patch.setitem(MACHINES, "aarch64", SETS[:1])
        yield guest


def test_projections_match_float64(side_by_side):  # noqa: F811
    projections.test_projections_match_float64(side_by_side, "dotprod")


def test_rounding_to_int8_hides_no_nan_or_infinity(side_by_side):  # noqa: F811
    projections.test_rounding_to_int8_hides_no_nan_or_infinity(side_by_side, "dotprod")


def test_decode_gives_the_bits_of_prefill(side_by_side):  # noqa: F811
    device = open_device(side_by_side[0])
    _, whole = run(device, lone_step(range(7)))
    for token in (0, 1, 6):
        np.testing.assert_array_equal(run(device, lone_step([token]))[1][0], whole[token])


def test_a_plan_for_both_architectures_gives_aarch64_its_own_kernels(tmp_path):
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((6, 96), np.float32)
    block = random_block(rng, Encoding("e2m1", 4, 32, "e8m0"), 40, 96)[0]
    source = feed(inputs)
    lowered = lower([source, ProjectStage(Edge("logits", 40), source.output, matrix(block), None, "store")])
    own = [each for each in lowered.sources if "aarch64-linux-gnu.2.17" in each.options]
    assert 0 < len(own) < len(lowered.sources)
    device = open_device(rig._image(lowered, rig._build(own, tmp_path), tmp_path / "weights"))
    assert_close(run(device, lone_step(range(6)))[1], projections.product(inputs, block))


def test_a_processor_without_sdot_takes_the_portable_kernels(guest, tmp_path, monkeypatch):
    monkeypatch.setitem(MACHINES, "aarch64", SETS)
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((6, 96), np.float32)
    block = random_block(rng, Encoding("e2m1", 4, 32, "e8m0"), 40, 96)[0]
    source = feed(inputs)
    stage = ProjectStage(Edge("logits", 40), source.output, matrix(block), None, "store")
    image = make_image([source, stage], tmp_path)
    newer = open_device(image)
    assert newer.instruction_sets == ["dotprod", "portable"] and "dotprod" in newer.description

    monkeypatch.setattr(guest, "processor", "cortex-a53")
    older = open_device(image)
    assert older.instruction_sets == ["portable"]
    assert_close(run(older, lone_step(range(6)))[1], projections.product(inputs, block))
    monkeypatch.chdir(tmp_path)  # for the core file
    with pytest.raises(subprocess.CalledProcessError, match="SIGILL"):  # so the others did use sdot
        run(newer, lone_step(range(6)))
