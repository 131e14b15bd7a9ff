import platform
import shutil
from pathlib import Path

import pytest

import qcompile
from qcompile_kernels.cpu.library import MACHINES
from support import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.gptq(tmp_path_factory.mktemp("tiny") / "tiny llama")


@pytest.fixture(scope="session")
def pristine(tiny, tmp_path_factory):
    """The tiny model's cpu artifact. Tests that change it take `artifact`."""
    return qcompile.compile(tiny.path, target="cpu", output=tmp_path_factory.mktemp("pristine") / "artifact")


@pytest.fixture
def one_instruction_set(monkeypatch):
    """Builds only the cpu kernels that this processor would run, in a third of the time."""
    flags = Path("/proc/cpuinfo").read_text().split()
    best = "avx512" if "avx512_vnni" in flags else "avx2" if "avx2" in flags else "portable"
    machine = platform.machine()
    monkeypatch.setitem(MACHINES, machine, tuple(each for each in MACHINES[machine] if each.name == best))


@pytest.fixture
def artifact(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "artifact")
