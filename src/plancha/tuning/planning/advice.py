"""From replicas' capacities to a fleet, and what it costs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.progress import progress
from plancha.toolkit.display import print_table
from plancha.toolkit.tables import Json
from plancha.tuning.planning.simulation import Job, Replica, cached_share
from plancha.tuning.planning.sizing import (
    ATTAINMENT,
    Targets,
    capacity,
    round_robin,
    split_capacities,
)


@dataclass(frozen=True)
class Setup:
    quantization: str | None
    kv_cache_dtype: str
    threads: int
    page_bytes: int
    replica: Replica

    @property
    def flags(self) -> str:
        weights = f" --quantization {self.quantization}" if self.quantization else ""
        kv = f" --kv-cache-dtype {self.kv_cache_dtype}" * (self.kv_cache_dtype != "auto")
        return f"--threads {self.threads}{weights}{kv}"

    @property
    def is_lossless(self) -> bool:
        return not self.quantization and self.kv_cache_dtype in ("auto", "float16")


@dataclass(frozen=True)
class Demand:
    """The traffic and targets to plan for, with either a request rate or a number of replicas."""

    jobs: Sequence[Job]
    targets: Targets
    rate: float | None
    replicas: int | None
    core_hour_price: float
    link_bytes: float  # a second

    def fleet(self, threads: int, *rates: float) -> Json | None:
        """A fleet's size and cost, given the request rate of one replica of each pool."""
        if not all(rates):
            return None
        if self.rate:
            counts, rate = [math.ceil(self.rate / each) for each in rates], self.rate
        else:
            total, work = self.replicas or 0, sum(1 / each for each in rates)
            counts = [max(1, round(total / each / work)) for each in rates[1:]]
            counts.insert(0, total - sum(counts))
            rate = min(count * each for count, each in zip(counts, rates, strict=True))
        tokens = rate * statistics.mean(len(job.prompt) + job.output for job in self.jobs)
        cores = sum(counts) * threads
        if not rate:
            return None
        price = cores * self.core_hour_price / 3600 / tokens * 1e6
        return {"replicas": counts, "cores": cores, "rate": rate, "price_per_million": price}


def advise(setups: Sequence[Setup], demand: Demand) -> Json:
    rows: dict[str, Json] = {}
    with progress("Simulating", len(setups)) as advance:
        for setup in setups:
            found = capacity(setup.replica, demand.jobs, demand.targets)
            fleet = demand.fleet(setup.threads, found.rate)
            rows[setup.flags] = {"flags": setup.flags, "replica": asdict(found), "fleet": fleet}
            advance(1)

    def cheapest(among: Sequence[Setup]) -> Setup | None:
        feasible = [each for each in among if rows[each.flags]["fleet"]]
        # Setups are in order of accuracy, which so breaks ties.
        return min(feasible, key=lambda each: _price(rows[each.flags]), default=None)

    best, exact = cheapest(setups), cheapest([each for each in setups if each.is_lossless])
    plan = {
        "simulated": True,
        "shared_prefix_share": cached_share(demand.jobs),
        "setups": list(rows.values()),
        "cheapest": best and rows[best.flags],
        "cheapest_lossless": exact and rows[exact.flags],
    }
    # Two pools may meet targets that no single one does.
    chosen = best or min(setups, key=lambda each: each.replica.steps.layers[1])
    with progress("Simulating two pools, and routing", 2) as advance:
        plan["split"] = _split(chosen, demand)
        advance(1)
        plan["routing"] = best and _routing(best, demand, rows[best.flags]["fleet"]["replicas"][0])
        advance(1)
    return plan


def _price(row: Json) -> float:
    return float(row["fleet"]["price_per_million"])


def _split(setup: Setup, demand: Demand) -> Json:
    transfer = setup.page_bytes / PAGE_TOKENS / demand.link_bytes
    pools = split_capacities(setup.replica, demand.jobs, demand.targets, transfer)
    return {
        "flags": setup.flags,
        "fleet": demand.fleet(setup.threads, *(each.rate for each in pools)),
    }


def _routing(setup: Setup, demand: Demand, replicas: int) -> Json:
    scattered, caches = round_robin(demand.jobs, replicas)
    pages, state_pages = setup.replica.pages * caches, setup.replica.state_pages
    return {
        "caches": caches,
        "prefix_aware_hits": cached_share(demand.jobs, pages, state_pages),
        "round_robin_hits": cached_share(scattered, pages, state_pages),
        "fleet": demand.fleet(
            setup.threads, capacity(setup.replica, scattered, demand.targets).rate
        ),
    }


def describe(plan: Json) -> list[str]:
    """Print the setups, and return the advice."""
    rows = []
    for row in plan["setups"]:
        replica, fleet = row["replica"], row["fleet"]
        sized = [fleet["replicas"][0], fleet["cores"], f"{_price(row):.4f}"] if fleet else "---"
        times = f"{replica['first_token']:.2f} s", f"{replica['per_token']:.3f} s"
        rows.append([row["flags"], f"{replica['rate']:.2f}", *times, *map(str, sized)])
    headings = [
        "Replica",
        "Requests/s",
        "First token",
        "Per token",
        "Replicas",
        "Cores",
        "Per M tokens",
    ]
    title = f"Simulated: the most that a replica takes with {ATTAINMENT:.0%} within the targets"
    print_table(title, headings, rows)

    best, exact, split, routing = (
        plan[key] for key in ("cheapest", "cheapest_lossless", "split", "routing")
    )
    lines = [
        f"Cheapest: {_fleet(best)}, with {best['flags']}"
        if best
        else "No one pool meets the targets."
    ]
    if exact and exact != best:
        lines.append(f"With nothing more quantised: {_fleet(exact)}, with {exact['flags']}")
    pays = split["fleet"] and (not best or _price(split) < _price(best))
    verdict = f"pays, with {split['flags']}" if pays else "does not pay"
    lines.append(f"Splitting prefill from decode {verdict}: {_fleet(split)}")
    lines.append(f"Shared prefixes are {plan['shared_prefix_share']:.0%} of the prompts' tokens.")
    if routing and routing["caches"] > 1:
        lines.append(
            f"Over {routing['caches']} replicas, prefix-aware routing (assumed above) finds "
            f"{routing['prefix_aware_hits']:.0%} cached, and round-robin "
            f"{routing['round_robin_hits']:.0%}: {_fleet(routing)}"
        )
    return lines


def _fleet(row: Json) -> str:
    if not (fleet := row["fleet"]):
        return "the targets are missed"
    return (
        f"{' + '.join(map(str, fleet['replicas']))} replicas for {fleet['rate']:.4g} requests/s, "
        f"at {_price(row):.4f} a million tokens"
    )
