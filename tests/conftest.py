import os
from pathlib import Path

import pytest

# Triton reads this when first imported, which transformers may do. Kernel builds switch it off for themselves.
os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and idle threads would spin on other tests' cores


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests share one kernel cache, and leave the user's alone."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "qcompile-cache"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QCOMPILE_CACHE", str(folder))
        yield folder


@pytest.fixture
def one_instruction_set(monkeypatch):
    """Builds only the cpu kernels that this processor would run, in a fifth of the time."""
    from qcompile._targets import usual_card  # these load NumPy, which must see OMP_NUM_THREADS
    from qcompile_kernels.cpu.library import MACHINES

    machine, best = usual_card("cpu").capability.split("-")
    monkeypatch.setitem(MACHINES, machine, tuple(each for each in MACHINES[machine] if each.name == best))
    for other in MACHINES.keys() - {machine}:
        monkeypatch.delitem(MACHINES, other)


@pytest.fixture(scope="session")
def shared():
    """The folder of outside checkpoints and references that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "checkpoints").is_dir():
        pytest.skip("needs the shared/ folder beside the checkout")
    return folder
