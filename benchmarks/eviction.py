"""What each rule of eviction makes a server compute again, in a pool of 65,536 tokens.

No model runs. A token costs 1 + its position / 4,096, which is about how SmolLM2-360M's time grows.
"""

import heapq
import math
import random
from collections.abc import Iterator

import click
from kv import noise

from plancha.engine.scheduler import Scheduler
from plancha.kv.eviction import Eviction
from plancha.kv.manager import KvCacheManager
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence

_PAGES, _PAGE_TOKENS, _DOUBLE_COST = 2048, 32, 4096
_TURNS, _LONGEST = 500, 16_000


class PrefixesOnly(KvCacheManager):
    fills_gaps = False


# Each with its cache manager, and the settings of its eviction.
RULES = {
    "LRU": (PrefixesOnly, {"double_cost": math.inf, "resists_scans": False}),
    "prefixes only": (PrefixesOnly, {}),
    "as shipped": (KvCacheManager, {}),
}


def conversations(count: int, seed: int, *, are_agents: bool) -> Iterator[list[int]]:
    """With one system prompt. People pause unevenly, and each agent has a pace of its own."""
    rng, system = random.Random(seed), noise(1024, seed)

    def new(now: float, seat: int) -> tuple[float, int, list[int], float]:
        return now + rng.random(), seat, system, rng.lognormvariate(0, 1.2) if are_agents else 1

    waiting = sorted(new(0, seat) for seat in range(count))
    for turn in range(_TURNS):
        now, seat, tokens, pace = heapq.heappop(waiting)
        yield (tokens := tokens + noise(rng.randint(200, 1500), (seed, turn)))
        pause = pace * rng.lognormvariate(0, 0.4 if are_agents else 1)
        is_over = len(tokens) > _LONGEST or rng.random() < 0.08
        heapq.heappush(waiting, new(now, seat) if is_over else (now + pause, seat, tokens, pace))


def questions(hot_share: float, seed: int) -> Iterator[list[int]]:
    """On 40 documents of falling popularity, among one-off prompts."""
    rng, lengths = random.Random(seed), (256, 1024, 4096, 8192)
    documents = [noise(rng.choice(lengths), (seed, at)) for at in range(40)]
    for at in range(_TURNS):
        if rng.random() < hot_share:
            [document] = rng.choices(documents, [1 / rank for rank in range(1, 41)])
            yield document + noise(32, (seed, at, "question"))
        else:
            yield noise(rng.choice(lengths), (seed, at, "scan"))


def cost(prompts: list[list[int]], rule: str, pages: int = _PAGES) -> float:
    manager, settings = RULES[rule]
    pool, total = PagePool(pages, _PAGE_TOKENS), 0.0
    pool.eviction = Eviction(pages, **settings)
    scheduler: Scheduler[Sequence] = Scheduler(manager(pool), 1)
    for prompt in prompts:
        scheduler.add(sequence := Sequence(prompt))
        while sequence.remaining:
            plan = scheduler.schedule(len(prompt))
            start, end = sequence.computed, plan.ends[sequence]
            total += (end - start) * (1 + (start + end) / 2 / _DOUBLE_COST)
            scheduler.commit(plan)
        scheduler.remove(sequence)
    return total


@click.command(help=__doc__)
@click.option("--seeds", default=2, type=click.IntRange(1))
def main(seeds: int) -> None:
    def workloads(seed: int) -> Iterator[tuple[str, Iterator[list[int]]]]:
        for who in ("people", "agents"):
            for count in (8, 14, 24):
                yield f"{count} {who}", conversations(count, seed, are_agents=who == "agents")
        for share in (0.3, 1.0):
            yield f"documents, {share:.0%} popular", questions(share, seed)

    for runs in zip(*map(workloads, range(seeds)), strict=True):
        replays = [list(prompts) for _, prompts in runs]
        least = sum(cost(each, "LRU", pages=1 << 20) for each in replays)
        shares = (sum(cost(each, rule) for each in replays) / least - 1 for rule in RULES)
        again = ", ".join(f"{rule} {share:.0%}" for rule, share in zip(RULES, shares, strict=True))
        click.echo(f"{runs[0][0]:24} over an endless pool's time: {again}")


if __name__ == "__main__":
    main()
