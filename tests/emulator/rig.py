"""Launch single kernels on NumPy arrays, on the GPU or the emulator."""

import ctypes
import struct

import numpy as np
import torch

from emulator.driver import EmulatedDriver
from qcompile_kernels.build import build
from qrun._devices.cuda_driver import Driver, capabilities
from qrun._plan import Kernel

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


class Rig:
    def __init__(self, kernels, folder, on_gpu):
        sources = list({kernel.source.file: kernel.source for kernel in kernels}.values())
        self._folder, self._binaries = folder, build(sources) if on_gpu else {}
        for file, binary in self._binaries.items():
            (folder / file).write_bytes(binary.image)
        self.driver = Driver(0) if on_gpu else EmulatedDriver(sources, folder)

    def launch(self, unbuilt, grid, *arguments):
        """Arrays go to the device, and come back as the kernel left them."""
        driver, file, copies = self.driver, unbuilt.source.file, []
        facts = self._binaries[file].facts if self._binaries else {}
        kernel = Kernel(file, unbuilt.symbol, unbuilt.threads, facts.get("shared_bytes", unbuilt.shared_bytes))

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
        driver.launch(driver.load(self._folder, kernel), config, ctypes.addressof(addresses))
        for array, address in copies:
            driver.download(array, address)
        driver.wait()
