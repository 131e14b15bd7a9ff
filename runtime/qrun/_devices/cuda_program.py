"""A plan's launches, bound to device addresses and replayed as CUDA graphs."""

import ctypes
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from qrun._artifact import Image
from qrun._devices.cuda_collectives import Collectives, Transfer
from qrun._devices.cuda_driver import Driver, Handle
from qrun._devices.cuda_memory import Memory
from qrun._plan import COLLECTIVES, TEXT, Argument, Condition, Extent, Launch

_GRAPHS_KEPT = 256  # for each program: only some ranks may run one, and all must drop the same shapes
Counts = Mapping[str, int]


def _load(driver: Driver, image: Image) -> dict[str, Handle]:
    kernels, load = image.plan.kernels, partial(driver.load, image.kernels)
    if not any(kernel.file.endswith(".ptx") for kernel in kernels.values()):
        return {name: load(kernel) for name, kernel in kernels.items()}
    with ThreadPoolExecutor() as pool:  # the driver compiles each, the first time that it meets it
        return dict(zip(kernels, pool.map(load, kernels.values()), strict=True))


class Program:
    def __init__(
        self, driver: Driver, image: Image, memory: Memory, collectives: Collectives | None = None, overlap: bool = True
    ) -> None:
        self._collectives = collectives
        self._driver, self._plan, self._memory, self._overlap = driver, image.plan, memory, overlap
        self._functions = _load(driver, image)
        # Each distinct argument has one cell, which all its launches point to. A step rewrites only its own.
        self._cells: dict[Argument, ctypes.Array[ctypes.c_char]] = {}
        self._graphs: dict[str, OrderedDict[tuple[int, ...], Handle | None]] = defaultdict(OrderedDict)
        self.use(TEXT)

    def use(self, name: str) -> None:
        self.close()
        self._programs = self._plan.programs | {TEXT: self._plan.programs[name]}
        self._conditions: dict[str, list[Condition]] = {}
        self._chosen: dict[tuple[str, tuple[bool, ...]], list[tuple[Launch, ctypes.Array[ctypes.c_void_p]]]] = {}

    def run(self, counts: Counts, inputs: Mapping[str, int], program: str = TEXT) -> None:
        """Queue a step. Equal counts must come with equal input addresses.

        A graph costs more to build than a step costs to launch, so a shape gets one when it comes a second time.
        NCCL needs all the ranks to do so in the same step, so they must all have the same counts.
        """
        if self._collectives and not self._collectives.in_graphs:
            self._launch_all(program, counts, inputs)
            return
        graphs, shape = self._graphs[program], tuple(counts.values())
        if shape not in graphs:
            graphs[shape] = None
            if len(graphs) > _GRAPHS_KEPT and (oldest := graphs.popitem(last=False)[1]) is not None:
                self._driver.discard(oldest)
            self._launch_all(program, counts, inputs)
            return
        if graphs[shape] is None:
            graphs[shape] = self._driver.capture(partial(self._launch_all, program, counts, inputs))
        graphs.move_to_end(shape)
        self._driver.replay(graphs[shape])

    def close(self) -> None:
        while self._graphs:
            for graph in self._graphs.popitem()[1].values():
                if graph is not None:
                    self._driver.discard(graph)

    def _launch_all(self, program: str, counts: Counts, inputs: Mapping[str, int]) -> None:
        for name, count in counts.items():
            struct.pack_into("<i", self._cell(Argument("count", name)), 0, count)
        for name, address in inputs.items():
            struct.pack_into("<Q", self._cell(Argument("input", name)), 0, address)
        configs: dict[tuple[str, tuple[Extent, ...], bool], Handle] = {}
        after_kernel, transfers = False, list[Transfer]()
        for launch, parameters in self._choose(program, counts):
            if launch.kernel in COLLECTIVES:
                after_kernel = False
                transfers.append(self._transfer(launch, counts))
                continue
            if transfers:
                self._flush(transfers)
            kernel = self._plan.kernels[launch.kernel]
            # Kernels read the step's inputs before they wait, so the first must follow the upload in full.
            key = launch.kernel, launch.grid, self._overlap and kernel.overlaps and after_kernel
            if key not in configs:
                grid = [size * (-(-counts[by] // per) if by else 1) + plus for size, by, per, plus in launch.grid]
                configs[key] = self._driver.configure(kernel, [*grid, 1, 1, 1][:3], key[2])
            self._driver.launch(self._functions[launch.kernel], configs[key], ctypes.addressof(parameters))
            after_kernel = True
        if transfers:
            self._flush(transfers)

    def _transfer(self, launch: Launch, counts: Counts) -> Transfer:
        buffer, rows, *ranks = launch.arguments
        size = counts[rows.name] * self._plan.buffers[buffer.name].row_bytes
        return Transfer(launch.kernel, self._memory.buffers[buffer.name], size, [int(rank.value) for rank in ranks])

    def _flush(self, transfers: list[Transfer]) -> None:
        assert self._collectives
        self._collectives.run(transfers)
        transfers.clear()

    def _choose(self, program: str, counts: Counts) -> list[tuple[Launch, ctypes.Array[ctypes.c_void_p]]]:
        launches = self._programs[program]
        if program not in self._conditions:
            self._conditions[program] = list({condition for launch in launches for condition in launch.when})
        conditions = self._conditions[program]
        holds = tuple(low <= counts[of] and (high is None or counts[of] <= high) for of, low, high in conditions)
        if (program, holds) not in self._chosen:
            true = {condition for condition, held in zip(conditions, holds, strict=True) if held}
            self._chosen[program, holds] = [(each, self._bind(each)) for each in launches if true >= set(each.when)]
        return self._chosen[program, holds]

    def _bind(self, launch: Launch) -> ctypes.Array[ctypes.c_void_p]:
        addresses = [ctypes.addressof(self._cell(argument)) for argument in launch.arguments]
        return (ctypes.c_void_p * len(addresses))(*addresses)

    def _cell(self, argument: Argument) -> ctypes.Array[ctypes.c_char]:
        if argument not in self._cells:
            self._cells[argument] = ctypes.create_string_buffer(self._encode(argument))
        return self._cells[argument]

    def _encode(self, argument: Argument) -> bytes:
        memory, (kind, name, value) = self._memory, argument
        match kind:
            case "weight":
                return struct.pack("<Q", memory.weights[name])
            case "buffer":
                return struct.pack("<Q", memory.buffers[name] + value)
            case "cache":
                return struct.pack("<Q", memory.caches[name][int(value)])
            case "cache_map":
                group = self._plan.caches[name]
                rows = memory.shares.of(name) * group.page_bytes[int(value)] // group.row_bytes
                address = memory.caches[name][int(value)]
                return self._driver.tensor_map(address, rows, group.row_bytes, group.page_tokens)
            case "state":
                return struct.pack("<Q", memory.states[int(value)])
            case "tensor_map":
                row_bytes = self._plan.buffers[name].row_bytes
                return self._driver.tensor_map(memory.buffers[name], memory.rows[name], row_bytes, int(value))
            case "int":
                return struct.pack("<i", value)
            case "float":
                return struct.pack("<f", value)
            case "null" | "input" | "count":
                return bytes(8)
