"""Made-up steps, and timing them on a device."""

import time

import numpy as np

from qrun._errors import RunError
from qrun._plan import Plan
from qrun._step import SAMPLING, Device, Step


def make_step(plan: Plan, sequences: int, new: int, context: int, sampling: bool = True) -> Step:
    """Each sequence brings the last `new` of its `context` tokens. Windows keep all their pages."""
    page_tokens = plan.caches["kv"].page_tokens
    table = -(-context // page_tokens)
    positions = np.tile(np.arange(context - new, context, dtype=np.int32), sequences)
    page_starts = np.repeat(np.arange(sequences, dtype=np.int32) * table, new)
    starts = np.arange(sequences + 1, dtype=np.int32) * new
    slots, pages = page_starts * page_tokens + positions, np.arange(sequences * table, dtype=np.int32)
    return Step(
        tokens=np.arange(sequences * new, dtype=np.int32) * 7 % plan.vocabulary,
        positions=positions,
        lengths=positions + 1,
        slots=slots,
        page_starts=page_starts,
        starts=starts,
        output_rows=starts[1 : 1 + sequences * sampling] - 1,
        sampling=np.zeros(sequences * sampling, SAMPLING),
        pages=pages,
        window_slots=slots,
        window_page_starts=page_starts,
        window_pages=pages,
        seats=np.arange(sequences, dtype=np.int32),
        long_ropes=np.zeros_like(positions),
    )


def require_room(device: Device, plan: Plan, tokens: int) -> None:
    """Made-up steps take pages without asking, and a GPU does not check them."""
    for name, group in plan.caches.items():
        room = (device.window_pages if name == "window" else device.pages) * group.page_tokens
        if room < tokens:
            raise RunError(f"The {name} cache has room for {room:,} tokens, not {tokens:,}. Free some GPU memory.")


def seconds_per_step(device: Device, step: Step, budget: float) -> float:
    """With the next step always queued if the device allows, as when serving."""
    for _ in range(2):  # a GPU builds its graph at the second
        device.submit(step)
        device.collect()
    if device.overlaps:
        device.submit(step)
        device.submit(step)
        device.collect()
    start, count = time.perf_counter(), 0
    while count < 3 or time.perf_counter() - start < budget:
        device.submit(step)
        device.collect()
        count += 1
    elapsed = time.perf_counter() - start
    if device.overlaps:
        device.collect()
    return elapsed / count
