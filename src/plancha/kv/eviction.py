"""Which cached page to give up: adaptive replacement (ARC), weighted by the cost of recomputing."""

import math
import time
from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field

from plancha.kv.page_table import PageHash

# The position at which a token's attention costs as much as all else, for a small model.
_DOUBLE_COST_TOKENS = 4096
# A page that has been idle for longer than this share of returns took is unlikely to have one.
_RETURNS_AWAITED = 0.9
# How long pages are kept for a decode server, as in vLLM.
_PROMISE_SECONDS = 30


@dataclass
class _Side:
    size: int = 0  # of its pages, held or idle
    idle: list[tuple[float, int]] = field(default_factory=list)  # worth and page, the least first
    by_age: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the same pages
    # Those lately evicted, each with the time at which it was last used.
    ghosts: OrderedDict[PageHash, int] = field(default_factory=OrderedDict)


@dataclass(slots=True)
class _Entry:
    hash: PageHash
    side: _Side
    worth: float = 0.0
    is_idle: bool = False
    rested: int = 0  # when it was last let go, until that has been learned from


class Eviction:
    """Pages that were used once and pages that were used again are evicted apart.

    So a scan of one-off prompts cannot flush a hot prefix. Whichever side turns out to have lost a
    page too soon is given more room. Within a side, as in AsymCache, pages that are overdue go
    first, and then those that are cheapest to compute again. Time is counted in pages let go.
    """

    def __init__(
        self, capacity: int, double_cost: float = _DOUBLE_COST_TOKENS, *, resists_scans: bool = True
    ) -> None:
        self.once_target = 0
        self.lifespan = float(capacity)  # within which most pages that return do so
        self.double_cost = double_cost
        self.lent: set[int] = set()  # pages that a peer has fetched; any thread may add to it
        self._capacity = capacity
        self._once = _Side()
        self._again = _Side() if resists_scans else self._once
        self._promised = _Side()  # whose worth is the time at which the promise lapses
        self._entries: dict[int, _Entry] = {}
        self._clock = 0
        self.idle = 0

    def is_idle(self, page: int) -> bool:
        return page in self._entries and self._entries[page].is_idle

    def add(self, page: int, page_hash: PageHash) -> None:
        """A page that is held has been published."""
        once, again = self._once, self._again
        side = again if page_hash in once.ghosts or page_hash in again.ghosts else once
        if page_hash in once.ghosts:
            step = max(1, len(again.ghosts) // len(once.ghosts))
            self.once_target = min(self._capacity, self.once_target + step)
            self._learn(once.ghosts.pop(page_hash))
        elif page_hash in again.ghosts:
            step = max(1, len(once.ghosts) // len(again.ghosts))
            self.once_target = max(0, self.once_target - step)
            self._learn(again.ghosts.pop(page_hash))
        self._entries[page] = _Entry(page_hash, side)
        side.size += 1
        while side.ghosts and side.size + len(side.ghosts) > self._capacity:
            side.ghosts.popitem(last=False)

    def discard(self, page: int) -> None:
        self.hold(page)
        if entry := self._entries.pop(page, None):
            entry.side.size -= 1

    def hit(self, page: int) -> None:
        """A page that is held has served another sequence, or is likely to."""
        if (entry := self._entries.get(page)) and entry.rested:
            self._learn(entry.rested)
            entry.rested = 0
        self._move(page, self._again)

    def promise(self, page: int) -> None:
        """A page that is held is to go last, until a peer has fetched it or has taken too long."""
        self.lent.discard(page)
        self._move(page, self._promised)

    def hold(self, page: int) -> None:
        if (entry := self._entries.get(page)) and entry.is_idle:
            del entry.side.idle[bisect_left(entry.side.idle, (entry.worth, page))]
            del entry.side.by_age[page]
            entry.is_idle = False
            self.idle -= 1

    def rest(self, page: int, position: int) -> None:
        """It is no longer held. Computing it again would cost as it does at that position.

        The chance of reuse is taken to halve in a lifespan, so a page that costs twice as much is
        worth as much as one that is so much younger.
        """
        entry = self._entries[page]
        entry.rested = self._clock = self._clock + 1
        doublings = math.log2(1 + position / self.double_cost)
        if entry.side is self._promised:
            entry.worth = time.monotonic() + _PROMISE_SECONDS
        else:
            entry.worth = max(entry.worth, self._clock + self.lifespan * doublings)
        insort(entry.side.idle, (entry.worth, page))
        entry.side.by_age[page] = None
        entry.is_idle = True
        self.idle += 1

    def evict(self) -> int:
        self._end_promises()
        once, again = self._once, self._again
        sides = (once, again) if once.size > self.once_target else (again, once)
        side = next(side for side in (*sides, self._promised) if side.idle)
        _, page = side.idle[0]
        if side is not self._promised:
            oldest = next(iter(side.by_age))
            page = oldest if self._clock - self._entries[oldest].rested > self.lifespan else page
            side.ghosts[self._entries[page].hash] = self._entries[page].rested
        self.discard(page)
        return page

    def _learn(self, rested: int) -> None:
        """A page has returned. Small steps up and down leave the lifespan at its quantile."""
        is_late = self._clock - rested > self.lifespan
        step = (is_late - (1 - _RETURNS_AWAITED)) / self._capacity
        self.lifespan = max(1, self.lifespan * (1 + step))

    def _end_promises(self) -> None:
        promised = self._promised
        while self.lent or (promised.idle and promised.idle[0][0] < time.monotonic()):
            page = self.lent.pop() if self.lent else promised.idle[0][1]
            if self.is_idle(page) and self._entries[page].side is promised:
                self.hold(page)
                self._move(page, self._once)
                self.rest(page, 0)

    def _move(self, page: int, side: _Side) -> None:
        if entry := self._entries.get(page):
            if entry.side is self._promised:
                entry.worth = 0
            entry.side.size -= 1
            entry.side = side
            side.size += 1
