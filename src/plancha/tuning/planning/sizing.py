"""How many requests a second a replica can take within its targets."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plancha.tuning.planning.simulation import Job, Replica, Run, poisson, simulate

ATTAINMENT = 0.9
# A short run can end before an overload shows, so the rate also stays under the most possible.
_MOST_LOAD = 0.9
_LEAST_LOAD = 1 / 128
_HALVINGS = 6
# With fewer to each replica, a sample of traffic would show nothing but cold caches.
_JOBS_PER_CACHE = 16


class Targets(NamedTuple):
    first_token: float
    per_token: float


@dataclass(frozen=True)
class Capacity:
    rate: float  # 0 if the targets cannot be met even when it is nearly idle
    first_token: float  # the medians at that rate
    per_token: float


def capacity(replica: Replica, jobs: Sequence[Job], targets: Targets) -> Capacity:
    def is_met(run: Run, at: int) -> bool:
        return run.first_token[at] <= targets.first_token and run.per_token[at] <= targets.per_token

    return _search(replica, jobs, is_met, ATTAINMENT)


def split_capacities(
    replica: Replica, jobs: Sequence[Job], targets: Targets, transfer_seconds: float
) -> tuple[Capacity, Capacity]:
    """The capacities of a prefill and a decode replica. A token's KV moves in `transfer_seconds`.

    A client's first token comes from the decode side, so it waits for both. Each may miss for half
    as many as a whole replica may.
    """
    share = (1 + ATTAINMENT) / 2
    wait = min(2 * targets.per_token, targets.first_token / 2)

    def is_prompt(run: Run, at: int) -> bool:
        moved = transfer_seconds * len(jobs[at].prompt)
        return run.first_token[at] + moved + wait <= targets.first_token

    def is_steady(run: Run, at: int) -> bool:
        return run.first_token[at] <= wait and run.per_token[at] <= targets.per_token

    return (
        _search(replica, [job._replace(output=1) for job in jobs], is_prompt, share),
        _search(replica, jobs, is_steady, share, is_prefilled=True),
    )


def round_robin(jobs: Sequence[Job], replicas: int) -> tuple[list[Job], int]:
    """The jobs, assigned in turn to replicas' separate caches, and the number of those caches."""
    caches = max(1, min(replicas, len(jobs) // _JOBS_PER_CACHE))
    return [
        job._replace(cache=b"%d %s" % (at % caches, job.cache)) for at, job in enumerate(jobs)
    ], caches


def _search(
    replica: Replica,
    jobs: Sequence[Job],
    is_met: Callable[[Run, int], bool],
    share: float,
    *,
    is_prefilled: bool = False,
) -> Capacity:
    def attempt(rate: float) -> Capacity:
        run = simulate(replica, jobs, poisson(len(jobs), rate), is_prefilled=is_prefilled)
        holds = sum(is_met(run, at) for at in range(len(jobs))) >= share * len(jobs)
        return Capacity(rate * holds, *map(statistics.median, (run.first_token, run.per_token)))

    most = len(jobs) / simulate(replica, jobs, [0] * len(jobs), is_prefilled=is_prefilled).seconds
    low, high = most * _LEAST_LOAD, most * _MOST_LOAD
    best = attempt(high)
    for _ in range(0 if best.rate else _HALVINGS):
        if (found := attempt(middle := (low + high) / 2)).rate:
            low, best = middle, found
        else:
            high = middle
    return best if best.rate else attempt(low)
