import pytest

from support import families


@pytest.fixture(scope="package")
def hybrid(tmp_path_factory):
    """It has a cache, recurrent state and experts, and of two parts only one has each of the first two."""
    return families.saved(tmp_path_factory.mktemp("split") / "hybrid", "qwen3_next")


@pytest.fixture(scope="package")
def split(hybrid, tmp_path_factory):
    """Its cpu artifact for four ranks."""
    import qcompile

    return qcompile.compile(hybrid.path, target="cpu", tp=2, pp=2, output=tmp_path_factory.mktemp("split") / "artifact")
