"""These tests run on a Hopper GPU if there is one, and otherwise under the emulator."""

import pytest

from emulator.driver import EmulatedDriver
from emulator.rig import ON_GPU, Rig
from qcompile._targets import cuda as cuda_target
from qrun._devices import cuda as cuda_device


@pytest.fixture(scope="module")
def make_rig(tmp_path_factory):
    rigs = []

    def make(kernels):
        rigs.append(Rig(kernels, tmp_path_factory.mktemp("kernels"), ON_GPU))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.driver.close()


@pytest.fixture
def drivers(monkeypatch, tmp_path_factory):
    """With no GPU, makes qrun open the sm90 artifact compiled last on an emulated driver, and lists those drivers."""
    opened, lowerings, lower = [], [], cuda_target.lower

    def recording_lower(*arguments, **options):
        lowerings.append(lower(*arguments, **options))
        return lowerings[-1]

    def open_driver(index):
        opened.append(EmulatedDriver(lowerings[-1].sources, tmp_path_factory.mktemp("kernels")))
        return opened[-1]

    if not ON_GPU:
        monkeypatch.setattr(cuda_target, "lower", recording_lower)
        monkeypatch.setattr(cuda_device, "Driver", open_driver)
    return opened
