"""Which of this machine's cores compute, and which thread runs on each."""

import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from plancha import machine

# Against a performance core, where the system does not say. They are rough, and only set where
# a thread starts: one that is done early takes over the others' tasks.
_ATOM_SPEED, _APPLE_EFFICIENCY_SPEED, _SECOND_THREAD_SPEED = 0.5, 0.3, 0.5
# Cores of one kind differ by a few percent, and Arm's prime and big ones by up to a third.
_ALIKE, _FAST = 0.9, 0.65


class Core(NamedTuple):
    cpus: tuple[int, ...]  # its hardware threads that this process may use; none if not known
    node: int = 0
    speed: float = 1.0


class Placement(NamedTuple):
    """As in csrc/runtime/thread_pool.h."""

    cpus: tuple[int, ...] = ()
    node: int = 0
    speed: float = 1.0


def read_cores(root: Path = machine.ROOT) -> list[Core]:
    """The physical cores that this process may use, the fastest first."""
    cores = _apple_cores() if sys.platform == "darwin" else _linux_cores(root / "sys/devices")
    return sorted(cores, key=lambda core: -core.speed)


def default_threads(root: Path = machine.ROOT) -> int:
    """One for each core worth using, within the CPU quota.

    A core's second hardware thread shares its multipliers and its path to memory. An efficiency
    core holds up every barrier, so those are left out unless they are most of the machine's power.
    One thread alone cannot keep the memory busy, so a lone core uses both of its own.
    """
    cores = read_cores(root)
    fast = [core for core in cores if core.speed >= _FAST]
    is_enough = 2 * sum(core.speed for core in fast) >= sum(core.speed for core in cores)
    return min(max(2, len(fast if is_enough else cores)), machine.usable_threads(root))


def place_threads(count: int, cores: Sequence[Core]) -> list[Placement]:
    """Bind threads no tighter than helps, as other processes may be sharing the machine."""
    cpus = _cpus_of(cores)
    fast = [core for core in cores if core.speed >= _FAST]
    nodes: dict[int, list[Core]] = defaultdict(list)
    for core in fast:
        nodes[core.node].append(core)
    is_uniform = len(nodes) == 1 and len(cores) == len(cpus) and cores[-1].speed >= _ALIKE
    if is_uniform or count > len(cpus):
        return [Placement()] * count
    if count >= len(fast):
        return _one_by_one(count, cores)
    if count <= max(map(len, nodes.values())):
        return [Placement(_cpus_of(fast) if len(fast) < len(cores) else ())] * count
    # A core from each node in turn, so that all their memory is used.
    turns = sorted((turn, node) for node, own in nodes.items() for turn in range(len(own)))
    return [Placement(_cpus_of(nodes[node]), node) for node in sorted(n for _, n in turns[:count])]


def _one_by_one(count: int, cores: Sequence[Core]) -> list[Placement]:
    """Every core gets a thread before any gets a second."""
    turns = sorted(
        (turn, index) for index, core in enumerate(cores) for turn in range(len(core.cpus))
    )
    chosen = [cores[index] for _, index in turns[:count]]
    placements = [
        Placement(c.cpus, c.node, c.speed * (_SECOND_THREAD_SPEED if chosen.count(c) > 1 else 1))
        for c in chosen
    ]
    return sorted(placements, key=lambda each: each.node)


def _cpus_of(cores: Iterable[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core.cpus))


def _linux_cores(devices: Path) -> list[Core]:
    def listed(path: Path) -> set[int]:
        spans = (each.split("-") for each in machine.text_of(path).strip().split(",") if each)
        return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}

    allowed = os.sched_getaffinity(0)
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in sorted(allowed)}
    siblings = {cpu: listed(own / "topology/thread_siblings_list") for cpu, own in folders.items()}
    atoms = listed(devices / "cpu_atom/cpus") or _unlisted_atoms(folders, siblings)
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for cpu in listed(folder / "cpulist")
    }
    capacities = {}
    for cpu, folder in folders.items():
        core = tuple(sorted(siblings[cpu] & allowed | {cpu}))
        capacity = int(machine.text_of(folder / "cpu_capacity") or 1024)
        capacities[core] = 1024 * _ATOM_SPEED if cpu in atoms else capacity
    best = max(capacities.values())
    return [Core(cpus, node_of.get(cpus[0], 0), each / best) for cpus, each in capacities.items()]


def _unlisted_atoms(folders: dict[int, Path], siblings: dict[int, set[int]]) -> set[int]:
    """A kernel that is older than the CPU does not list Intel's efficiency cores.

    They have no hyperthreads, and a lower clock than any core that has.
    """
    threaded = [cpu for cpu, own in siblings.items() if len(own) > 1]
    if len(threaded) in (0, len(siblings)):
        return set()
    clocks = {
        cpu: int(machine.text_of(folder / "cpufreq/cpuinfo_max_freq") or 0)
        for cpu, folder in folders.items()
    }
    least = min(clocks[cpu] for cpu in threaded)
    return {cpu for cpu, clock in clocks.items() if clock < _ALIKE * least}


def _apple_cores() -> list[Core]:
    """macOS counts its cores of each kind, but binds no thread to one."""
    lines = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True, check=False)
    facts = dict(line.partition(": ")[::2] for line in lines.stdout.splitlines())
    total = int(facts.get("hw.physicalcpu", 1))
    slow = sum(
        int(facts[key.removesuffix("name") + "physicalcpu"])
        for key, name in facts.items()
        if key.startswith("hw.perflevel") and name == "Efficiency"
    )
    return [Core(())] * (total - slow) + [Core((), speed=_APPLE_EFFICIENCY_SPEED)] * slow
