"""Runs an aarch64 artifact's own libraries under qemu-user, behind the real CpuDevice.

There is no aarch64 Python here. So each native call is a process, whose memory is a file with the libraries and a
copy of the device's arrays. It has no workers: the calling thread takes every thread's share.
"""

import ctypes
import platform
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

from cpu import rig
from qcompile_kernels.build import build
from qcompile_kernels.source import Source
from qrun._devices import cpu, cpu_pool

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
_BASE, _PAGE = 1 << 32, 1 << 16
_PT_LOAD, _SHT_RELA, _SHT_DYNSYM, _R_RELATIVE = 1, 4, 11, 1027
_POOL_BYTES = 1 << 16


class Guest:
    def __init__(self, folder: Path, processor: str) -> None:
        options = ("-target", "aarch64-linux-gnu", "-O1", f"-DBASE={_BASE}", "-Wl,-e,_start")
        source = Source("call", "zig", Path(__file__).with_name("qemu_call.c").read_text(), options)
        self._program, self.processor = folder / "call", processor
        self._program.write_bytes(build([source])["call"].image)
        self._program.chmod(0o700)
        self._code = bytearray(_PAGE)  # the call comes first
        self._symbols: dict[bytes, dict[str, int]] = {}

    def hwcap(self) -> int:
        return int(self.call(0)[:16].view(np.int64)[1])

    def open_library(self, path: Path) -> "_Library":
        if (elf := path.read_bytes()) not in self._symbols:
            image, self._symbols[elf] = _load(elf, _BASE + len(self._code))
            self._code += image + bytes(-len(image) % _PAGE)
        return _Library(self, self._symbols[elf])

    def call(self, function: int, *arguments: int, data: Sequence[Any] = (), tables: Sequence[Any] = ()) -> Any:
        """Returns the guest's memory. Addresses in `arguments` and `tables` are translated, and `data` is updated."""
        arrays = [array.reshape(-1).view(np.uint8) for array in (*data, *tables)]
        starts = np.cumsum([len(self._code), *(len(array) + 64 - len(array) % 64 for array in arrays)])
        with tempfile.TemporaryFile() as file:
            memory = np.memmap(file, np.uint8, "w+", shape=int(starts[-1]))
            memory[: len(self._code)] = self._code
            call = memory[16:72].view(np.int64)
            call[: 1 + len(arguments)] = function, *arguments
            copies = [memory[start : start + len(array)] for start, array in zip(starts, arrays, strict=False)]
            for copy, array in zip(copies, arrays, strict=True):
                copy[:] = array
            for words in (call, *(np.asarray(copy).view(np.int64) for copy in copies[len(data) :])):
                for start, array in zip(starts, arrays, strict=False):
                    inside = (words >= array.ctypes.data) & (words < array.ctypes.data + len(array))
                    words[inside] += _BASE + start - array.ctypes.data
            subprocess.run([str(QEMU), "-cpu", self.processor, self._program], stdin=file, check=True, timeout=120)
        for copy, array in zip(copies, arrays[: len(data)], strict=False):
            if array.flags.writeable:
                array[:] = copy
        return memory


class _Library:
    def __init__(self, guest: Guest, symbols: dict[str, int]) -> None:
        def instruction_sets(hwcap: ctypes.c_uint64) -> bytes:
            memory = guest.call(symbols["instruction_sets"], hwcap.value)
            return bytes(memory[memory[:8].view(np.int64)[0] - _BASE :][:64]).partition(b"\0")[0]

        self.guest, self.symbols, self.instruction_sets = guest, symbols, instruction_sets

    def __getitem__(self, name: str) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.symbols[name])


def _load(elf: bytes, base: int) -> tuple[bytearray, dict[str, int]]:
    """A library as it lies in memory at `base`, and its symbols. It imports nothing, so little is left to do."""
    segments_at, sections_at, segment_count, section_count = struct.unpack_from("<QQ8xH2xH", elf, 32)
    image, symbols = bytearray(), {}
    for index in range(segment_count):
        kind, offset, address, stored, size = struct.unpack_from("<I4xQQ8xQQ", elf, segments_at + 56 * index)
        if kind == _PT_LOAD:
            image += bytes(address - len(image)) + elf[offset : offset + stored] + bytes(size - stored)
    sections = [struct.unpack_from("<4xI16xQQI", elf, sections_at + 64 * index) for index in range(section_count)]
    for kind, offset, size, link in sections:
        if kind == _SHT_RELA:
            for address, how, addend in struct.iter_unpack("<QQq", elf[offset : offset + size]):
                assert how == _R_RELATIVE
                struct.pack_into("<Q", image, address, base + addend)
        elif kind == _SHT_DYNSYM:
            for name, address in struct.iter_unpack("<I4xQ8x", elf[offset : offset + size]):
                start = sections[link][1] + name
                symbols[elf[start : elf.index(0, start)].decode()] = base + address
    return image, symbols


class _Device(cpu.CpuDevice):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pool.run = self._emulate

    def _emulate(self, program: Any) -> None:
        library, pool = self._pool.library, np.zeros(_POOL_BYTES, np.uint8)
        data = [pool, self._weights.memory, *self._buffers.values(), *self._inputs.values(), self._choices]
        data += [*self._states, *(layer for group in self._caches.values() for layer in group), program._counts]
        data += [self._patch_places, *(np.frombuffer(total, np.int64) for total in program._sums.values())]
        arguments = pool.ctypes.data, self._pool.threads, *program.native
        tables = program._arguments, *program._tables
        library.guest.call(library.symbols["pool_run"], *arguments, data=data, tables=tables)


def _pool(library: _Library, threads: int) -> SimpleNamespace:
    return SimpleNamespace(library=library, threads=threads, stop=lambda: None)


@contextmanager
def emulated(folder: Path, processor: str = "neoverse-n1") -> Iterator[Guest]:
    """Within it, the rig builds for aarch64, and its devices run on this model of processor."""
    guest = Guest(folder, processor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "machine", lambda: "aarch64")
        patch.setattr(cpu_pool, "hardware_capabilities", guest.hwcap)
        patch.setattr(cpu, "open_library", guest.open_library)
        patch.setattr(cpu, "Pool", _pool)
        patch.setattr(rig, "open_library", guest.open_library)
        patch.setattr(rig, "CpuDevice", _Device)
        yield guest
