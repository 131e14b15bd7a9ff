"""A vision tower's own kernels, against torch."""

from dataclasses import replace

import pytest

from cpu import rig
from emulator.driver import EmulatedDriver
from emulator.rig import ON_GPU, usable
from qcompile import CompileError
from qcompile._targets.cuda import lower
from qcompile_kernels.build import build
from qcompile_kernels.cuda import vision
from qcompile_kernels.cuda.chips import CHIPS
from qcompile_kernels.source import Binary
from qrun._devices import cuda
from qrun._plan import ptx_file
from support.marks import slow
from support.patch_stages import LIMITS, check_against_torch, check_splice, make_stages, with_text

OTHERS = ["sm70", "sm75", "sm86"] + ([] if ON_GPU else ["sm120"])


@pytest.fixture
def open_device(monkeypatch, tmp_path):
    """A Hopper GPU runs older cards' PTX."""
    devices = []

    def open_for(stages, target):
        lowered = lower(with_text(stages), target)
        if ON_GPU:
            binaries = rig._build(lowered.sources, tmp_path)
            for file, binary in binaries.items():
                (tmp_path / ptx_file(file)).write_bytes(binary.ptx)
        else:
            binaries = {source.file: Binary(b"") for source in lowered.sources}
            monkeypatch.setattr(cuda, "Driver", lambda _: EmulatedDriver(lowered.sources, tmp_path, chip=CHIPS[target]))
        image = rig._image(lowered, binaries, tmp_path / "weights")
        devices.append(cuda.CudaDevice(replace(image, plan=image.plan._replace(ptx=True)), LIMITS))
        return devices[-1]

    yield open_for
    for device in devices:
        device.close()


@pytest.mark.parametrize("target", ["sm90", *(pytest.param(each, marks=slow) for each in OTHERS)])
def test_each_stage_matches_torch(open_device, target):
    stages = make_stages(usable("bf16", target), [(2, 72, True), (3, 13, False)])
    device = open_device(stages, target)
    for size in ((14, 10), (2, 2)):
        check_against_torch(device, stages, *size)
    check_splice(device)


@slow
@pytest.mark.parametrize("target", ["sm70", "sm90"])
def test_heads_of_every_tile_match_torch(open_device, target):
    sizes = [(2, 4, True), (1, 64, True), (2, 72, False), (2, 88, True), (1, 128, False), (2, 131, False)]
    stages = make_stages("f16", [*sizes, (1, 256, True)])
    device = open_device(stages, target)
    for size in ((16, 10), (16, 6), (6, 6)):
        check_against_torch(device, stages, *size)


def test_too_large_a_head_is_refused():
    with pytest.raises(CompileError, match="heads of size 260 are too large for sm90, whose limit is 256"):
        lower(with_text(make_stages("f16", [(1, 260, False)])))


def test_the_largest_image_fits_every_grid():
    lowered = lower(with_text(make_stages("f16", [(16, 72, True)])))
    plan = lowered.plan({source.file: Binary(b"") for source in lowered.sources})
    assert plan.programs["vision"]
    assert not any(extent.by for launch in plan.programs["vision"] for extent in launch.grid[1:])


@slow
@pytest.mark.parametrize("target", CHIPS)
def test_real_shapes_build_with_no_spill(target):
    chip, dtype = CHIPS[target], usable("bf16", target)
    kernels = [vision.splice(5120), vision.add_places(1152, 48), vision.pool(1152, 16)]
    kernels += [vision.layer_norm(1152, *each) for each in (("f32", 1), (dtype, 1), (dtype, 4))]
    rows = ((588, ""), (1536, ""), (4304, "gelu_tanh"), (2152, "gelu_tanh"), (4608, "gelu"))
    kernels += [vision.map_rows(width, dtype, kind) for width, kind in rows]
    for shape in ((16, 72, dtype), (8, 72, "f16"), (16, 64, dtype), (16, 80, dtype), (4, 256, dtype)):
        kernels.append(vision.flash(vision.PatchHeads(*shape, chip)))
    kernels += [vision.rope(vision.PatchHeads(16, 72, dtype, chip), turned) for turned in (False, True)]
    for file, binary in build([kernel.on(chip).source for kernel in kernels]).items():
        assert not binary.facts["spilled_bytes"] and binary.facts["static_bytes"] <= 48 * 1024, file
