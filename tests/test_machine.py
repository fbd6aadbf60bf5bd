import os
from types import SimpleNamespace

import pytest

from plancha.machine import amd_family, available_memory, may_have_gpu, usable_threads

GIB = 1 << 30


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A function that lays out the files of a machine with 16 cores and 64 GiB free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def lay_out(cgroup, files):
        contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        contents |= {"proc/self/cgroup": cgroup}
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return tmp_path

    return lay_out


@pytest.mark.parametrize(
    ("cgroup", "files", "threads"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_threads_follow_affinity_and_quota(root, cgroup, files, threads):
    assert usable_threads(root(cgroup, files)) == threads


@pytest.mark.parametrize(
    ("cgroup", "files", "gibibytes"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/a/b", {"a/memory.max": 3 * GIB, "a/memory.stat": f"anon {GIB}\nfile {GIB}\n"}, 2),
        ("0::/", {"memory.max": "max", "memory.high": 4 * GIB}, 4),
        ("0::/", {"memory.max": 3 * GIB, "memory.high": "max"}, 3),
        ("0::/a/b", {"a/b/memory.max": 8 * GIB, "a/memory.high": 6 * GIB}, 6),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 5 * GIB}, 5),
    ],
)
def test_memory_follows_the_container(root, cgroup, files, gibibytes):
    assert available_memory(root(cgroup, files)) == gibibytes * GIB


@pytest.mark.parametrize(
    ("device", "expected"), [("nvidiactl", True), ("dxg", True), ("null", False)]
)
def test_a_gpu_is_suspected_from_its_drivers_device(tmp_path, monkeypatch, device, expected):
    monkeypatch.setattr("platform.system", lambda: "Darwin")  # which is no sign of one
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / device).touch()
    assert may_have_gpu(tmp_path) is expected


@pytest.mark.parametrize(("maker", "expected"), [("AuthenticAMD", 26), ("GenuineIntel", 0)])
def test_only_amds_cpus_have_an_amd_family(tmp_path, maker, expected):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(
        f"vendor_id\t: {maker}\ncpu family\t: 26\nmodel\t\t: 2\n"
    )
    assert amd_family(tmp_path) == expected
