import shutil

import pytest

import qcompile
from emulator.driver import EmulatedDriver
from emulator.ranks import emulate_in_ranks
from emulator.rig import ON_GPU
from qcompile import _writer
from qcompile_kernels.cuda.chips import CHIPS
from qrun._devices import cuda
from support import checkpoints


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return checkpoints.gptq(tmp_path_factory.mktemp("tiny") / "tiny llama")


@pytest.fixture(scope="session")
def pristine(tiny, tmp_path_factory):
    """The tiny model's cpu artifact. Tests that change it take `artifact`."""
    return qcompile.compile(tiny.path, target="cpu", output=tmp_path_factory.mktemp("pristine") / "artifact")


@pytest.fixture
def artifact(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "artifact")


@pytest.fixture
def compile_for_gpu(monkeypatch, tmp_path):
    """Returns an artifact and the device to load it on. With no GPU, that is emulated."""

    def compile_for_gpu(model, target="sm90", **options):
        written, write = [], _writer.write_program
        options |= {"ptx": ON_GPU and target != "sm90"}
        monkeypatch.setattr(_writer, "write_program", lambda *given: written.append(given[1]) or write(*given))
        path = qcompile.compile(model, target=target, output=tmp_path / target, tune="off", **options)
        program = next(each for each in written if each.target == target)
        ranks = range(program.split.ranks)
        if ON_GPU:
            return path, ",".join("cuda:0" for _ in ranks)
        if program.split.ranks > 1:
            emulate_in_ranks(monkeypatch, [program.sources for _ in ranks], tmp_path)
        else:
            driver = EmulatedDriver(program.sources, tmp_path, chip=CHIPS[target])
            monkeypatch.setattr(cuda, "Driver", lambda index: driver)
        return path, ",".join(f"cuda:{rank}" for rank in ranks)

    return compile_for_gpu
