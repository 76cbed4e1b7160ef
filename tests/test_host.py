import ctypes
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jaxllm import host


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def build(memberships, files):
        for name, text in {"memberships": memberships, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(host, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host, "MOUNT", tmp_path)
    return build


def test_v2_limits_of_an_ancestor_apply_and_page_cache_counts_as_free(cgroups):
    files = {
        "pod/app/memory.max": "max",
        "pod/app/memory.current": 100,
        "pod/app/cpu.max": "max 100000",
        "pod/memory.max": 5000,
        "pod/memory.current": 3000,
        "pod/memory.stat": "anon 2300\nactive_file 200\ninactive_file 500",
        "pod/cpu.max": "50000 100000",
    }
    cgroups("0::/pod/app", files)
    assert (host.available_memory(), host.available_cores()) == (2700, 1)


def test_v1_limits_apply_where_a_container_sees_only_its_own_group(cgroups):
    files = {
        "memory/memory.limit_in_bytes": 9000,
        "memory/memory.usage_in_bytes": 1000,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 400",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    cgroups("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc", files)
    assert (host.available_memory(), host.available_cores()) == (8400, 1)


def test_only_the_numa_nodes_of_the_allowed_cores_count(tmp_path, monkeypatch):
    for cpu, node in enumerate([0, 0, 1, 12]):
        (tmp_path / f"cpu{cpu}" / f"node{node}").mkdir(parents=True)
    monkeypatch.setattr(host, "CPUS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 3, 9}, raising=False)
    assert host.numa_nodes() == {0, 12}


def test_without_cgroups_the_machine_is_the_limit(cgroups):
    assert host.available_memory() > 2**20


UNDER_A_LIMIT = """
import mmap, resource, sys, threading
from jaxllm import host
resource.setrlimit(getattr(resource, sys.argv[1]), (6 << 30, 6 << 30))
room = host.available_memory()
pool = mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE)
together = threading.Barrier(17, timeout=60)
for _ in range(16):
    threading.Thread(target=together.wait).start()
together.wait()
print(room)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_available_memory_can_be_mapped_under_a_ulimit_with_room_for_threads(limit):
    room = int(subprocess.check_output([sys.executable, "-c", UNDER_A_LIMIT, limit]))
    assert min(1 << 30, host.available_memory() // 2) < room < 6 << 30


@pytest.mark.parametrize(
    ("settings", "cores"),
    [({b"hw.perflevel0.physicalcpu": 8, b"hw.perflevel1.physicalcpu": 4}, 8), ({}, 12)],
    ids=["performance cores", "a system that has no such setting"],
)
def test_a_mac_counts_its_performance_cores(cgroups, monkeypatch, settings, cores):
    pointers = ctypes.POINTER(ctypes.c_int32), ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *pointers, ctypes.c_size_t)
    def sysctlbyname(name, old, old_size, new, new_size):
        if name not in settings or old_size[0] < 4 or new or new_size:
            return -1
        old[0] = settings[name]
        return 0

    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(host, "os", SimpleNamespace())  # which has no affinity there
    monkeypatch.setattr(host, "psutil", SimpleNamespace(cpu_count=lambda logical: 12))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert host.available_cores() == cores
