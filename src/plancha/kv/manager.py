"""The cache manager: all that the scheduler knows of the KV cache.

Layers with the same window form a group, and a sequence has a page table for each group.
All groups draw on one pool. A sliding group frees the pages that its window has passed.

As in AsymCache, a prompt also keeps the pages that follow a miss, and computes only the gaps.
"""

import hashlib
from collections import abc
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import TYPE_CHECKING

from plancha.kv.config import CacheConfig
from plancha.kv.page_table import NO_PAGE, PageHash, PageTable
from plancha.kv.pool import PagePool
from plancha.kv.prefix_index import Listing
from plancha.kv.retention import Retention, retention_for
from plancha.kv.sequence import Sequence
from plancha.kv.tiers import Load, Tiers

if TYPE_CHECKING:
    from plancha.kv.events import KvEvents

Windows = abc.Sequence[int | None]  # of each layer group, with those of full attention first


@dataclass
class Match:
    """The longest cached prefix. It holds until the pool next changes."""

    length: int
    shared: list[list[int]]  # each group's whole pages
    partial: list[int]  # each group's page whose start is to be copied, unless there are none
    paged_length: int  # that the keys and values have, even if no recurrent state has it
    checkpoint: list[int] = field(default_factory=list)  # the pages of that state
    later: dict[int, int] = field(default_factory=dict)  # by index: whole pages past the first miss
    tail: tuple[int, int] = 0, NO_PAGE  # the tokens that a page has after those, and that page

    def skips(self, page_tokens: int) -> list[range]:
        """The runs of positions that `later` and `tail` have."""
        runs: list[range] = []
        for start in (at * page_tokens for at in self.later):
            first = runs.pop().start if runs and runs[-1].stop == start else start
            runs.append(range(first, start + page_tokens))
        if runs:
            runs[-1] = range(runs[-1].start, runs[-1].stop + self.tail[0])
        return runs

    def cached(self, page_tokens: int) -> int:
        return self.length + len(self.later) * page_tokens + self.tail[0]


