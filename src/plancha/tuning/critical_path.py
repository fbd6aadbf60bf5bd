"""A model of a step on more cores than this machine has, from the times of its tasks on one.

It shows whether the work is cut finely and evenly enough. It takes every core to be as fast as
this one alone, so it leaves out the memory's bandwidth, which is what limits decoding.
"""

import heapq
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from plancha.backends.batch import Batch
from plancha.backends.cpu.backend import CpuBackend

# Assumed, not measured: starting a job and waiting for it moves a cache line for each thread, and
# claiming a task may move one.
_JOB_SECONDS, _THREAD_SECONDS, _CLAIM_SECONDS = 1e-6, 60e-9, 100e-9
_RUNS = 3


@dataclass(frozen=True)
class Scaling:
    threads: int
    speed_up: float
    serial_share: float  # of the modelled step, in which one thread works alone
    fewest_tasks: int  # of any job


def model_scaling(backend: CpuBackend, batch: Batch, threads: int) -> Scaling:
    """The speed-up is over the same step as it is cut up for one thread."""
    serial, jobs = _median_times(backend, batch, 1)
    alone = serial + sum(map(sum, jobs))
    serial, jobs = _median_times(backend, batch, threads)
    together = serial + sum(job_seconds(tasks, threads) for tasks in jobs)
    return Scaling(threads, alone / together, serial / together, min(map(len, jobs), default=1))


def job_seconds(tasks: Sequence[float], threads: int) -> float:
    """As the pool runs it: each thread takes its own run, and then from the ends of the others'."""
    bounds = [int(len(tasks) * thread / threads + 0.5) for thread in range(threads + 1)]
    runs = [deque(tasks[bounds[thread] : bounds[thread + 1]]) for thread in range(threads)]
    clocks = [(0.0, thread, thread) for thread in range(threads)]
    for _ in tasks:
        now, thread, source = clocks[0]
        while not runs[source]:
            source = (source + 1) % threads
        seconds = runs[source].popleft() if source == thread else runs[source].pop()
        heapq.heapreplace(clocks, (now + seconds + _CLAIM_SECONDS, thread, source))
    return max(clocks)[0] + _JOB_SECONDS + threads * _THREAD_SECONDS


def _median_times(
    backend: CpuBackend, batch: Batch, threads: int
) -> tuple[float, list[list[float]]]:
    """An interrupt during one task would otherwise look like the job's critical path."""
    serials, runs = zip(*backend.task_times(batch, threads, _RUNS), strict=True)
    jobs = [
        list(map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True)
    ]
    return statistics.median(serials), jobs
