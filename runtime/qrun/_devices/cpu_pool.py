"""The artifact's native thread pool, and programs in the form that it runs. The other side is pool.c."""

import ctypes
import mmap
import platform
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from qrun._errors import RunError
from qrun._plan import Argument, Count, Extent, Launch

_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_MAP_NORESERVE = 0x4000
_AT_HWCAP = 16
_NAMES: tuple[Count, ...] = get_args(Count)
_COUNTS = (None, *_NAMES)  # None is always 1
_inodes_loaded: dict[Path, dict[int, int]] = {}


def reserve(size: int) -> NDArray[np.uint8]:
    """Page-aligned zeros that take no memory until they are touched."""
    try:
        memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except (OSError, OverflowError):
        raise RunError(
            f"Cannot reserve {size / 1e9:.1f} GB of memory. Lower --max-model-len or --max-num-seqs."
        ) from None
    return np.frombuffer(memory, np.uint8)


def open_library(path: Path) -> ctypes.CDLL:
    try:
        with path.open("rb") as file:
            machine = _ELF_MACHINES.get(int.from_bytes(file.read(20)[18:], "little"))
        if machine and (sys.platform, platform.machine()) != ("linux", machine):
            raise RunError(
                f"This artifact's cpu kernels are for Linux on {machine}, and this is {platform.system()} on "
                f"{platform.machine()}. A newer qcompile builds for Linux on both x86_64 and aarch64."
            )
        return ctypes.CDLL(_loader_name(path.resolve()))
    except OSError as error:
        raise RunError(
            f"Cannot load {path}: {error}. Copy the artifact afresh, to a disk that allows programs."
        ) from None


def _loader_name(path: Path) -> str:
    """The loader remembers a library by its name, so a file that replaced another needs a spelling of its own."""
    inodes = _inodes_loaded.setdefault(path, {})
    return f"{path.parent}/{'./' * inodes.setdefault(path.stat().st_ino, len(inodes))}{path.name}"


class Program:
    """Launches with every address resolved. Only the counts change from step to step."""

    def __init__(
        self,
        launches: Sequence[Launch],
        kernel: Callable[[str], int],
        address: Callable[[Argument], int],
        threads: int = 1,
    ) -> None:
        self._counts = np.ones(len(_COUNTS), np.int64)
        self._threads = threads
        self._arguments = np.zeros(sum(len(launch.arguments) for launch in launches), np.int64)
        count_at: dict[str | None, int] = {count: self._counts.ctypes.data + 8 * i for i, count in enumerate(_COUNTS)}
        base, slot = self._arguments.ctypes.data, 0
        records, patches = [], []
        # The pool's extents have no `plus`, so each one that needs it becomes a count of its own.
        self._sums = {extent: ctypes.c_int64() for launch in launches for extent in launch.grid if extent.plus}

        def native(extent: Extent) -> tuple[int, int, int]:
            if extent.plus:
                return 1, 1, ctypes.addressof(self._sums[extent])
            return extent.size, extent.per, count_at[extent.by]

        for launch in launches:
            if launch.when or len(launch.grid) > 2:
                raise RunError(f"This qrun cannot launch {launch.kernel} on the CPU. Upgrade it.")
            extents = (*launch.grid, Extent(), Extent())[:2]
            grid = (number for extent in extents for number in native(extent))
            records.append((kernel(launch.kernel), base + 8 * slot, *grid))
            for argument in launch.arguments:
                if argument.kind == "count":
                    patches.append((base + 8 * slot, count_at[argument.name]))
                elif argument.kind == "float":
                    (self._arguments[slot],) = struct.unpack("q", struct.pack("d", argument.value))
                else:
                    self._arguments[slot] = argument.value if argument.kind in ("int", "null") else address(argument)
                slot += 1
        self._tables = np.array(records, np.int64), np.array(patches, np.int64)
        self.native = tuple(number for table in self._tables for number in (table.ctypes.data, len(table)))

    def set_counts(self, **counts: int) -> None:
        """Those that are not given are zero."""
        self._counts[1:] = [counts.get(name, self._threads * (name == "processors")) for name in _NAMES]
        for extent, total in self._sums.items():
            total.value = extent.size * -(-int(self._counts[_COUNTS.index(extent.by)]) // extent.per) + extent.plus


class Pool:
    """Python starts the workers, so the libraries need no C library. They never take the interpreter's lock."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        for name, parameters in (("pool_bytes", 1), ("pool_run", 6), ("pool_work", 3), ("pool_stop", 1)):
            getattr(library, name).argtypes = [ctypes.c_int64] * parameters
        self._library, self._threads = library, threads
        self._memory = reserve(library.pool_bytes(threads))
        self._address = self._memory.ctypes.data
        self._workers: list[threading.Thread] = []
        try:
            for index in range(1, threads):
                worker = threading.Thread(target=self._work, args=(index,), name=f"qrun-cpu-{index}", daemon=True)
                worker.start()
                self._workers.append(worker)
        except RuntimeError:
            self.stop()
            raise RunError(f"Cannot start {threads} threads. Lower --threads.") from None

    def _work(self, index: int) -> None:
        self._library.pool_work(self._address, self._threads, index)

    def run(self, program: Program) -> None:
        self._library.pool_run(self._address, self._threads, *program.native)

    def stop(self) -> None:
        self._library.pool_stop(self._address)
        for worker in self._workers:
            if worker is not threading.current_thread():
                worker.join()


def instruction_sets(library: ctypes.CDLL) -> list[str]:
    """Those that this processor can run, best first."""
    library.instruction_sets.restype = ctypes.c_char_p
    return list(library.instruction_sets(ctypes.c_uint64(hardware_capabilities())).decode().split())


def hardware_capabilities() -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    return int(getauxval(_AT_HWCAP))
