"""One replica in simulated time: the real scheduler, pacer and page pool, and no model."""

import random
from collections.abc import Sequence as Many
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.engine.config import SchedulerConfig
from plancha.engine.pacer import Pacer
from plancha.engine.scheduler import Plan, Scheduler
from plancha.kv.hybrid import manager_for
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence
from plancha.tuning.planning.costs import StepModel


class Job(NamedTuple):
    prompt: list[int]
    output: int
    cache: bytes = b""  # only jobs with the same one share prefixes


@dataclass(frozen=True)
class Replica:
    steps: StepModel
    pages: int
    max_sequences: int = SchedulerConfig.max_num_seqs
    state_pages: int = 0  # of each sequence, if the model has recurrent layers


@dataclass
class Run:
    """A simulation's result: each job's time to its first token, and for each later token."""

    first_token: list[float]
    per_token: list[float]
    seconds: float = 0.0
    cached: int = 0


def poisson(count: int, rate: float, seed: str = "plan") -> list[float]:
    rng = random.Random(seed)
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))


def _scheduler(pages: int, state_pages: int, max_sequences: int) -> Scheduler[Sequence]:
    return Scheduler(manager_for(state_pages, PagePool(pages, PAGE_TOKENS)), max_sequences)


def _commit(scheduler: Scheduler[Sequence], plan: Plan[Sequence]) -> None:
    for sequence, end in plan.ends.items():
        scheduler.cache.plan_checkpoints(sequence, end)
    scheduler.commit(plan)


def simulate(
    replica: Replica, jobs: Many[Job], arrivals: Many[float], *, is_prefilled: bool = False
) -> Run:
    """Run the jobs on one replica. A prompt prefilled elsewhere costs only its last token."""
    scheduler = _scheduler(replica.pages, replica.state_pages, replica.max_sequences)
    pacer = Pacer(most := len(replica.steps.layers) - 1)
    for _ in range(8):  # as in a server that has been up for a while
        pacer.observe(most, replica.steps.layers[most])
    run, places, arrived = Run([0.0] * len(jobs), [0.0] * len(jobs)), dict[Sequence, int](), 0
    while arrived < len(jobs) or places:
        if not places:
            run.seconds = max(run.seconds, arrivals[arrived])
        while arrived < len(jobs) and arrivals[arrived] <= run.seconds:
            scheduler.add(
                sequence := Sequence(jobs[arrived].prompt.copy(), root=jobs[arrived].cache)
            )
            places[sequence], arrived = arrived, arrived + 1

        decoding = sum(each.remaining == 1 for each in scheduler.running)
        plan = scheduler.schedule(1 << 30 if is_prefilled else pacer.budget(decoding))
        spans = [
            (end - 1 if is_prefilled else each.computed, end, each.tables[0].pages)
            for each, end in plan.ends.items()
        ]
        sampled = [each for each, end in plan.ends.items() if end == len(each.tokens)]
        seconds = replica.steps.seconds(spans, len(sampled))
        pacer.observe(sum(end - start for start, end, _ in spans), seconds)
        run.seconds += seconds
        _commit(scheduler, plan)

        for sequence in sampled:
            job, elapsed = jobs[at := places[sequence]], run.seconds - arrivals[at]
            sequence.tokens.append(at)
            if (generated := len(sequence.tokens) - len(job.prompt)) == 1:
                run.first_token[at] = elapsed
                run.cached += sequence.cached or 0
            if generated == job.output:
                run.per_token[at] = (elapsed - run.first_token[at]) / max(1, generated - 1)
                scheduler.remove(sequence)
                del places[sequence]
    return run


def cached_share(jobs: Many[Job], pages: int | None = None, state_pages: int = 0) -> float:
    """The prefix cache's hit rate for jobs that come one at a time, by default with no eviction."""
    total = sum(len(job.prompt) for job in jobs)
    scheduler, cached = _scheduler(pages or total * (1 + state_pages), state_pages, 1), 0
    for job in jobs:
        scheduler.add(sequence := Sequence(job.prompt, root=job.cache))
        _commit(scheduler, scheduler.schedule(total))
        scheduler.remove(sequence)
        cached += sequence.cached or 0
    return cached / total
