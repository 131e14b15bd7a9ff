"""What an artifact keeps in GPU memory: its weights, its buffers and its caches."""

import os
from concurrent.futures import ThreadPoolExecutor

from qrun._artifact import Image
from qrun._devices.cuda_driver import Driver
from qrun._errors import RunError
from qrun._step import Limits

_PIECE_BYTES = 8 << 20
_READERS = 12
_RESERVE_BYTES = 512 << 20  # left for graphs, kernels and the driver


class Memory:
    """Device addresses by name. Every part is its own allocation, so a checker can see a stray access."""

    def __init__(self, driver: Driver, image: Image, limits: Limits) -> None:
        plan = image.plan
        counts = {"tokens": limits.tokens, "outputs": limits.outputs}
        self.rows = {name: counts[b.rows] if isinstance(b.rows, str) else b.rows for name, b in plan.buffers.items()}
        sizes = {name: self.rows[name] * buffer.row_bytes for name, buffer in plan.buffers.items()}
        weight_bytes = max(stop for _, stop in image.tensors.values())
        fixed_bytes = weight_bytes + sum(sizes.values())

        free, total = driver.memory()
        allowed = min(int(total * limits.memory_fraction), free - _RESERVE_BYTES)
        cache = plan.caches["kv"]
        useful = limits.sequences * -(-limits.context // cache.page_tokens)
        self.pages = min(useful, (allowed - fixed_bytes) // sum(cache.page_bytes), 2**31 // cache.page_tokens - 1)
        if self.pages < 1:
            raise RunError(
                f"The model needs {fixed_bytes / 2**30:.1f} GiB before any cache, but {driver.name} has "
                f"{free / 2**30:.1f} GiB free and --gpu-memory-utilization allows "
                f"{total * limits.memory_fraction / 2**30:.1f}. Free some memory, raise that, or use a smaller model."
            )

        base = driver.allocate(weight_bytes)
        self.weights = {name: base + start for name, (start, _) in image.tensors.items()}
        self.buffers = {name: driver.allocate(size) for name, size in sizes.items()}
        for name, size in sizes.items():
            driver.zero(self.buffers[name], size)
        self.caches = {"kv": [driver.allocate(self.pages * size) for size in cache.page_bytes]}
        _upload(driver, image, base, weight_bytes)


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
            return len(piece)

        reads = [pool.submit(read, index) for index in range(slots)]
        for index, start in enumerate(starts):
            driver.upload(address + start, ring[index % slots, : reads[index].result()])
            driver.wait()
            if index + slots < len(starts):
                reads.append(pool.submit(read, index + slots))
