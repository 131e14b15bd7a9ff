"""The processor, and how many cores and how much memory this process may use, container limits included."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def processor_flags(root: Path = ROOT) -> set[str]:
    rows = (line.partition(":") for line in _read(root / "proc/cpuinfo").splitlines())
    return next((set(flags.split()) for name, _, flags in rows if name.strip() in ("flags", "Features")), set())


def usable_cores(root: Path = ROOT) -> int:
    """Physical cores in the affinity mask, within any cgroup quota. A core's second thread adds no speed."""
    topology = root / "sys/devices/system/cpu"
    allowed = os.sched_getaffinity(0)
    cores = len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in allowed})
    for group in _control_groups(root, "cpu"):
        both = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = both.partition(" ")
        if quota.isdigit() and period.isdigit():
            cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def available_memory(root: Path = ROOT) -> int:
    """Bytes that could be touched without swapping or being killed. Cached files count as available."""
    available = 1024 * _statistic(root / "proc/meminfo", "MemAvailable:")
    available = available or os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for group in _control_groups(root, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = _statistic(group / "memory.stat", "anon") or _statistic(group / "memory.stat", "total_rss")
            available = min(available, max(int(limit) - used, 0))
    return available


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders, of cgroup version 1 or 2, whose limits bind this process: its own and all above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _statistic(file: Path, name: str) -> int:
    rows = (line.split() for line in _read(file).splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
