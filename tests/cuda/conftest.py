"""These tests run on a Hopper GPU if there is one, and otherwise under the emulator.

A GPU runs each test of a kernel for every card, through PTX. The emulator runs sm90's, and those of a `cards` mark.
"""

import pytest

from emulator.driver import EmulatedDriver
from emulator.rig import ON_GPU, Rig
from qcompile._targets import cuda as cuda_target
from qcompile_kernels.cuda.chips import CHIPS
from qrun._devices import cuda as cuda_device


def pytest_configure(config):
    config.addinivalue_line("markers", "cards(*targets): the emulator also runs these targets' kernels")


def pytest_generate_tests(metafunc):
    if "card" in metafunc.fixturenames:
        marked = [card for mark in metafunc.definition.iter_markers("cards") for card in mark.args]
        every = ["sm70", "sm75", "sm86", "sm89", "sm120"]  # the others have the source of sm86 or sm120
        metafunc.parametrize("card", ["sm90", *(every if ON_GPU else marked)], indirect=True)


@pytest.fixture(scope="module")
def card(request):
    return request.param


@pytest.fixture(scope="module")
def make_rig(card, tmp_path_factory):
    rigs = []

    def make(kernels):
        rigs.append(Rig(kernels, tmp_path_factory.mktemp("kernels"), ON_GPU, card))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.driver.close()


@pytest.fixture
def drivers(monkeypatch, tmp_path_factory):
    """With no GPU, makes qrun open the GPU target compiled last on an emulated driver, and lists those drivers."""
    opened, lowerings, lower = [], [], cuda_target.lower

    def recording_lower(*arguments, **options):
        lowerings.append((lower(*arguments, **options), CHIPS[options.get("target", "sm90")]))
        return lowerings[-1][0]

    def open_driver(index):
        """The last two lowerings are the plans of the two types of cache."""
        chip = lowerings[-1][1]
        sources = {each.file: each for lowered, own in lowerings[-2:] if own == chip for each in lowered.sources}
        opened.append(EmulatedDriver(list(sources.values()), tmp_path_factory.mktemp("kernels"), chip=chip))
        return opened[-1]

    if not ON_GPU:
        monkeypatch.setattr(cuda_target, "lower", recording_lower)
        monkeypatch.setattr(cuda_device, "Driver", open_driver)
    return opened
