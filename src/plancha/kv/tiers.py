"""The tiers below the pool: the host's memory, a folder, and peers.

Pages are loaded on threads of their own, straight into pages of the pool that are held for them.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol
from weakref import WeakKeyDictionary

from plancha.address import Address
from plancha.kv.disk import DiskStore
from plancha.kv.host import HostStore
from plancha.kv.page_table import NO_PAGE, PageHash, PageTable
from plancha.kv.peer_server import PeerServer
from plancha.kv.peers import Peers
from plancha.kv.sequence import Sequence

logger = logging.getLogger(__name__)

MAX_LOADS = 16
# Each of a sequence's pages looks this much older than the last, so that its end is dropped first.
_PAGE_SECONDS = 0.001
# For fewer pages than this, peers are asked only if one is said or known to have them.
_WORTH_ASKING = 2


class PageMemory(Protocol):
    """Any thread may use it."""

    def page(self, index: int) -> memoryview: ...

    def write_page(self, index: int, content: bytes | memoryview) -> None: ...


@dataclass(eq=False)
class Tiers:
    memory: PageMemory
    disk: DiskStore | None = None
    host: HostStore | None = None
    peers: Peers | None = None
    server: PeerServer | None = None

    def __post_init__(self) -> None:
        self.loaders = ThreadPoolExecutor(MAX_LOADS, "kv-loader")
        self._stamps: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    @property
    def address(self) -> Address | None:
        """Where peers can fetch from this server."""
        return self.server.address if self.server else None

    def close(self) -> None:
        self.loaders.shutdown(cancel_futures=True)
        for tier in (self.disk, self.peers, self.server):
            if tier:
                tier.close()

    def save(self, sequence: Sequence) -> None:
        """Save the full pages that a running sequence has gained."""
        if sequence.paused_at and self.disk:
            for table in sequence.tables:
                self.disk.discard(table.hash_until(sequence.tokens, sequence.paused_at))
        sequence.paused_at = 0
        if all(table.saved == table.published for table in sequence.tables):
            return
        if self.host:
            self.host.keep(_full_pages(sequence))
        for table in sequence.tables:
            if not self.disk:
                table.saved = table.published
            elif not self._write(self.disk, table, self._stamp(sequence)):
                break

    def save_paused(self, sequence: Sequence) -> None:
        """Save its last, unfilled page too, so that nothing has to be computed again."""
        self.save(sequence)
        size = sequence.tables[0].page_tokens
        end = min(sequence.computed, sequence.retention.exact(size))
        if not (end % size and (self.host or self.disk)):
            return
        sequence.paused_at = end
        last = [
            (table.hash_until(sequence.tokens, end), page)
            for table in sequence.tables
            if (page := table.pages[end // size]) != NO_PAGE
        ]
        if self.host:
            self.host.keep(_full_pages(sequence) + last)
        if self.disk:
            for page_hash, page in last:
                self.disk.write(page_hash, self.memory.page(page), self._stamp(sequence))

    def _stamp(self, sequence: Sequence) -> float:
        if not sequence.tables[0].saved:  # it has just been admitted
            self._stamps[sequence] = time.time()
        return self._stamps[sequence]

    def _write(self, disk: DiskStore, table: PageTable, first_stamp: float) -> bool:
        for at in range(table.saved, table.published):
            page_hash, page = table.hashes[at], table.pages[at]
            stamp = first_stamp - at * _PAGE_SECONDS
            is_done = page == NO_PAGE or (at < table.reused and disk.renew(page_hash, stamp))
            if not (is_done or disk.write(page_hash, self.memory.page(page), stamp)):
                return False
            table.saved = at + 1
        return True


def _full_pages(sequence: Sequence) -> list[tuple[PageHash, int]]:
    return [
        (table.hashes[at], table.pages[at])
        for at in range(sequence.tables[0].published)
        for table in sequence.tables
        if table.pages[at] != NO_PAGE
    ]


@dataclass(eq=False)
class Load:
    """One search of the tiers, for a sequence that waits meanwhile."""

    tiers: Tiers
    sequence: Sequence
    cached: int  # tokens that the pool already has
    limit: int  # tokens that may be supplied
    prefix: list[int] = field(default_factory=list)  # cached pages, held so that they stay
    targets: list[list[int]] = field(default_factory=list)  # pages to fill, for each group
    future: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self._size = size = self.sequence.tables[0].page_tokens
        self.shareable = min(len(self.sequence.tokens), self.sequence.retention.exact(size))
        self._first = self.cached // size
        self._ends: dict[int, int] = {}  # for each target that is filled, where its tokens end
        self._lock = threading.Lock()
        self._is_stopped = False

    def is_worth_starting(self) -> bool:
        """Whether anything between its two positions could be found."""
        cached, tiers = self.cached, self.tiers
        is_stored = (tiers.disk or tiers.host) and (
            (self._first + 1) * self._size <= self.shareable or cached < self.sequence.paused_at
        )
        return cached < self.limit and bool(is_stored or self.is_worth_asking(cached))

    def is_worth_asking(self, position: int) -> bool:
        least = 1 if self.sequence.source or self.sequence.loadable else _WORTH_ASKING * self._size
        return self.tiers.peers is not None and self.limit - position >= least

    def page_counts(self) -> list[int]:
        """How many targets each group needs. A sliding group's are reused in a ring."""
        count = -(-self.limit // self._size) - self._first
        return [
            min(count, -(-table.window // self._size) + 1) if table.window else count
            for table in self.sequence.tables
        ]

    def start(self, token_seconds: float) -> None:
        for table in self.sequence.tables:
            table.hash_pages(self.sequence.tokens, self.shareable // self._size)
        self.future = self.tiers.loaders.submit(self._run, token_seconds * self._size)

    def stop(self) -> dict[int, int]:
        """No target is written after this. Returns where the tokens of each filled one end."""
        with self._lock:
            self._is_stopped = True
        return self._ends

    def _run(self, page_seconds: float) -> None:
        """The first group decides how long a prefix there is, and the others follow it."""
        size, limit = self._size, self.limit
        try:
            for group, table in enumerate(self.sequence.tables):
                visible = table.first_visible(limit - limit % size) if group else 0
                start = max(self._first, visible) * size
                reached = self._load_stored(group, start, limit)
                if self.is_worth_asking(reached) or (group and reached < limit):
                    reached = max(reached, self._fetch(group, reached, limit, page_seconds))
                limit = (
                    min(limit, reached)
                    if group
                    else self._usable(min(limit, reached), page_seconds)
                )
                if limit <= self.cached:
                    return
        except Exception:
            logger.exception("Cached pages could not be loaded, and will be computed")

    def _usable(self, reached: int, page_seconds: float) -> int:
        """How much of the first group's prefix a sequence could start from."""
        return reached

    def _load_stored(self, group: int, position: int, limit: int) -> int:
        """Returns the position up to which the host and the disk had pages."""
        size, paused_at = self._size, self.sequence.paused_at
        while position < limit and position % size == 0:
            ends = [position + size] * (position + size <= self.shareable)
            ends += [paused_at] * (position < paused_at < position + size)
            if not (end := next((end for end in ends if self._load_page(group, end)), None)):
                break
            position = end
        return position

    def _load_page(self, group: int, end: int) -> bool:
        host, disk = self.tiers.host, self.tiers.disk
        page_hash = self.sequence.tables[group].hash_until(self.sequence.tokens, end)
        if host and page_hash in host:
            return self._fill(group, end, partial(host.reload, page_hash))
        content = disk and disk.read(page_hash)
        return bool(content and self._fill(group, end, partial(self._write, content)))

    def _fetch(self, group: int, position: int, limit: int, page_seconds: float) -> int:
        if not self.tiers.peers or self._is_stopped:
            return position
        position -= position % self._size
        table, sequence = self.sequence.tables[group], self.sequence
        # A peer finds each next page by tokens alone, so it is asked afresh where an image begins.
        salted = (at * self._size for at in sorted(table.salts))
        for stop in [*(each for each in salted if position < each < limit), limit]:
            parent, tokens = table.parent(position // self._size), sequence.tokens[position:stop]
            for content in self.tiers.peers.fetch(sequence.source, parent, tokens, page_seconds):
                end = min(position + self._size, stop)
                if not self._fill(group, end, partial(self._write, content)):
                    break
                position = end
            if position < stop:
                break
        return position

    def _write(self, content: memoryview, page: int) -> bool:
        self.tiers.memory.write_page(page, content)
        return True

    def _fill(self, group: int, end: int, write: Callable[[int], bool]) -> bool:
        targets = self.targets[group]
        page = targets[((end - 1) // self._size - self._first) % len(targets)]
        with self._lock:
            if self._is_stopped:
                return False
            self._ends.pop(page, None)
            if is_filled := write(page):
                self._ends[page] = end
            return is_filled
