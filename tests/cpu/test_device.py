"""The device around the kernels: its pool, its memory, and what it refuses."""

import ctypes
import gc
import os
import platform
import re
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cpu.rig import feed, make_image, make_step, matrix, open_device, run
from qcompile import CompileError
from qcompile._stages import AttendStage, Edge, NormStage, ProjectStage, Scaling
from qcompile._targets.cpu import lower
from qcompile_kernels.encoding import Encoding
from qcompile_kernels.toolchains import zig
from qrun import RunError
from qrun._devices import cpu
from qrun._devices.cpu_pool import Pool, Program, open_library
from qrun._plan import Extent, Launch
from qrun._step import Limits
from support.encodings import random_block

PAGE_BYTES = 2 * 16 * 32 * 2  # keys and values of 16 tokens, for one float16 head of 32
PROMPT = make_step([(range(40), 0, [2, 0, 1])], outputs=[39])


@pytest.fixture(scope="module")
def stages():
    rng, ones = np.random.default_rng(0), np.ones(64, np.float32)
    source, attended, normed = feed(rng.standard_normal((200, 128))), Edge("attended", 64), Edge("normed", 64)
    normed, head = replace(normed, rows="outputs"), matrix(random_block(rng, Encoding("int", 4, 32, "f16"), 200, 64)[0])
    return [
        source,
        AttendStage(attended, source.output, 2, 1, 32, 0.2, ones[:16] / 9, None, None, "f16"),
        NormStage(normed, attended, Scaling(ones, 1e-5)),
        ProjectStage(Edge("logits", 200, rows="outputs"), normed, head, None, "store"),
    ]


@pytest.fixture(scope="module")
def image(stages, tmp_path_factory):
    return make_image(stages, tmp_path_factory.mktemp("device"))


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("qrun-cpu")}


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_the_best_instruction_set_of_this_processor_is_chosen(image):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"} <= flags
    avx512 = avx2 and {"avx512f", "avx512dq", "avx512bw", "avx512vl", "avx512_vnni"} <= flags
    best = "avx512" if avx512 else "avx2" if avx2 else "portable"
    assert open_device(image, threads=3).description == f"CPU ({best}, 3 threads)"


def test_a_step_without_outputs_still_fills_the_cache(image):
    device = open_device(image)
    sampled, logits = run(device, make_step([(range(39), 0, [2, 0, 1])], outputs=[]))
    assert sampled.shape == (0,) and logits.shape == (0, 200)
    _, last = run(device, make_step([([39], 39, [2, 0, 1])]))
    np.testing.assert_array_equal(last, run(open_device(image), PROMPT)[1])


@pytest.mark.parametrize("threads", [2, 16])
def test_no_task_is_lost_or_repeated_as_workers_sleep_and_wake(image, threads):
    steps = [make_step([(range(n, 2 * n), 0, range(7))]) for n in (1, 17, 100)]
    wanted = [run(open_device(image, threads=1), step)[1] for step in steps]
    device, rng = open_device(image, threads=threads), np.random.default_rng(threads)
    for index in rng.integers(3, size=1500):
        if rng.random() < 0.05:
            time.sleep(rng.uniform(0, 0.002))
        assert np.array_equal(run(device, steps[index])[1], wanted[index])


def test_idle_workers_sleep_and_end_with_the_device(image):
    others = workers()
    closed, forgotten = open_device(image, threads=3), open_device(image, threads=3)
    run(closed, PROMPT)
    own = workers() - others
    assert len(own) == 4
    deadline = time.monotonic() + 30
    while any(") S " not in Path(f"/proc/self/task/{thread.native_id}/stat").read_text() for thread in own):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    closed.close()
    closed.close()
    del forgotten
    gc.collect()
    assert not own & workers()
    with pytest.raises(RunError, match="closed"):
        closed.submit(PROMPT)


def test_the_cache_is_bounded_by_the_limits_and_by_memory(image, monkeypatch):
    assert open_device(image, context=100).pages == 8 * 7
    monkeypatch.setattr(cpu, "available_memory", lambda: image.weights.stat().st_size + 100 * PAGE_BYTES)
    assert open_device(image, context=10_000).pages == 80


