"""What an artifact keeps in GPU memory: its weights, buffers, caches and recurrent state."""

import os
from concurrent.futures import ThreadPoolExecutor

from qrun._artifact import Image
from qrun._devices import cpu_host
from qrun._devices.cuda_driver import Driver
from qrun._errors import RunError
from qrun._pages import divide_memory
from qrun._step import Limits

_PIECE_BYTES = 8 << 20
_READERS = 12
_RESERVE_BYTES = 512 << 20  # left for graphs, kernels and the driver
_HOST_BYTES = 4 << 30  # left for the server and the system, where the GPU shares their memory


class Memory:
    """Device addresses by name. Every part is its own allocation, so a checker can see a stray access."""

    def __init__(self, driver: Driver, image: Image, limits: Limits) -> None:
        plan = image.plan
        self.rows = {name: limits.rows(buffer) for name, buffer in plan.buffers.items()}
        sizes = {name: self.rows[name] * buffer.row_bytes for name, buffer in plan.buffers.items()}
        weight_bytes = max(stop for _, stop in image.tensors.values())
        fixed_bytes = weight_bytes + sum(sizes.values())

        free, total = driver.memory()
        if driver.integrated:
            # The driver takes cached files for used memory, and our own weights are such a file.
            free = max(cpu_host.available_memory() - _HOST_BYTES, 0)
        allowed = min(int(total * limits.memory_fraction), free - _RESERVE_BYTES) // limits.sharers
        self.shares = shares = divide_memory(plan, limits, allowed - fixed_bytes)
        if min(map(shares.of, plan.caches)) < 1:
            needed = fixed_bytes + sum(plan.state_bytes)
            raise RunError(
                f"The model needs {needed / 2**30:.1f} GiB before any cache, but {driver.name} has "
                f"{free / 2**30:.1f} GiB free and --gpu-memory-utilization allows "
                f"{total * limits.memory_fraction / limits.sharers / 2**30:.1f}. Free some memory, raise that, or use "
                "a smaller model. `qcompile MODEL --dry-run` says how to split it among more GPUs."
            )

        base = driver.allocate(weight_bytes)
        _upload(driver, image, base, weight_bytes)
        self.weights = {name: base + start for name, (start, _) in image.tensors.items()}
        self.buffers = {name: driver.allocate(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            driver.zero(self.buffers[name], size)
        self.caches = {
            name: [driver.allocate(shares.of(name) * size) for size in group.page_bytes]
            for name, group in plan.caches.items()
        }
        self.states = [driver.allocate(shares.seats * size) for size in plan.state_bytes]


def _upload(driver: Driver, image: Image, address: int, size: int) -> None:
    """One thread cannot read the file as fast as the bus takes it, so several fill a ring of pinned pieces."""
    starts = range(0, size, _PIECE_BYTES)
    slots = min(len(starts), _READERS)
    ring = driver.allocate_pinned(slots * min(size, _PIECE_BYTES)).reshape(slots, -1)
    with image.weights.open("rb") as file, ThreadPoolExecutor(slots) as pool:

        def read(index: int) -> int:
            piece = ring[index % slots, : size - starts[index]]
            if os.preadv(file.fileno(), [piece.data], image.data_start + starts[index]) != len(piece):
                raise RunError(f"{image.weights} is cut short. Copy or compile the artifact again.")
            if driver.integrated:  # or memory would hold the weights twice
                os.posix_fadvise(file.fileno(), image.data_start + starts[index], len(piece), os.POSIX_FADV_DONTNEED)
            return len(piece)

        reads = [pool.submit(read, index) for index in range(slots)]
        for index, start in enumerate(starts):
            driver.upload(address + start, ring[index % slots, : reads[index].result()])
            driver.wait()
            if index + slots < len(starts):
                reads.append(pool.submit(read, index + slots))
