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


def test_without_cgroups_the_machine_is_the_limit(cgroups):
    assert host.available_memory() > 2**20
