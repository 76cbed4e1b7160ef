"""The memory and the cores that this process may really use, under cgroups and ulimits."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIPS = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")
LOW_PRIORITY = 10  # a niceness; beside a thread that has 0, it gets a tenth of the core
# What a ulimit counts although it takes no RAM: the stacks of threads that are yet to start, the
# heap that glibc reserves for each (up to eight for each CPU), and regions that stay part empty.
LATER_THREADS, STACK_BYTES, ARENA_BYTES, UNUSED_BYTES = 32, 8 << 20, 64 << 20, 512 << 20


def available_memory() -> int:
    """Bytes that can still be taken without swapping, being refused or being killed."""
    available = min([psutil.virtual_memory().available, *_room_under_ulimits()])
    for group in _cgroups("memory"):
        limit = _numbers(group / "memory.max", group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current", group / "memory.usage_in_bytes")
        if limit and used:
            available = min(available, limit[0] - used[0] + _page_cache(group))
    return max(available, 0)


def available_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota; on a Mac, performance cores."""
    cores = _performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _cgroups("cpu"):
        quota = _numbers(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


@functools.cache
def cpu_features() -> str:
    """The processor's architecture, and on Linux the extensions that it has."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = (line for line in lines if line.startswith(("flags", "Features")))
    return f"{platform.machine()} {next(features, '')}"


def numa_nodes() -> set[int]:
    """The NUMA nodes of the cores in the affinity mask. Only Linux names any."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    links = (link for cpu in cpus for link in (CPUS / f"cpu{cpu}").glob("node[0-9]*"))
    return {int(link.name.removeprefix("node")) for link in links}


def lower_priority(thread_id: int) -> None:
    """For good. Only Linux gives each thread a priority of its own in this way."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # it has ended, or its priority is lower already
            os.setpriority(os.PRIO_PROCESS, thread_id, LOW_PRIORITY)


def trim_heap() -> None:
    """glibc keeps freed pages that lie among used ones: over 100 MB of them after loading."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _room_under_ulimits() -> Iterator[int]:
    """`ulimit -v` and `-d` count all of the pool from the start. Only Linux enforces them."""
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used, later = process.memory_info(), UNUSED_BYTES + LATER_THREADS * STACK_BYTES
    arenas = min(max(8 * (os.cpu_count() or 1) - process.num_threads(), 0), LATER_THREADS)
    for kind, taken in (
        (resource.RLIMIT_AS, used.vms + later + arenas * ARENA_BYTES),
        (resource.RLIMIT_DATA, used.data + later),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - taken


def _performance_cores() -> int:
    """0 where the system does not say. A kernel would wait for a task on an efficiency core."""
    cores = ctypes.c_int32(0)  # which a failed call leaves alone
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(cores))
        answer, no_change = (ctypes.byref(cores), ctypes.byref(size)), (None, ctypes.c_size_t(0))
        ctypes.CDLL(None).sysctlbyname(b"hw.perflevel0.physicalcpu", *answer, *no_change)
    return cores.value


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
