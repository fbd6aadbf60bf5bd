"""Each machine is numbered as its system really lists it."""

import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from plancha import _native, topology
from plancha.backends.cpu.packing import node_shares
from plancha.topology import Core, Placement, default_threads, place_threads, read_cores
from tests.support.backends import native
from tests.support.logits import all_logits, open_model
from tests.support.models import random_tokens

linux_only = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")

RYZEN_7 = {"cores": [(n, n + 8) for n in range(8)]}
CORE_I9 = {
    "cores": [(2 * n, 2 * n + 1) for n in range(8)] + [(n,) for n in range(16, 32)],
    "cpu_atom/cpus": "16-31",
}
CORE_I7_U = {"cores": [(0, 1), (2, 3)] + [(n,) for n in range(4, 12)], "cpu_atom/cpus": "4-11"}
TWO_XEONS = {
    "cores": [(n, n + 32) for n in range(32)],
    "system/node/node0/cpulist": "0-15,32-47",
    "system/node/node1/cpulist": "16-31,48-63",
    "system/node/node2/cpulist": "",  # memory alone
}
RK3588 = {"cores": [(n,) for n in range(8)]} | {
    f"system/cpu/cpu{n}/cpu_capacity": 414 if n < 4 else 1024 for n in range(8)
}
GRAVITON = {"cores": [(n,) for n in range(16)]}


