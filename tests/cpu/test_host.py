import os

import pytest

from qrun._devices.cpu_host import available_memory, usable_cores

GIB = 1 << 30


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a root with 8 GiB available and 8 cores of two threads, of which the process may use 6 and a half."""

    def make(files):
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        files = files | {siblings.format(cpu): f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(16)}
        for name, text in (files | {"proc/meminfo": "MemFree: 5 kB\nMemAvailable:  8388608 kB"}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        return tmp_path

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(13)))
    return make


def test_without_limits_it_counts_physical_cores_in_the_mask(machine):
    root = machine(
        {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000", "sys/fs/cgroup/memory.max": "max"}
    )
    assert (usable_cores(root), available_memory(root)) == (7, 8 * GIB)


def test_the_tightest_version_2_group_binds(machine):
    root = machine(
        {
            "proc/self/cgroup": "0::/pod/app",
            "sys/fs/cgroup/pod/app/cpu.max": "600000 100000",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/memory.max": str(3 * GIB),
            "sys/fs/cgroup/pod/memory.stat": f"anon {GIB}\nfile {2 * GIB}",
        }
    )
    assert (usable_cores(root), available_memory(root)) == (2, 2 * GIB)


def test_version_1_in_a_container_that_sees_only_its_own_group(machine):
    root = machine(
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(4 * GIB),
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}",
        }
    )
    assert (usable_cores(root), available_memory(root)) == (1, 3 * GIB)


def test_a_bare_root_gives_usable_answers(tmp_path):
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))
    assert available_memory(tmp_path) > 0
