"""Makes the processes of ranks use an emulated driver."""

import pickle
import tempfile
from pathlib import Path

from emulator.driver import EmulatedDriver
from qrun._devices import cuda, cuda_driver
from qrun._ranks import processes


def emulate_in_ranks(monkeypatch, sources, folder):
    """`sources` has those of each rank, and rank N must be given cuda:N."""
    (folder / "sources").write_bytes(pickle.dumps(sources))
    setup = f"import emulator.ranks; emulator.ranks.install({str(folder)!r}); from qrun"
    monkeypatch.setattr(processes, "_MAIN", processes._MAIN.replace("from qrun", setup))
    monkeypatch.setattr(cuda_driver, "capabilities", lambda: [90] * len(sources))
    monkeypatch.setenv("QRUN_COLLECTIVES", "host")


def install(folder):
    sources = pickle.loads(Path(folder, "sources").read_bytes())
    cuda.Driver = lambda index: EmulatedDriver(sources[index], Path(tempfile.mkdtemp(dir=folder)))
