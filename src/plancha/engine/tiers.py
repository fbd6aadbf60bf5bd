"""Moving pages between the pool and the tiers below it. The scheduler sees only a cache."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from plancha.address import Address
from plancha.backends.batch import LocalBackend
from plancha.engine.scheduler import Scheduler, Sequence
from plancha.kv.disk import DiskStore
from plancha.kv.host import HostStore
from plancha.kv.peers import MAX_FETCHES, Pages, Peers
from plancha.kv.pool import PageTable
from plancha.kv.prefix_index import Name, page_name

# Each of a sequence's pages looks this much older than the last, so that its end is dropped first.
_PAGE_SECONDS = 0.001
# How long pages are kept from eviction for a decode server, as in vLLM.
_PROMISE_SECONDS = 30
# For fewer pages than this, peers are asked only if the request names one.
_WORTH_ASKING = 2
_IDLE_WAIT_SECONDS = 0.02


class Tiers:
    def __init__(
        self,
        scheduler: Scheduler[Any],
        backend: LocalBackend,
        store: DiskStore | None = None,
        peers: Peers | None = None,
        address: Address | None = None,
        host: HostStore | None = None,
    ) -> None:
        self.store = store
        self.address = address  # at which peers can fetch from this server
        self.restored = 0  # tokens
        self._peers = peers
        self._scheduler = scheduler
        self._pool = scheduler.pool
        self._backend = backend
        self._host = host
        # The last, unfilled page of each sequence that is paused: where it ends, and its name.
        self._tails: WeakKeyDictionary[Sequence, tuple[int, Name]] = WeakKeyDictionary()
        self._fetches: dict[Sequence, Future[Pages]] = {}
        self._asked_for: WeakSet[Sequence] = WeakSet()
        scheduler.on_preempt = self._keep

    @property
    def fetching(self) -> int:
        """Sequences that are waiting for a peer. Any thread may ask."""
        return sum(not each.done() for each in self._fetches.copy().values())

    def save(self, sequence: Sequence) -> None:
        """Write the full pages that a running sequence has gained."""
        self.forget(sequence)
        table = sequence.table
        if sequence.is_handed_on and self.address:
            end = time.monotonic() + _PROMISE_SECONDS
            self._pool.eviction.promised |= dict.fromkeys(table.pages, end)
        if self._host and table.saved < len(table.names):
            self._host.keep(self._listed(table))
        tail = self._tails.pop(sequence, None)
        if not self.store:
            table.saved = len(table.names)
            return
        if tail:
            self.store.discard(tail[1])
        table.stamp = table.stamp or time.time()
        for at in range(table.saved, len(table.names)):
            name, page, stamp = table.names[at], table.pages[at], table.stamp - at * _PAGE_SECONDS
            is_there = at < table.reused and self.store.renew(name, stamp)
            is_wanted = not is_there and self._pool.name_of(page) == name  # it may be vacated
            if is_wanted and not self.store.write(name, self._backend.page(page), stamp):
                break
            table.saved = at + 1

    def restore(self, budget: int, seconds: float, token_seconds: float) -> int:
        """Bring in the pages of those that could start now. Returns how many of them are ready.

        `token_seconds` is what computing a token costs, which a peer has to beat.
        """
        scheduler, deadline = self._scheduler, time.monotonic() + seconds
        self._tidy()
        budget -= sum(len(each.tokens) - each.computed for each in scheduler.running)
        # All that the step needs is held meanwhile, so that one's pages do not evict another's.
        for each in scheduler.running if scheduler.waiting else ():
            self._pool.extend(each.table, each.slots(each.computed, each.computed + 1))
        tables: list[PageTable] = []
        ready = 0
        for sequence in scheduler.waiting:
            if budget <= 0 or len(scheduler.running) + len(tables) >= scheduler.max_sequences:
                break
            if not (match := scheduler.room_for(sequence)):
                break
            tables.append(self._pool.borrow(match))
            fetch = self._fetches.get(sequence)
            fetched = fetch.result() if fetch and fetch.done() else None
            found = self._restore(sequence, tables[-1], match.length, fetched or {}, deadline)
            if found is None:
                break
            self._pool.extend(tables[-1], sequence.slots(found, found + 1))
            if fetched is not None or not self._is_fetching(
                sequence, tables[-1], found, token_seconds
            ):
                budget -= len(sequence.tokens) - found
                ready += ready == len(tables) - 1
            elif len(tables) - ready >= MAX_FETCHES:
                break
        self._pool.eviction.awaited = {page for table in tables for page in table.pages}
        for table in reversed(tables):
            self._pool.release(table)
        if not (ready or scheduler.running) and self._fetches:
            wait([next(iter(self._fetches.values()))], _IDLE_WAIT_SECONDS)
        return ready

    def forget(self, sequence: Sequence) -> None:
        if fetch := self._fetches.pop(sequence, None):
            fetch.cancel()

    def _tidy(self) -> None:
        now, promised = time.monotonic(), self._pool.eviction.promised
        for page in [page for page, end in promised.copy().items() if end < now]:
            promised.pop(page, None)

    def _restore(
        self, sequence: Sequence, table: PageTable, found: int, fetched: Pages, deadline: float
    ) -> int | None:
        """How many tokens are then cached, or None if time has run out first."""
        size, limit = self._pool.page_tokens, self._scheduler.reusable(sequence)
        tail, _ = self._tails.get(sequence, (0, b""))
        if found == limit and found % size:  # an earlier step may have brought its last page in
            self._pool.follow(table, tuple(sequence.tokens[found - found % size : found]))
        while found < limit:
            start = len(table.pages) * size
            ends = [start + size] if start + size <= len(sequence.tokens) else []
            ends += [
                each for each in (limit if fetched else 0, tail) if found < each < start + size
            ]
            loaded = (end for end in ends if self._load(table, sequence.tokens[start:end], fetched))
            if (end := next(loaded, None)) is None:
                break
            self.restored += min(end, limit) - found
            found = min(end, limit)
            if end % size:
                break
            if found < limit and time.monotonic() > deadline:
                return None
        return found

    def _is_fetching(
        self, sequence: Sequence, table: PageTable, found: int, token_seconds: float
    ) -> bool:
        size, limit = self._pool.page_tokens, self._scheduler.reusable(sequence)
        is_worth_it = limit - found >= (1 if sequence.source else _WORTH_ASKING * size)
        if self._peers and is_worth_it and sequence not in self._asked_for:
            self._asked_for.add(sequence)
            whole = found // size
            parent = table.names[whole - 1] if whole else table.root
            tokens = tuple(sequence.tokens[whole * size : limit])
            self._fetches[sequence] = self._peers.fetch(
                sequence.source, parent, tokens, size * token_seconds
            )
        return found < limit and sequence in self._fetches

    def _load(self, table: PageTable, tokens: list[int], fetched: Pages) -> bool:
        if self._pool.follow(table, tuple(tokens)):
            return True
        if not self._pool.available:
            return False
        name = page_name(table.last_name, tuple(tokens))
        if fill := self._filler(name, fetched):
            self._pool.adopt(table, tuple(tokens), fill)
        return fill is not None

    def _filler(self, name: Name, fetched: Pages) -> Callable[[int], None] | None:
        if self._host and (fill := self._host.filler(name)):
            return fill
        if content := fetched.get(name) or (self.store and self.store.read(name)):
            return lambda page: self._backend.write_page(page, content)
        return None

    def _listed(self, table: PageTable) -> list[tuple[Name, int]]:
        """Its full pages, but for any that were vacated."""
        pages = zip(table.names, table.pages, strict=False)
        return [(name, page) for name, page in pages if self._pool.name_of(page) == name]

    def _keep(self, sequence: Sequence) -> None:
        self.save(sequence)
        table, size = sequence.table, self._pool.page_tokens
        end = min(sequence.computed, sequence.retention.exact(size))
        if not (end % size and (self._host or self.store)):
            return
        name = page_name(table.last_name, tuple(sequence.tokens[end - end % size : end]))
        page, self._tails[sequence] = table.pages[end // size], (end, name)
        if self._host:
            self._host.keep([*self._listed(table), (name, page)])
        if self.store:
            self.store.write(name, self._backend.page(page), table.stamp)
