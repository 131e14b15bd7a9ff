"""Launch single kernels on NumPy arrays, on the GPU or the emulator."""

import ctypes
import re
import struct

import numpy as np
import pytest
import torch

from emulator.driver import EmulatedDriver
from qcompile_kernels.build import build
from qcompile_kernels.cuda.chips import CHIPS, HOPPER
from qrun._devices.cuda_driver import Driver, capabilities
from qrun._plan import Kernel, ptx_file

ON_GPU = capabilities()[:1] == [90]
TORCH_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}


def to_bits(values, dtype):
    return torch.tensor(np.asarray(values, np.float32)).to(TORCH_TYPES[dtype]).view(torch.uint16).numpy()


def from_bits(bits, dtype):
    return torch.tensor(np.ascontiguousarray(bits)).view(TORCH_TYPES[dtype]).double().numpy()


class Boxes:
    """An argument to pass as a tensor map."""

    def __init__(self, array, rows):
        self.array, self.rows = array, rows


def usable(dtype, card):
    """A test's type, or f16 on a card without it."""
    return dtype if CHIPS[card].has_bf16 else "f16"


def _suits(chip, source):
    if source.toolchain == "triton" or "hopper.cuh" in dict(source.headers) or "e4m3_from(" in source.text:
        return chip.hopper
    return chip.has_bf16 or not re.search(r"typedef bf16|<bf16>|bf16::pack", source.text)


class Rig:
    def __init__(self, kernels, folder, on_gpu, card="sm90"):
        """Hopper cannot run Blackwell's PTX, so it gets the same source built for itself."""
        self.card, self._chip = card, CHIPS[card]
        builder = HOPPER if self._chip.capability > 90 else self._chip
        suited = (kernel.on(builder).source for kernel in kernels if _suits(self._chip, kernel.source))
        sources = list({source.file: source for source in suited}.values())
        self._folder, self._binaries = folder, build(sources) if on_gpu else {}
        for file, binary in self._binaries.items():
            (folder / file).write_bytes(binary.image)
            (folder / ptx_file(file)).write_bytes(binary.ptx)
        self._by_ptx = on_gpu and builder != HOPPER
        self.driver = Driver(0) if on_gpu else EmulatedDriver(sources, folder, chip=self._chip)
        self._functions = {}

    def launch(self, unbuilt, grid, *arguments):
        """Arrays go to the device, and come back as the kernel left them."""
        if not _suits(self._chip, unbuilt.source):
            pytest.skip(f"{self.card} has no such kernel")
        driver, file, copies = self.driver, unbuilt.source.file, []
        facts = self._binaries[file].facts if self._binaries else {}
        kernel = Kernel(file, unbuilt.symbol, unbuilt.threads, facts.get("shared_bytes", unbuilt.shared_bytes))
        if file not in self._functions:
            self._functions[file] = driver.load(
                self._folder, kernel._replace(file=ptx_file(file) if self._by_ptx else file)
            )

        def place(array):
            assert array.flags.c_contiguous
            copies.append((array, driver.allocate(array.nbytes)))
            driver.upload(copies[-1][1], array)
            return copies[-1][1]

        def encode(argument):
            if isinstance(argument, Boxes):
                array = argument.array
                return driver.tensor_map(place(array), len(array), array.strides[0], argument.rows)
            if isinstance(argument, bytes):
                return argument
            if isinstance(argument, np.ndarray):
                return struct.pack("<Q", place(argument))
            return bytes(8) if argument is None else struct.pack("<i" if isinstance(argument, int) else "<f", argument)

        cells = [
            ctypes.create_string_buffer(encode(a)) for a in (*arguments, *[None] * facts.get("added_parameters", 0))
        ]
        addresses = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
        config = driver.configure(kernel, [*grid, 1, 1][:3], False)
        driver.launch(self._functions[file], config, ctypes.addressof(addresses))
        for array, address in copies:
            driver.download(array, address)
        driver.wait()
