"""How much CPU and memory this process may use, in a container or out of one."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")
_OMP_PAUSE_SOFT = 1

_M_ARENA_MAX = -8


def usable_threads(root: Path = ROOT) -> int:
    """The smaller of the affinity mask and the CPU quota, rounded down, and at least one.

    A thread more than the quota allows gets the whole process throttled in mid-step.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for group in _control_groups(root, "cpu"):
        match _words(group / "cpu.max", group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():
                limits.append(max(1, int(quota) // int(period)))
    return min(limit or 1 for limit in limits)


def dismiss_workers() -> None:
    """End the threads that PyTorch's OpenMP keeps for this one, as another may run the steps.

    With more of them than cores, GNU's puts them to sleep after each op, which halves the speed.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def trim_heap() -> None:
    """Hand the system what glibc's allocator has kept of freed memory."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be taken without swapping or meeting the container's limit."""
    limits: list[int] = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        # Past memory.high nothing is killed, but the process is throttled almost to a stop.
        names = "memory.max", "memory.high", "memory.limit_in_bytes"
        for limit in filter(str.isdigit, _words(*(group / name for name in names))):
            # Cached files do not count as used: the kernel drops them under pressure.
            usage = _counters(group / "memory.stat")
            limits.append(int(limit) - usage.get("anon", usage.get("total_rss", 0)))
    return max(0, min(limits))


def processor_name(root: Path = ROOT) -> str:
    """Virtual machines give one name to several generations, so their numbers are added."""
    fields = re.findall(
        r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", text_of(root / "proc/cpuinfo"), re.M
    )
    return " ".join(dict.fromkeys(fields)) or platform.processor() or platform.machine()


def amd_family(root: Path = ROOT) -> int:
    """Zero for any other maker's CPU."""
    found = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", text_of(root / "proc/cpuinfo"))
    return int(found[1]) if found else 0


def may_have_gpu(root: Path = ROOT) -> bool:
    """A quick look for NVIDIA's driver, as importing PyTorch takes seconds."""
    return any((root / "dev" / name).exists() for name in ("nvidiactl", "dxg"))


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, and each keeps what was freed in it."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(_M_ARENA_MAX, 1)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, under either version."""
    for line in text_of(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        yield from (mount / each for each in (group, *group.parents))


def text_of(path: Path) -> str:
    """Empty if the system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(*paths: Path) -> list[str]:
    return [word for path in paths for word in text_of(path).split()]


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, text_of(path).splitlines())}
