import os
from pathlib import Path

import pytest

# Triton reads this when first imported, which transformers may do. Kernel builds switch it off for themselves.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests share one kernel cache, and leave the user's alone."""
    folder = tmp_path_factory.mktemp("qcompile-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCOMPILE_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared():
    """The folder of outside checkpoints and references that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "checkpoints").is_dir():
        pytest.skip("needs the shared/ folder beside the checkout")
    return folder
