"""A stand-in for qrun's CUDA driver, so that the real runtime runs the real kernels with no GPU."""

import ctypes
import json
import mmap
import struct

import numpy as np

from emulator import interpret
from emulator.host_build import HostLibrary
from qcompile_kernels.cuda.chips import HOPPER

_libc = ctypes.CDLL(None)


class EmulatedDriver:
    cuda, integrated = 13000, False
    processors = 3  # so few that blocks have several jobs, and odd

    def __init__(self, sources, folder, memory_bytes=1 << 30, chip=HOPPER):
        self.name, self.capability, self._chip = f"emulated {chip.usual_card}", chip.capability, chip
        self._sources, self._folder, self._memory_bytes = {s.file: s for s in sources}, folder, memory_bytes
        self._library = HostLibrary([s for s in sources if s.toolchain == "nvrtc"], folder)
        self._allocations, self._recording = {}, None
        self.launched, self.replays = set(), 0

    def memory(self):
        return self._memory_bytes, self._memory_bytes

    def allocate(self, size):
        """Full of NaN, and ending at a page that cannot be touched."""
        size = -(-size // 16) * 16
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
        assert _libc.mprotect(ctypes.c_void_p(whole.ctypes.data + room), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        memory = whole[room - size : room]
        memory[:] = 0xFF
        self._allocations[memory.ctypes.data] = memory
        return memory.ctypes.data

    def allocate_pinned(self, size):
        return np.full(size, 0xFF, np.uint8)

    def zero(self, address, size):
        self._bytes_from(address)[:size] = 0

    def upload(self, address, data):
        self._bytes_from(address)[: data.nbytes] = data.reshape(-1).view(np.uint8)

    def download(self, data, address):
        data.reshape(-1).view(np.uint8)[:] = self._bytes_from(address)[: data.nbytes]

    def copy(self, target, source, size):
        self._bytes_from(target)[:size] = self._bytes_from(source)[:size]

    def load(self, folder, kernel):
        return self._sources[kernel.file]

    def tensor_map(self, address, rows, row_bytes, box_rows):
        return struct.pack("<4Q", address, rows, row_bytes, box_rows)

    def configure(self, kernel, grid, overlap):
        assert kernel.shared_bytes <= self._chip.shared_bytes and (self._chip.overlaps or not overlap)
        assert min(grid) > 0 and max(grid[1:]) < 65536
        return kernel, grid

    def launch(self, source, config, parameters):
        if self._recording is not None:
            self._recording.append((source, config, *_copy_parameters(source, parameters)))
            return
        kernel, grid = config
        self.launched.add(source.file)
        if source.toolchain == "triton":
            interpret.launch(source, self._folder, parameters, grid, self._bytes_from)
        else:
            self._library.launch(source.file, parameters, grid, kernel.threads, kernel.shared_bytes)

    def capture(self, launch_all):
        graph = self._recording = []
        launch_all()
        self._recording = None
        return graph

    def replay(self, graph):
        self.replays += 1
        for source, config, addresses, _values in graph:
            self.launch(source, config, ctypes.addressof(addresses))

    def _nothing_to_do(self, *arguments):
        """Everything here finishes before it returns."""

    enter = discard = event = record = wait = close = _nothing_to_do

    def _bytes_from(self, address):
        start = max(start for start in self._allocations if start <= address)
        return self._allocations[start][address - start :]


def _copy_parameters(source, parameters):
    """A graph keeps the values that a launch had when it was captured."""
    if source.toolchain == "triton":
        kinds = list(json.loads(source.options[0])["parameters"].values())
    else:
        kinds = source.text.split("__global__")[1].split(") {")[0].rsplit("(", 1)[1].split(",")
    sizes = [32 if "TensorMap" in kind else 8 if "*" in kind else 4 for kind in kinds]
    cells = (ctypes.c_void_p * len(sizes)).from_address(parameters)
    values = [ctypes.create_string_buffer(ctypes.string_at(*cell)) for cell in zip(cells, sizes, strict=True)]
    return (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), values
