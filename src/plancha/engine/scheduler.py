"""Deciding what each step computes. Integers in, a plan out: no arrays, I/O or clock.

A sequence has tokens that are known and tokens that are computed. A step spends a budget on
closing the gaps, in this order:

1. Each sequence that is decoding gets its one token.
2. The first prompt in line gets half of the rest, so that it always finishes.
3. Prompts that are shorter than it go next, the shortest first.
4. What is left goes to the prompts in line.
"""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import merge
from typing import Generic

from plancha.engine.queue import Key, S, WaitingQueue
from plancha.kv.manager import KvCacheManager, Match
from plancha.kv.sequence import Client
from plancha.kv.tiers import MAX_LOADS, Load

# How many waiting sequences a step may pass over, so that its work does not grow with the queue.
_LOOKAHEAD = 16
# A priority behind any that a request can ask for. Such sequences sit out while any other runs.
BACKGROUND = 1 << 63


@dataclass
class Plan(Generic[S]):
    budget: int  # tokens that are not yet spent
    max_sequences: int
    ends: dict[S, int] = field(default_factory=dict)  # compute each up to this position
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    prompts: list[S] = field(default_factory=list)  # those in `ends` that are not decoding
    passed_over: set[S] = field(default_factory=set)
    unready: dict[S, int] = field(default_factory=dict)  # they could start there, with their images
    is_closed: bool = False  # to those that wait
    has_foreground: bool = False


