"""The scheduler and the cache without a model: a slot "holds" the tokens that led up to it."""

from concurrent.futures import wait
from dataclasses import dataclass

from hypothesis import strategies as st

from plancha.engine.fair_scheduler import FairScheduler
from plancha.engine.policies import ByPriority
from plancha.kv.host import HostStore
from plancha.kv.manager import KvCacheManager
from plancha.kv.page_table import NO_PAGE
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence
from plancha.kv.tiers import Tiers

PAGE = 4

# With two token values and few stems, prefixes are shared at every length.
prompts = st.builds(
    lambda stem, length, tail: ([stem, 1, 0] * 6)[:length] + tail,
    st.integers(0, 1),
    st.integers(1, 16),
    st.lists(st.integers(0, 1), max_size=4),
)


@dataclass(eq=False, kw_only=True)
class Job(Sequence):
    final_length: int


def job(tokens, output=1, **fields):
    return Job(list(tokens), final_length=len(tokens) + output, **fields)


class Simulation:
    def __init__(
        self, pages=64, max_sequences=8, caching=True, windows=(None,), policy=None, host_pages=0
    ):
        self.pool = PagePool(pages, PAGE, prefix_caching=caching)
        tiers = Tiers(None, host=HostStore(host_pages, self)) if host_pages else None
        self.cache = KvCacheManager(self.pool, windows, tiers=tiers)
        self.policy = policy or ByPriority()
        self.scheduler = FairScheduler(self.cache, max_sequences, self.policy.rank)
        self.memory, self.host = [[None] * PAGE for _ in range(pages)], {}
        self.computed, self.clients = 0, set()

    def offload(self, page, slot):
        self.host[slot] = self.memory[page].copy()

    def reload(self, slot, page):
        self.memory[page] = self.host[slot].copy()

    def cached(self, tokens):
        return self.cache.lookup(job([*tokens, 0])).length

    def step(self, budget):
        scheduler = self.scheduler
        plan = scheduler.schedule(budget, scheduler.max_sequences)
        wait([load.future for load in scheduler.loading.values()])
        spent = sum(end - each.computed for each, end in plan.ends.items())
        self.clients |= {each.client for each in (*scheduler.running, *scheduler.waiting)}
        assert spent <= budget and len(plan.ends) <= scheduler.max_sequences
        if len(self.clients) < 2:
            assert spent == budget - plan.budget
            assert len(scheduler.running) + len(scheduler.loading) <= scheduler.max_sequences
        self.computed += spent
        for source, target in plan.page_copies:
            self.memory[target] = self.memory[source].copy()
        for each, end in plan.ends.items():
            assert each.computed < end <= len(each.tokens)
            for group, table in enumerate(each.tables):
                for at in range(each.computed, end):
                    self._page(table, at)[at % PAGE] = group, each.tokens[: at + 1]
        for each in scheduler.running:
            for group, table in enumerate(each.tables):
                first = max(0, each.computed - table.window + 1) if table.window else 0
                for at in range(first, plan.ends.get(each, each.computed)):
                    assert self._page(table, at)[at % PAGE] == (group, each.tokens[: at + 1])
        scheduler.commit(plan)

        for each, end in plan.ends.items():
            if end == len(each.tokens):
                each.tokens.append(sum(each.tokens) % 2)
                if len(each.tokens) == each.final_length:
                    scheduler.remove(each)
        assert len(self.held()) + self.pool.available == self.pool.pages, "a page has leaked"
        return plan

    def held(self):
        lists = [table.pages for each in self.scheduler.running for table in each.tables]
        for load in self.scheduler.loading.values():
            lists += [load.prefix, *load.targets]
        return {page for pages in lists for page in pages} - {NO_PAGE}

    def finish(self, *jobs, budget=1000):
        for each in jobs:
            self.scheduler.add(each)
        for _ in range(5000):
            if not self.scheduler.count:
                return
            self.step(budget)
        raise AssertionError("something has starved")

    def _page(self, table, position):
        assert table.pages[position // PAGE] != NO_PAGE
        return self.memory[table.pages[position // PAGE]]
