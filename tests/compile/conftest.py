import shutil

import pytest

import qcompile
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
