"""Which target a GPU gets, what is said when it can run none, and memory that it shares with its host."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from qcompile_kernels.cuda.chips import CHIPS
from qrun import RunError, _devices
from qrun._artifact import Image
from qrun._devices import cpu_host, cuda_driver, cuda_match
from qrun._devices.cuda_memory import Memory
from qrun._plan import CacheGroup, Kernel, Plan
from qrun._step import Limits

GIB = 1 << 30


def plan_for(target, ptx=False, cuda=12090):
    kernels, caches = {"gemv": Kernel("gemv.cubin", "gemv")}, {"kv": CacheGroup(64, (1 << 20,), "f16")}
    ptx = ptx and target != "sm90"
    return Plan(target, 8, 128, kernels, {}, caches, {"text": ()}, CHIPS[target].runs_on, cuda=cuda, ptx=ptx)


def choose(monkeypatch, targets, gpus, device=None, ptx=False):
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: gpus)
    artifact = SimpleNamespace(
        path=Path("my model"),
        targets=targets.split(","),
        plan=lambda target: plan_for(target, ptx),
        manifest={"source": {"repository": "org/name", "revision": "abc", "flags": {"quantize": "int8"}}},
    )
    return _devices.choose(artifact, device)


@pytest.mark.parametrize(
    ("targets", "ptx", "gpus", "chosen"),
    [
        ("cpu,sm86,sm90", False, [86], ("sm86", "cuda:0")),
        ("sm80,sm86,sm90", False, [89], ("sm86", "cuda:0")),
        ("sm100,sm120", False, [103], ("sm100", "cuda:0")),
        ("sm120,sm121", False, [121], ("sm121", "cuda:0")),
        ("sm75,sm86,sm90", True, [120], ("sm86", "cuda:0")),
        ("sm75,sm90", True, [86, 90], ("sm90", "cuda:1")),
        ("cpu,sm70", True, [75], ("sm70", "cuda:0")),
        ("sm89", False, [86, 89], ("sm89", "cuda:1")),
    ],
)
def test_a_gpu_gets_the_newest_cubins_that_it_runs_and_else_ptx(monkeypatch, targets, ptx, gpus, chosen):
    assert choose(monkeypatch, targets, gpus, ptx=ptx) == chosen


@pytest.mark.parametrize(
    ("targets", "ptx", "gpu", "flags"),
    [
        ("sm90", False, 86, "--target sm90,sm86"),
        ("sm86", False, 80, "--target sm86,sm80"),
        ("sm89", True, 86, "--target sm89,sm86"),
        ("sm90", True, 100, "--target sm90,sm100"),
        ("sm121", False, 120, "--target sm121,sm120"),
        ("cpu", False, 75, "--target cpu,sm75"),
        ("sm103", False, 110, "--target sm103"),
        ("sm70", True, 61, "--target sm70,cpu"),
    ],
)
def test_a_mismatch_names_both_sides_and_the_command(monkeypatch, targets, ptx, gpu, flags):
    with pytest.raises(RunError) as refusal:
        choose(monkeypatch, targets, [gpu], "cuda", ptx)
    cause, command = str(refusal.value).splitlines()
    assert f"compiled for {targets}, but cuda:0 is sm{gpu}" in cause
    rest = "--output 'my model' --quantize int8 --revision abc" + " --ptx" * (gpu == 110)
    assert command == f"  qcompile org/name {flags} {rest}"


def test_falling_back_to_the_cpu_beside_a_gpu_is_never_silent(monkeypatch, caplog):
    assert choose(monkeypatch, "cpu,sm90", []) == ("cpu", "cpu") and not caplog.text
    assert choose(monkeypatch, "cpu,sm90", [86]) == ("cpu", "cpu")
    assert "Running on the CPU" in caplog.text and "--target cpu,sm90,sm86" in caplog.text


def test_the_runtime_knows_the_compilers_targets():
    assert {cuda_match.target_for(chip.capability) for chip in CHIPS.values()} == {(name, False) for name in CHIPS}


def files_for(plan, capability, driver_cuda):
    driver = SimpleNamespace(name="A card", capability=capability, cuda=driver_cuda)
    image = cuda_match.image_for(driver, Image(plan, Path(), Path(), 0, {}))
    return [kernel.file for kernel in image.plan.kernels.values()]


def test_cubins_load_under_any_driver_of_their_major_release_and_ptx_under_a_newer_one(caplog):
    assert files_for(plan_for("sm86", ptx=True), 89, 12000) == ["gemv.cubin"] and not caplog.text
    assert files_for(plan_for("sm86", ptx=True), 90, 12090) == ["gemv.ptx"] and "sm86's PTX" in caplog.text


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (
            plan_for("sm90", cuda=13000),
            "sm90 kernels need CUDA 13.0, .* supports 12.4. .* 580 .*nvrtc-cu12==12.9.86 &&",
        ),
        (
            plan_for("sm86", ptx=True),
            "sm86 PTX needs CUDA 12.9, .* supports 12.4. .* 575 .*qcompile MODEL --target sm90",
        ),
    ],
)
def test_a_driver_that_is_too_old_is_named_with_both_remedies(plan, message):
    with pytest.raises(RunError, match=message):
        files_for(plan, 90, 12040)


def test_a_driver_from_before_cuda_12_is_refused_before_it_is_used(monkeypatch):
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: [70])
    monkeypatch.setattr(cuda_driver, "release", lambda: 11040)
    with pytest.raises(RunError, match=r"needs CUDA 12.0, but the NVIDIA driver supports 11.4. Install driver 525"):
        cuda_driver.Driver(0)


class Counting:
    """A GPU of 120 GiB whose driver, like GB10's, sees little free because files are cached."""

    name = "GB10"

    def __init__(self, integrated):
        self.integrated, self.allocated = integrated, 0

    def memory(self):
        return 8 * GIB, 120 * GIB

    def allocate(self, size):
        self.allocated += size
        return 0

    def allocate_pinned(self, size):
        return np.zeros(size, np.uint8)

    zero = upload = wait = lambda *arguments: None


@pytest.mark.parametrize(("integrated", "available", "taken"), [(False, 100, 7.5), (True, 100, 95.5), (True, 119, 108)])
def test_shared_memory_is_counted_once_and_the_host_keeps_some(monkeypatch, tmp_path, integrated, available, taken):
    (tmp_path / "weights").write_bytes(bytes(1 << 20))
    dropped = []
    monkeypatch.setattr(cpu_host, "available_memory", lambda: available * GIB)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *advice: dropped.append(advice))
    image = Image(plan_for("sm121"), tmp_path, tmp_path / "weights", 0, {"all": (0, 1 << 20)})
    Memory(driver := Counting(integrated), image, Limits(64, 64, 256, 1 << 20))
    assert driver.allocated == pytest.approx(taken * GIB, abs=2 << 20)
    assert dropped == [(0, 1 << 20, os.POSIX_FADV_DONTNEED)] * integrated