def test_cache_pages_take_memory_only_once_used(image, monkeypatch):
    monkeypatch.setattr(cpu, "available_memory", lambda: 1 << 32)
    before = resident_bytes()
    device = open_device(image, context=1 << 20)
    run(device, make_step([(range(20), 0, [0, device.pages - 1])]))
    assert device.pages * PAGE_BYTES == 1 << 30
    assert resident_bytes() - before < 1 << 26


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("tokens", 200, "token id"),
        ("tokens", -1, "token id"),
        ("slots", 1 << 20, "cache slot"),
        ("pages", 1 << 20, "cache page"),
        ("output_rows", 40, "output row"),
        ("lengths", 49, "page table entry"),
        ("lengths", 0, "page table entry"),
    ],
)
def test_an_index_out_of_range_never_reaches_a_kernel(image, field, value, message):
    values = getattr(PROMPT, field).copy()
    values[-1] = value
    with pytest.raises(RunError, match=message):
        open_device(image).submit(replace(PROMPT, **{field: values}))


def test_a_step_beyond_the_limits_is_refused(image):
    with pytest.raises(RunError, match="40 tokens"):
        open_device(image, tokens=39).submit(PROMPT)


@pytest.mark.parametrize("threads", [0, 10**6])
def test_an_absurd_number_of_threads_is_refused(image, threads):
    with pytest.raises(RunError, match="threads"):
        cpu.CpuDevice(image, Limits(8, 8, 1, 8, threads=threads))


@pytest.mark.parametrize(("file", "size"), [("weights", 1000), ("weights", 0), ("pool.so", 10), ("portable.so", 0)])
def test_a_cut_file_is_named(image, tmp_path, file, size):
    copy = shutil.copytree(image.kernels, tmp_path / "copy")
    os.truncate(copy / file, size)
    with pytest.raises(RunError, match=re.escape(str(copy / file))):
        cpu.CpuDevice(replace(image, kernels=copy, weights=copy / "weights"), Limits(8, 8, 1, 8), "portable")


def test_kernels_replaced_at_the_same_path_are_loaded_afresh(image, tmp_path):
    """The dynamic loader remembers a library by its path, for as long as the process lives."""
    first = open_device(make_image([feed(np.eye(64), "logits")], tmp_path))
    for file in image.kernels.iterdir():
        (tmp_path / file.name).unlink()
        shutil.copy(file, tmp_path)
    second = open_device(replace(image, kernels=tmp_path, weights=tmp_path / "weights"))
    np.testing.assert_array_equal(run(second, PROMPT)[1], run(open_device(image), PROMPT)[1])
    assert run(first, PROMPT)[0].tolist() == [0]


def test_the_other_architecture_builds_and_is_refused_here(stages, tmp_path):
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    with pytest.raises(RunError, match=f"for Linux on {other}, and this is Linux on {platform.machine()}"):
        open_device(make_image(stages, tmp_path, other))


def test_an_unknown_architecture_is_refused(stages):
    with pytest.raises(CompileError, match="riscv64"):
        lower(stages, "riscv64")


def test_a_head_too_large_for_the_stack_is_refused(stages):
    with pytest.raises(CompileError, match="head sizes up to 2048"):
        lower([stages[0], replace(stages[1], head_size=1 << 16), *stages[2:]])


def test_builds_are_reproducible(stages, image):
    for source in lower(stages, platform.machine()).sources[-2:]:
        assert zig.build(source).image == (image.kernels / source.file).read_bytes()


def test_an_extent_adds_its_plus_to_the_tasks(image):
    library, tasks = open_library(image.kernels / "pool.so"), []
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(lambda _, *at: tasks.append(at))
    launch = Launch("record", (), (Extent(2, "tokens", 4, plus=3), Extent(plus=1)))
    program, pool = Program([launch], lambda _: ctypes.cast(kernel, ctypes.c_void_p).value, None), Pool(library, 1)
    for tokens, width in ((9, 9), (1, 5)):
        tasks.clear()
        program.set_counts(tokens=tokens, sequences=1)
        pool.run(program)
        assert sorted(tasks) == list(np.ndindex(width, 2))
