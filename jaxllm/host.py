"""The memory and the cores that this process may really use, cgroup limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def available_memory() -> int:
    """Bytes that can still be taken without swapping or being killed."""
    available = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _numbers(group / "memory.max", group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current", group / "memory.usage_in_bytes")
        if limit and used:
            available = min(available, limit[0] - used[0] + _page_cache(group))
    return max(available, 0)


def available_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def _cgroups(controller: str) -> Iterator[Path]:
    """The process's cgroup folders and their ancestors, whose limits all apply, in v1 and v2."""
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / folder for folder in (own, *own.parents))


def _page_cache(group: Path) -> int:
    """File pages that count as used, but which the kernel gives back on demand."""
    words = _read(group / "memory.stat").split()
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    return sum(
        stat.get(f"total_{key}", stat.get(key, 0)) for key in ("active_file", "inactive_file")
    )


def _numbers(*files: Path) -> list[int]:
    """The whole numbers in those files that exist; "max" and -1, meaning no limit, are left out."""
    return [int(word) for file in files for word in _read(file).split() if word.isdigit()]


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
