"""What the CUDA device uploads for a step, read back from where its kernels would look. No kernel runs."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from emulator.driver import EmulatedDriver
from qrun._artifact import Image
from qrun._devices import cuda, cuda_spans
from qrun._plan import Argument, Buffer, CacheGroup, Launch, Plan
from qrun._request import Request
from qrun._runner import Runner
from qrun._step import Limits

PER_TOKEN = ("tokens", "lengths", "slots", "window_slots", "long_ropes")
PLAN = Plan(
    "sm90",
    vocabulary=9,
    logits_pitch=9,
    kernels={},
    buffers={"sampled": Buffer(4, "outputs"), "logits": Buffer(36, "outputs")},
    caches={"kv": CacheGroup(4, (16,), "f16"), "window": CacheGroup(4, (16,), "f16", window=6)},
    programs={"text": (Launch("all", tuple(Argument("input", name) for name in (*PER_TOKEN, "seats", "starts"))),)},
    capabilities=(90,),
    state_bytes=(16,),
    long_rope=30,
    tile_tokens=1,
)


class MemoryOnly(EmulatedDriver):
    def __init__(self, index):
        self.name, self.capability, self._allocations, self._memory_bytes = "memory", 90, {}, 1 << 30


@pytest.mark.parametrize("short_limit", [0, 2])
def test_every_input_is_where_the_counts_alone_say(monkeypatch, tmp_path, short_limit):
    plan, limits, layouts, steps = PLAN._replace(short_limit=short_limit), Limits(300, 300, 300, 40), {}, []

    def run(counts, addresses, program):
        def read(name, count):
            return device._driver._bytes_from(addresses[name])[: 4 * count].view(np.int32)

        step = steps[-1]
        assert layouts.setdefault(tuple(counts.values()), addresses) == addresses
        spans = cuda_spans.divide(step, plan)
        assert {name: counts[name] for name in spans} == {name: len(rows) for name, rows in spans.items()}
        for name, want in ({name: getattr(step, name) for name in (*PER_TOKEN, "seats", "starts")} | spans).items():
            assert np.array_equal(read(name, want.size), want.reshape(-1))
        for prefix, first in (("", 0), ("window_", np.maximum(step.lengths - 6, 0) // 4)):
            table, starts = read(f"{prefix}pages", 1 << 20), read(f"{prefix}page_starts", len(step.tokens))
            pages, page_starts = getattr(step, f"{prefix}pages"), getattr(step, f"{prefix}page_starts")
            for page in (first, step.positions // 4):
                assert np.array_equal(table[starts + page], pages[page_starts + page])

    monkeypatch.setattr(cuda, "Driver", MemoryOnly)
    monkeypatch.setattr(cuda, "Program", lambda *_: SimpleNamespace(run=run))
    (tmp_path / "weights").write_bytes(bytes(256))
    device = cuda.CudaDevice(Image(plan, tmp_path, tmp_path / "weights", 0, {"w": (0, 256)}), limits)
    submit, device.submit = device.submit, lambda step: (steps.append(step), submit(step))
    runner, chooser = Runner(device, plan, limits), random.Random(0)
    runner.logits_batch([[1] * 40] * 300, step=[37, 1])  # the largest steps that the limits allow
    for key in range(5):
        runner.scheduler.add(key, Request(chooser.choices(range(9), k=chooser.randint(1, 20)), 20))
    while runner.scheduler.busy:
        runner.advance()
    assert len({len(step.pages) for step in steps}) > 10 and len(steps) > len(layouts) + 10