class Scheduler(Generic[S]):
    """Nothing starves, so long as any one sequence fits the pool: the first is never preempted."""

    def __init__(
        self, cache: KvCacheManager, max_sequences: int, rank: Callable[[S], Key] = lambda _: ()
    ) -> None:
        self.cache = cache
        self.max_sequences = max_sequences
        self.running: list[S] = []  # by rank
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.loading: dict[S, Load] = {}  # they have seats, and wait for a tier
        self.preemptions = 0
        self.token_seconds = 0.01  # what computing a token costs, which a peer has to beat
        self._rank = rank
        self.arrivals = 0
        # The last that did not fit, and the pages that it needs. It spares a lookup in every step.
        self._blocked: tuple[S | None, int] = None, 0

    @property
    def count(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.loading)

    def key(self, sequence: S) -> Key:
        return *self._rank(sequence), sequence.order

    def cached(self, sequence: S) -> int:
        """How many of a waiting sequence's tokens the cache has."""
        return self.cache.lookup(sequence).cached(self.cache.pool.page_tokens)

    def add(self, sequence: S) -> None:
        sequence.order = self.arrivals = self.arrivals + 1
        self._enqueue(sequence)

    def remove(self, sequence: S) -> None:
        """Forget a sequence, if it is still here. Not between `schedule` and `commit`."""
        self.cache.expect(sequence, is_coming=False)
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.loading:
            self.cache.end_load(self.loading.pop(sequence))
        elif sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def rerank(self, sequence: S) -> None:
        """Take note that a waiting sequence's rank has changed."""
        if sequence in self.waiting:
            self.waiting.add(sequence, self.key(sequence), self.waiting.remove(sequence))

    def schedule(self, budget: int, max_sequences: int = 1 << 30) -> Plan[S]:
        plan: Plan[S] = Plan(budget, max_sequences)
        plan.has_foreground = any(each.priority != BACKGROUND for each in self.running)
        for sequence in [each for each, load in self.loading.items() if load.future.done()]:
            self._end_load(sequence)
        self._spend(plan)
        return plan

    def schedule_drafts(self, plan: Plan[S], sequence: S, count: int) -> int:
        """Make room for draft tokens after its chunk. Returns how many; none is committed."""
        count = min(count, max(0, plan.budget))
        if not self.cache.allocate(sequence, plan.ends[sequence] + count):
            return 0
        plan.budget -= count
        return count

    def commit(self, plan: Plan[S]) -> None:
        for sequence, end in plan.ends.items():
            self.cache.commit(sequence, end)
        if plan.prompts:  # what they have published may be of use to it
            self._blocked = None, 0

    def make_room(self, first: S, victims: list[S]) -> None:
        """Preempt victims from the last until `first` can start, unless all would not be enough."""
        if not victims or first.is_deferred or self._can_start(first):
            return
        if self._match_that_fits(first, 1, freed=sum(map(self.cache.own_pages, victims))):
            while victims and not self._can_start(first):
                self.preempt(victims.pop())

    def preempt(self, victim: S) -> None:
        self.running.remove(victim)
        self.cache.release(victim, is_paused=True)
        self.preemptions += 1
        victim.preemptions += 1
        self._enqueue(victim)

    def _clients(self) -> set[Client]:
        return self.waiting.lanes.keys() | {each.client for each in self.running}

    def _spend(self, plan: Plan[S]) -> None:
        self._decode(plan, self.running[:])
        for client in self._clients():
            self._prefill(plan, client)

    def _decode(self, plan: Plan[S], sequences: list[S]) -> None:
        for sequence in sequences:
            if sequence.remaining == 1:
                self._give(plan, sequence, 1, may_preempt=True)

    def _prefill(self, plan: Plan[S], client: Client) -> None:
        for first in self._in_line(plan, client):
            if self._give(plan, first, -(-plan.budget // 2), may_preempt=True):
                for sequence in self._shorter_than(first, plan):
                    self._give(plan, sequence, plan.budget)
                for sequence in self._in_line(plan, client):
                    self._give(plan, sequence, plan.budget)
                break

    def _has_seat(self, client: Client) -> bool:
        return len(self.running) + len(self.loading) < self.max_sequences

    def _victim(self) -> S:
        return self.running[-1]

    def _may_run(self, plan: Plan[S], sequence: S) -> bool:
        sits_out = sequence.priority == BACKGROUND and plan.has_foreground
        return not (sequence.is_deferred or sits_out)

    def _can_start(self, sequence: S) -> bool:
        return self._has_seat(sequence.client) and self._match_that_fits(sequence, 1) is not None

    def _enqueue(self, sequence: S) -> None:
        uncached = len(sequence.tokens) - self.cached(sequence)
        self.cache.expect(sequence)
        self.waiting.add(
            sequence, self.key(sequence), (sequence.priority, uncached, sequence.order)
        )

    def _end_load(self, sequence: S) -> None:
        self.cache.end_load(self.loading.pop(sequence))
        self._enqueue(sequence)

    def _in_line(self, plan: Plan[S], client: Client) -> Iterator[S]:
        return self._prompts(plan, client, self.key, self.waiting.lane(client).by_rank)

    def _shorter_than(self, first: S, plan: Plan[S]) -> Iterator[S]:
        def size(sequence: S) -> Key:
            return sequence.priority, sequence.remaining, sequence.order

        queue = self.waiting.lane(first.client).by_size
        return self._prompts(plan, first.client, size, queue, below=size(first))

    def _prompts(
        self,
        plan: Plan[S],
        client: Client,
        key: Callable[[S], Key],
        queue: list[tuple[Key, S]],
        below: Key | None = None,
    ) -> Iterator[S]:
        """Those that are running or could start, in one order, while there is a budget."""

        def waiting() -> Iterator[tuple[Key, S]]:
            for entry in queue[: plan.budget + _LOOKAHEAD + MAX_LOADS]:
                is_over = plan.is_closed or len(plan.passed_over) >= _LOOKAHEAD
                if is_over or not self._has_seat(client):
                    return
                yield entry

        running = sorted(
            (key(x), x) for x in self.running if x.remaining > 1 and x.client == client
        )
        for place, sequence in merge(running, waiting()):
            if plan.budget <= 0 or (below and place >= below):
                return
            yield sequence

    def _give(self, plan: Plan[S], sequence: S, tokens: int, *, may_preempt: bool = False) -> bool:
        """Add up to this many of its tokens to the plan. Returns whether it could."""
        is_full = len(plan.ends) >= plan.max_sequences and sequence not in plan.ends
        if is_full or plan.budget <= 0 or not self._may_run(plan, sequence):
            return False
        if sequence in self.waiting and not self._admit(plan, sequence, tokens):
            return False
        start = plan.ends.get(sequence, sequence.computed)
        end = sequence.chunk_end(start, tokens)
        while not self.cache.allocate(sequence, end):
            # One that has just been admitted must not publish a page that is yet to be copied.
            if not may_preempt or plan.page_copies or self._free_pages(plan) is sequence:
                return False
        if sequence.remaining > 1 and sequence not in plan.ends:
            plan.prompts.append(sequence)
        plan.ends[sequence] = end
        plan.budget -= end - start
        return True

    def _free_pages(self, plan: Plan[S]) -> S:
        """Take them from a load, or else from one that is running. Returns whose they were."""
        plan.is_closed = True
        if self.loading:
            self._end_load(victim := next(reversed(self.loading)))
        else:
            victim = self._victim()
            plan.budget += plan.ends.pop(victim, victim.computed) - victim.computed
            self.preempt(victim)
        return victim

    def _admit(self, plan: Plan[S], sequence: S, tokens: int) -> bool:
        if plan.is_closed or not self._has_seat(sequence.client) or sequence in plan.passed_over:
            return False
        if not (match := self._match_that_fits(sequence, tokens)):
            plan.is_closed = True  # or smaller ones could keep it out for ever
            return False
        load = self.cache.plan_load(sequence, match)
        # A load could write over a page that this step has yet to copy.
        cannot_load = load and (plan.page_copies or len(self.loading) >= MAX_LOADS)
        if cannot_load or self._is_about_to_be_cached(sequence, match, plan):
            plan.passed_over.add(sequence)
            return False
        if not load and match.length < sequence.ready_from:
            plan.unready[sequence] = match.length
            plan.passed_over.add(sequence)
            return False
        self.waiting.remove(sequence)
        if load:
            self.loading[sequence] = load
            self.cache.start_load(load, match, self.token_seconds)
            return False
        plan.page_copies += self.cache.claim(sequence, match)
        if sequence.cached is None:
            sequence.cached = match.cached(self.cache.pool.page_tokens)
        insort(self.running, sequence, key=self.key)
        return True

    def _match_that_fits(self, sequence: S, tokens: int, freed: int = 0) -> Match | None:
        """What the cache has for a waiting sequence, if it could compute that many tokens more."""
        available, (blocked, needed) = self.cache.pool.available + freed, self._blocked
        if sequence is blocked and needed > available:
            return None
        match = self.cache.lookup(sequence)
        end = sequence.chunk_end(match.length, tokens)
        if (needed := self.cache.pages_to_start(sequence, match, end)) > available:
            self._blocked = sequence, needed
            return None
        return match

    def _is_about_to_be_cached(self, sequence: S, match: Match, plan: Plan[S]) -> bool:
        """Whether this step, or a load, passes the match for a prompt that is the same so far."""
        if any(self.cache.awaits_checkpoint(sequence, match, other) for other in plan.prompts):
            return True
        position = match.paged_length
        if position >= min(len(sequence.tokens) - 1, self.cache.shareable(sequence)):
            return False
        spans: Iterable[tuple[S, int, int]] = [
            *((other, other.computed, plan.ends[other]) for other in plan.prompts),
            *((other, load.cached, load.limit) for other, load in self.loading.items()),
        ]
        own = sequence.tables[0].hash_until(sequence.tokens, position + 1)
        return any(
            start <= position < min(end, self.cache.shareable(other))
            and other.tokens[position] == sequence.tokens[position]
            and other.tables[0].hash_until(other.tokens, position + 1) == own
            for other, start, end in spans
        )