def by_cpu(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


# These have the numbers of machines that the hwloc and util-linux projects have recorded.
CORE_I7_1370P = {
    "cores": [(2 * n, 2 * n + 1) for n in range(6)] + [(n,) for n in range(12, 20)]
} | by_cpu(
    "cpufreq/cpuinfo_max_freq",
    [megahertz * 1000 for megahertz in [5000] * 4 + [5200, 5200, 5000, 5000] * 2 + [3900] * 8],
)
GB10 = {"cores": [(n,) for n in range(20)]} | by_cpu(
    "cpu_capacity", [718] * 5 + [997] * 5 + [731] * 5 + [1017] * 4 + [1024]
)
CORTEX_X3 = {"cores": [(n,) for n in range(8)]} | by_cpu(
    "cpu_capacity", [280] * 3 + [855] * 4 + [1024]
)
TWO_XEONS_4108 = {
    "cores": [(n, n + 16) for n in range(16)],
    "system/node/node0/cpulist": "0-7,16-23",
    "system/node/node1/cpulist": "8-15,24-31",
}
FOUR_OPTERONS = {"cores": [(n,) for n in range(32)]} | {
    f"system/node/node{n}/cpulist": f"{4 * n}-{4 * n + 3}" for n in range(8)
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    def write(layout, allowed=None, quota="max"):
        files = {f"sys/devices/{name}": text for name, text in layout.items() if name != "cores"}
        files |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 100000"}
        for core in layout["cores"]:
            for cpu in core:
                name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
                files[name] = ",".join(map(str, core))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        cpus = set(allowed or (cpu for core in layout["cores"] for cpu in core))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus, raising=False)
        monkeypatch.setattr(topology, "sys", SimpleNamespace(platform="linux"))
        return tmp_path

    return write


def by_default(root):
    return place_threads(default_threads(root), read_cores(root))


def test_each_core_gets_one_thread_and_not_each_hyperthread(lay_out):
    assert by_default(lay_out(RYZEN_7)) == [Placement(core) for core in RYZEN_7["cores"]]


def test_a_lone_core_uses_both_its_hyperthreads(lay_out):
    assert default_threads(lay_out({"cores": [(0, 1)]})) == 2
    assert default_threads(lay_out({"cores": [(0, 1)]}, allowed=[1])) == 1


def test_a_hybrid_intel_uses_its_performance_cores(lay_out):
    root = lay_out(CORE_I9)
    assert by_default(root) == [Placement(core) for core in CORE_I9["cores"][:8]]
    assert place_threads(4, read_cores(root)) == [Placement(tuple(range(16)))] * 4


def test_further_threads_take_efficiency_cores_and_then_hyperthreads(lay_out):
    cores = read_cores(lay_out(CORE_I9))
    assert place_threads(10, cores)[8:] == [Placement((16,), 0, 0.5), Placement((17,), 0, 0.5)]
    assert place_threads(25, cores).count(Placement((0, 1), 0, 0.5)) == 2
    assert place_threads(33, cores) == [Placement()] * 33


def test_efficiency_cores_are_used_where_they_are_most_of_the_machine(lay_out):
    assert [each.speed for each in by_default(lay_out(CORE_I7_U))] == [1] * 2 + [0.5] * 8


def test_arms_little_cores_are_left_out(lay_out):
    assert by_default(lay_out(RK3588)) == [Placement((n,)) for n in range(4, 8)]


def test_efficiency_cores_that_the_kernel_does_not_list_are_known_by_their_clock(lay_out):
    assert by_default(lay_out(CORE_I7_1370P)) == [Placement((n, n + 1)) for n in range(0, 12, 2)]


def test_a_core_whose_hyperthread_is_offline_is_no_efficiency_core(lay_out):
    clocks = by_cpu("cpufreq/cpuinfo_max_freq", [5_200_000, 5_200_000, 5_000_000])
    assert [core.speed for core in read_cores(lay_out({"cores": [(0, 1), (2,)]} | clocks))] == [
        1,
        1,
    ]


@pytest.mark.parametrize(("layout", "cpus"), [(GB10, range(20)), (CORTEX_X3, range(3, 8))])
def test_arms_big_cores_take_shares_by_their_capacity(lay_out, layout, cpus):
    speeds = {(n,): layout[f"system/cpu/cpu{n}/cpu_capacity"] / 1024 for n in cpus}
    assert {each.cpus: each.speed for each in by_default(lay_out(layout))} == speeds


def test_like_cores_are_not_bound(lay_out):
    assert by_default(lay_out(GRAVITON)) == [Placement()] * 16


def test_two_sockets_get_equal_shares(lay_out):
    root = lay_out(TWO_XEONS)
    assert by_default(root) == [Placement((n, n + 32), n // 16) for n in range(32)]
    first, second = (*range(16), *range(32, 48)), (*range(16, 32), *range(48, 64))
    assert place_threads(20, read_cores(root)) == (
        [Placement(first, 0)] * 10 + [Placement(second, 1)] * 10
    )


def test_two_recorded_sockets_get_a_thread_on_each_core(lay_out):
    expected = [Placement((n, n + 16), n // 8) for n in range(16)]
    assert by_default(lay_out(TWO_XEONS_4108)) == expected


def test_a_job_whose_cpuset_spans_two_nodes_uses_both(lay_out):
    root = lay_out(FOUR_OPTERONS, allowed=range(6))
    assert by_default(root) == [Placement((n,), n // 4) for n in range(6)]


def test_a_quota_binds_nothing_as_other_containers_share_the_cores(lay_out):
    assert by_default(lay_out(TWO_XEONS, quota=450000)) == [Placement()] * 4


def test_a_cpuset_counts_its_own_cores(lay_out):
    root = lay_out(TWO_XEONS, allowed=[16, 17, 18, 48, 49])
    assert by_default(root) == [Placement(cpus, 1) for cpus in [(16, 48), (17, 49), (18,)]]


def test_a_sandbox_without_sysfs_counts_every_cpu(lay_out):
    assert by_default(lay_out({"cores": []}, allowed=range(6))) == [Placement()] * 6


@pytest.mark.parametrize(
    ("levels", "threads"),
    [
        ({"Performance": 8, "Efficiency": 2}, 8),
        ({"Performance": 4, "Efficiency": 6}, 4),
        ({"Super": 4, "Performance": 6}, 10),
        ({}, 10),
    ],
)
def test_a_mac_uses_its_performance_cores(lay_out, monkeypatch, levels, threads):
    root, lines = lay_out({"cores": []}, allowed=range(10)), ["hw.physicalcpu: 10"]
    for level, (name, count) in enumerate(levels.items()):
        lines += [f"hw.perflevel{level}.physicalcpu: {count}", f"hw.perflevel{level}.name: {name}"]
    monkeypatch.setattr(topology, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("subprocess.run", lambda *_, **__: SimpleNamespace(stdout="\n".join(lines)))
    assert by_default(root) == [Placement()] * threads


@linux_only
def test_threads_are_really_bound_and_the_caller_is_let_go(tiny_model, monkeypatch):
    def masks():
        return {int(id): os.sched_getaffinity(int(id)) for id in os.listdir("/proc/self/task")}  # noqa: PTH208

    before, tokens, model = masks(), random_tokens(100), open_model(tiny_model)
    expected = all_logits(native(model, threads=1), tokens)
    last = max(before[threading.get_native_id()])
    placements = [Placement((last,), 0, 1), Placement((last,), 0, 0.3), Placement((last,), 1, 1)]
    monkeypatch.setattr(topology, "place_threads", lambda *_: placements)
    backend = native(model, threads=3)
    assert all_logits(backend, tokens).tobytes() == expected.tobytes()
    assert all_logits(backend, tokens, 1).tobytes() == expected.tobytes()
    after = masks()
    assert [after[id] for id in after.keys() - before.keys()] == [{last}] * 2
    assert after[threading.get_native_id()] == before[threading.get_native_id()]


def test_a_large_matrix_is_cut_between_nodes_as_its_tasks_are():
    panels = np.empty((129, 1 << 17), np.uint8)
    assert [len(share) for share in node_shares(panels, 2)] == [64, 65]
    assert node_shares(panels[:24], 2) == []


def test_a_node_that_does_not_exist_is_no_error():
    memory = np.ones(1 << 20, np.uint8)
    _native.place_memory(memory, [63, 1 << 20, -1])
    assert memory.all()


def test_this_machine_has_a_core():
    assert read_cores()[0] == Core(read_cores()[0].cpus, read_cores()[0].node, 1)
    assert 1 <= default_threads() <= os.cpu_count()
