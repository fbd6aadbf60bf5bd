"""Deciding what each step computes. Integers in, a plan out: no arrays, I/O or clock.

A sequence has tokens that are known and tokens that are computed, and each step spends a budget
on closing the gaps, in the order of `running`. A long prompt leaves a token for each that follows.
That order is the order of admission, unless a policy sorts it.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from plancha.address import Address
from plancha.kv.pool import Match, PagePool, PageTable
from plancha.kv.prefix_index import ROOT, Name
from plancha.kv.retention import EVERYTHING, Retention


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    computed: int = 0
    table: PageTable = field(default_factory=PageTable)
    cached: int | None = None  # tokens that the cache supplied when it was first admitted
    preemptions: int = 0
    root: Name = ROOT  # only sequences with the same root share pages
    retention: Retention = EVERYTHING
    priority: int = 0
    source: Address | None = None  # the peer that is said to have its prompt's pages
    is_handed_on: bool = False  # whether a peer will come for them
    is_deferred: bool = False  # whether it must sit out, as its next token cannot be drawn yet

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed, which the cache therefore cannot supply."""
        return len(self.tokens) - 1

    def slots(self, computed: int, end: int) -> int:
        return self.retention.slots(computed, end, len(self.tokens))


S = TypeVar("S", bound=Sequence)


@dataclass
class Plan(Generic[S]):
    ends: dict[S, int] = field(default_factory=dict)  # compute each up to this position
    page_copies: list[tuple[int, int]] = field(default_factory=list)


class Scheduler(Generic[S]):
    """Nothing starves, so long as any one sequence fits the pool: the first is never preempted."""

    def __init__(self, pool: PagePool, max_sequences: int) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        self.running: list[S] = []
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.preemptions = 0
        self.on_preempt: Callable[[S], None] = lambda victim: None  # while it has its pages

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        """Forget a sequence, if it is still here. Not between `schedule` and `complete`."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        elif sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self, budget: int, admissions: int | None = None, most: int = 1 << 30) -> Plan[S]:
        """`admissions` limits how many of those waiting may start, and `most` the whole plan."""
        plan: Plan[S] = Plan()
        preemptions, at = self.preemptions, 0
        seats = self.max_sequences
        if admissions is not None:
            seats = min(seats, len(self.running) + admissions)
        while budget > 0 and len(plan.ends) < most:
            if at == len(self.running) and (
                self.preemptions > preemptions or at >= seats or not self._admit(plan, budget)
            ):
                break
            sequence = self.running[at]
            share = max(1, budget - (len(self.running) - at - 1))
            end = min(len(sequence.tokens), sequence.computed + share)
            if end == sequence.computed or sequence.is_deferred:  # it waits for a draw or a mask
                at += 1
            elif self.pool.extend(sequence.table, sequence.slots(sequence.computed, end)):
                plan.ends[sequence] = end
                budget -= end - sequence.computed
                at += 1
            else:
                self.preempt(self.running[-1])
        return plan

    def complete(self, plan: Plan[S]) -> None:
        for sequence, end in plan.ends.items():
            gained, sequence.computed = end - sequence.computed, end
            # A page that grows by one token a step is published only when it fills or is released.
            if gained > 1 or end % self.pool.page_tokens == 0:
                self._publish(sequence)
            sequence.retention.trim(self.pool, sequence.table, end)

    def reusable(self, sequence: S) -> int:
        """How many of its tokens the cache may supply."""
        return min(sequence.first_wanted, sequence.retention.exact(self.pool.page_tokens))

    def room_for(self, sequence: S, tokens: int = 1, freed: int = 0) -> Match | None:
        """What the cache has for a waiting sequence, if it could compute that many tokens more."""
        match = self.pool.match(sequence.tokens, self.reusable(sequence), sequence.root)
        slots = sequence.slots(match.length, min(len(sequence.tokens), match.length + tokens))
        return match if self.pool.fits(match, slots, freed) else None

    def sort(self, rank: Callable[[S], Any]) -> S | None:
        """Put the lowest ranks first, and return the first that is waiting."""
        # Replaced whole, as other threads read their lengths.
        self.running = sorted(self.running, key=rank)
        self.waiting = OrderedDict.fromkeys(sorted(self.waiting, key=rank))
        return next(iter(self.waiting), None)

    def make_room(self, first: S, victims: list[S]) -> bool:
        """Preempt victims from the last until `first` can start, unless all would not be enough."""
        freed = sum(self.pool.own_pages(victim.table) for victim in victims)
        seats = self.max_sequences - len(self.running)
        if seats + len(victims) < 1 or not self.room_for(first, freed=freed):
            return False
        for victim in reversed(victims):
            if len(self.running) < self.max_sequences and self.room_for(first):
                break
            self.preempt(victim, behind=first)
        return True

    def preempt(self, victim: S, behind: S | None = None) -> None:
        self._publish(victim)
        self.on_preempt(victim)
        self.running.remove(victim)
        self._release(victim)
        self.waiting[victim] = None
        for sequence in filter(None, (victim, behind)):
            self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1
        victim.preemptions += 1

    def _admit(self, plan: Plan[S], budget: int) -> bool:
        sequence = next(iter(self.waiting), None)
        if not sequence or sequence.is_deferred or not (match := self.room_for(sequence, budget)):
            return False
        if self._is_about_to_be_cached(sequence, match.length, plan):
            return False
        shared, end = len(match.shared.pages), min(len(sequence.tokens), match.length + budget)
        table = self.pool.claim(match, sequence.slots(match.length, end))
        if match.partial is not None:
            plan.page_copies.append((match.partial, table.pages[shared]))
        sequence.table, sequence.computed = table, match.length
        if sequence.cached is None:
            sequence.cached = match.length
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _is_about_to_be_cached(self, sequence: S, position: int, plan: Plan[S]) -> bool:
        """Whether this step computes `position` for a prompt that is the same up to there."""
        return (
            self.pool.prefix_caching
            and position
            < min(len(sequence.tokens) - 1, sequence.retention.exact(self.pool.page_tokens))
            and any(
                other.computed <= position < end
                and end - other.computed > 1
                and other.root == sequence.root
                and other.tokens[position] == sequence.tokens[position]
                and other.tokens[:position] == sequence.tokens[:position]
                for other, end in plan.ends.items()
            )
        )

    def _publish(self, sequence: S) -> None:
        exact = sequence.retention.exact(self.pool.page_tokens)
        self.pool.publish(sequence.table, sequence.tokens, min(sequence.computed, exact))

    def _release(self, sequence: S) -> None:
        self._publish(sequence)
        self.pool.release(sequence.table)
        sequence.computed = 0
