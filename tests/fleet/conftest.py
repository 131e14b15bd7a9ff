import pytest


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its context is long enough for a stream to outlast any test."""
    from support import checkpoints

    return checkpoints.safetensors(tmp_path_factory.mktemp("fleet") / "tiny", max_position_embeddings=1 << 17).path


@pytest.fixture(scope="package")
def artifact(checkpoint):
    import qcompile

    qcompile.compile(checkpoint, target="cpu", output=checkpoint.with_name("artifact"))
    return checkpoint.with_name("artifact")