def pages_needed(windows: Windows, context: int, step_tokens: int, page_tokens: int) -> int:
    """The most that one sequence holds."""
    whole = -(-context // page_tokens)
    return sum(
        min(whole, -(-(window + step_tokens) // page_tokens) + 1) if window else whole
        for window in windows
    )


class KvCacheManager:
    """Its methods belong to the engine's thread, unless they say otherwise."""

    state_pages = 0  # that each sequence holds, beside its page tables
    recomputed = 0  # tokens whose keys and values were cached, but whose recurrent state was not

    def __init__(
        self,
        pool: PagePool,
        windows: Windows = (None,),
        config: CacheConfig | None = None,
        tiers: Tiers | None = None,
        events: "KvEvents | None" = None,
    ) -> None:
        self.pool = pool
        self.windows = windows
        self.config = config or CacheConfig()
        self.tiers = tiers
        self.events = pool.watcher = events
        self.restored = 0  # tokens that came from the tiers
        self._size = pool.page_tokens

    @property
    def fills_gaps(self) -> bool:
        """Past a gap, a window or a recurrent state would need what is no longer kept."""
        return list(self.windows) == [None] and not self.state_pages

    def tokens_in(self, pages: int) -> int:
        """How many tokens so many pages hold in every layer."""
        return pages // len(self.windows) * self._size

    def flush_events(self) -> None:
        if self.events:
            self.events.flush()

    def retention_for(self, prompt_length: int) -> Retention:
        return retention_for(self.config.kv_policy, self.config.kv_budget, prompt_length)

    def new_tables(
        self,
        tokens: list[int],
        root: PageHash,
        count: int,
        salts: abc.Mapping[int, bytes] | None = None,
    ) -> list[list[PageTable]]:
        """Tables for sequences that have one prompt, which is hashed once. For any thread."""
        tables = []
        for group, window in enumerate(self.windows):
            own = hashlib.sha256(b"group %d of " % group + root).digest() if group else root
            tables.append(PageTable(self._size, own, window, salts=salts or {}))
            if self.pool.prefix_caching:
                tables[-1].hash_pages(tokens, len(tokens) // self._size)
        return [
            [replace(table, hashes=table.hashes.copy(), pages=[]) for table in tables]
            for _ in range(count)
        ]

    def shareable(self, sequence: Sequence) -> int:
        """Up to which position its pages are the same as any other sequence's would be."""
        return sequence.retention.exact(self._size) if self.pool.prefix_caching else 0

    def reusable(self, sequence: Sequence) -> int:
        """How many of its tokens the cache may supply."""
        return min(sequence.first_wanted, self.shareable(sequence))

    def expect(self, sequence: Sequence, *, is_coming: bool = True) -> None:
        """Hear that a sequence has begun to wait, or that it has left without starting."""

    def awaits_checkpoint(self, sequence: Sequence, match: Match, other: Sequence) -> bool:
        """Whether another prompt is on its way to a state from which this one could start."""
        return False

    def plan_checkpoints(self, sequence: Sequence, end: int) -> list[tuple[int, list[int]]]:
        """Where a step up to `end` is to save its recurrent state, and in which pages."""
        return []

    def lookup(self, sequence: Sequence) -> Match:
        if not sequence.tables:
            [sequence.tables] = self.new_tables(sequence.tokens, sequence.root, 1)
        match = self._match(sequence, self.reusable(sequence))
        if self.fills_gaps and not sequence.two_way_spans:
            self._look_past(sequence, match)
        return match

    def _look_past(self, sequence: Sequence, match: Match) -> None:
        [table], size, index = sequence.tables, self._size, self.pool.index
        limit = min(self.reusable(sequence), sequence.retention.slots(0, 0, len(sequence.tokens)))
        for at in range(match.length // size + 1, limit // size):
            if (page := index.pages.get(table.hashes[at])) is not None:
                match.later[at] = page
        if match.later:
            start = (max(match.later) + 1) * size
            following = tuple(sequence.tokens[start : min(start + size, limit)])
            match.tail = index.best_match(table.parent(start // size), following)

    def _match(self, sequence: Sequence, limit: int) -> Match:
        """A full group must have every page of the prefix, and a sliding one its last window."""
        tables, size = sequence.tables, self._size
        cached, whole = self.pool.index.pages, limit // size
        for table in tables:
            table.hash_pages(sequence.tokens, whole)
            if not table.window:
                whole = next((at for at in range(whole) if table.hashes[at] not in cached), whole)
        sliding, at = [table for table in tables if table.window], whole - 1
        while seeing := [table for table in sliding if table.first_visible(whole * size) <= at]:
            if any(table.hashes[at] not in cached for table in seeing):
                whole = at
            at -= 1

        start, shared = whole * size, []
        for table in tables:
            first = table.first_visible(start)
            shared.append([NO_PAGE] * first + [cached[each] for each in table.hashes[first:whole]])
        following = tuple(sequence.tokens[start : min(start + size, limit)])
        found = [self.pool.index.best_match(table.parent(whole), following) for table in tables]
        rest = min(length for length, _ in found)
        return Match(
            start + rest, shared, [page for _, page in found] if rest else [], start + rest
        )

    def pages_to_start(self, sequence: Sequence, match: Match, end: int) -> int:
        """How many available pages it would take, to compute from a match up to `end`."""
        counts = (self._count(sequence, table, match.length, end) for table in sequence.tables)
        own = sum(counts) - sum(map(len, match.shared)) - len(match.later) + self.state_pages
        return own + self._revived(match)

    def own_pages(self, sequence: Sequence) -> int:
        """How many would become available by releasing it."""
        references = self.pool.references
        paged = sum(references[page] == 1 for table in sequence.tables for page in table.pages)
        return paged + len(sequence.state)

    def claim(self, sequence: Sequence, match: Match) -> list[tuple[int, int]]:
        """Start from a match that fits. Returns copies to make before any page is written."""
        for page in self._hold(match):
            self.pool.eviction.hit(page)
        for table, shared in zip(sequence.tables, match.shared, strict=True):
            table.pages, table.saved = shared, 0
            table.reused = table.published = len(shared)
        tail = [match.tail[1]] if match.tail[0] else []
        copies = self._copy(match.partial + tail, match.length)
        for table, (_, page) in zip(sequence.tables, copies[: len(match.partial)], strict=False):
            table.pages.append(page)
        if match.later:
            pages = sequence.tables[0].pages
            for at in range(len(pages), max(match.later) + 1):
                pages.append(match.later[at] if at in match.later else self.pool.allocate())
            pages += [page for _, page in copies[len(match.partial) :]]
        sequence.computed, sequence.skips = match.length, match.skips(self._size)
        return copies

    def allocate(self, sequence: Sequence, end: int) -> bool:
        """Make room to compute up to `end`. Returns False, having changed nothing, if it cannot."""
        lacking = [
            table
            for table in sequence.tables
            for _ in range(len(table.pages), self._count(sequence, table, sequence.computed, end))
        ]
        if lacking and len(lacking) > self.pool.available:
            return False
        for table in lacking:
            table.pages.append(self.pool.allocate())
        return True

    def commit(self, sequence: Sequence, end: int) -> None:
        """Note that it is computed up to `end`, and free what no later token will read."""
        gained, sequence.computed = end - sequence.computed, end
        # A page that grows by one token a step is published only when it fills or is released.
        if gained > 1 or end % self._size == 0:
            self._publish(sequence)
        if sequence.skips and end == sequence.skips[0].start:
            sequence.computed = end = sequence.skips.pop(0).stop
            sequence.tables[0].published = end // self._size
        if self.tiers:
            self.tiers.save(sequence)
        for table in sequence.tables:
            if table.window:
                self._free(table, range(table.first_visible(end)), 0)
            if unused := sequence.retention.unused(end, self._size, len(table.pages)):
                self._free(table, unused, end)

    def release(self, sequence: Sequence, *, is_paused: bool = False) -> None:
        """Give up its pages, which stay cached. Those of one that is paused go to the tiers."""
        self._publish(sequence)
        if self.tiers and is_paused:
            self.tiers.save_paused(sequence)
        is_promised = sequence.is_handed_on and self.tiers and self.tiers.address
        # A conversation that has come back will probably come back again, for its new pages too.
        has_returned = 2 * (sequence.cached or 0) >= len(sequence.tokens)
        indices = range(max(len(table.pages) for table in sequence.tables))
        # Where gaps can be filled, a page is worth what it alone costs. Elsewhere, and to routers
        # and peers, a late one is of no use without the early ones, so it must go before them.
        is_apart = self.fills_gaps and not (self.events or (self.tiers and self.tiers.server))
        for at in indices if is_apart else reversed(indices):
            for table in sequence.tables:
                if at < len(table.pages) and (page := table.pages[at]) != NO_PAGE:
                    if has_returned:
                        self.pool.eviction.hit(page)
                    if is_promised:
                        self.pool.eviction.promise(page)
                    self.pool.drop(page, at * self._size if is_apart else len(sequence.tokens))
        for table in sequence.tables:
            table.pages.clear()
        sequence.computed, sequence.skips, sequence.loadable = 0, [], None

    def plan_load(self, sequence: Sequence, match: Match) -> Load | None:
        """A search of the tiers for what follows a match, if that is worth it and there is room."""
        if not self.tiers or (sequence.loadable is not None and match.length >= sequence.loadable):
            return None
        load = self._new_load(self.tiers, sequence, match)
        if not load.is_worth_starting():
            return None
        fits = sum(load.page_counts()) + self._revived(match) <= self.pool.available
        return load if fits else None

    def start_load(self, load: Load, match: Match, token_seconds: float) -> None:
        """A peer is given up if it is slower than computing, at `token_seconds` a token."""
        load.prefix = self._hold(match)
        load.targets = [[self.pool.allocate() for _ in range(n)] for n in load.page_counts()]
        load.start(token_seconds)

    def end_load(self, load: Load) -> None:
        """Put what has arrived in the cache, where the next `lookup` finds it."""
        pool, sequence = self.pool, load.sequence
        is_complete, ends = load.future.done(), load.stop()
        held = load.prefix
        for table, targets in zip(sequence.tables, load.targets, strict=False):
            for page in targets:
                is_loaded = page in ends
                held.append(self._list(sequence, table, page, ends[page]) if is_loaded else page)
        for page in reversed(held):
            pool.eviction.hit(page)
            pool.drop(page, len(sequence.tokens))
        length = self.lookup(sequence).length
        self.restored += max(0, length - load.cached)
        sequence.loadable = length if is_complete else load.limit

    def _new_load(self, tiers: Tiers, sequence: Sequence, match: Match) -> Load:
        return Load(tiers, sequence, match.length, self.reusable(sequence))

    def _copy(self, sources: list[int], length: int) -> list[tuple[int, int]]:
        """Each is held until its turn, so that no earlier copy lands on it."""
        copies = []
        for source in sources:
            self.pool.hold(source)
        for source in sources:
            self.pool.drop(source, length)
            copies.append((source, self.pool.allocate()))
        return copies

    def _count(self, sequence: Sequence, table: PageTable, computed: int, end: int) -> int:
        """A table's length for a step. A prompt takes what it can at once, to be sure of it."""
        slots = sequence.retention.slots(computed, end, len(sequence.tokens))
        return -(-(min(slots, max(end, table.window)) if table.window else slots) // self._size)

    def _revived(self, match: Match) -> int:
        return sum(map(self.pool.eviction.is_idle, chain(*match.shared, match.later.values())))

    def _hold(self, match: Match) -> list[int]:
        pages = [page for page in chain(*match.shared, match.later.values()) if page != NO_PAGE]
        for page in pages:
            self.pool.hold(page)
        return pages

    def _publish(self, sequence: Sequence) -> None:
        size, end = self._size, min(sequence.computed, self.shareable(sequence))
        for table in sequence.tables:
            table.hash_pages(sequence.tokens, end // size)
            for at in range(table.published, -(-end // size)):
                if (page := table.pages[at]) != NO_PAGE:
                    table.pages[at] = self._list(sequence, table, page, min(end, (at + 1) * size))
            table.published = end // size

    def _list(self, sequence: Sequence, table: PageTable, page: int, end: int) -> int:
        at = (end - 1) // self._size
        tokens = tuple(sequence.tokens[at * self._size : end])
        listing = Listing(table.hash_until(sequence.tokens, end), table.parent(at), tokens)
        return self.pool.publish(page, listing, table.root)

    def _free(self, table: PageTable, indices: range, length: int) -> None:
        for at in reversed(indices):
            if table.pages[at] == NO_PAGE:  # and so are all before it
                break
            self.pool.drop(table.pages[at], length)
            table.pages[at] = NO_PAGE
