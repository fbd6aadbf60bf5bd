"""Which pages are free, which are in use, and which are worth keeping."""

from collections import Counter
from collections.abc import Callable
from typing import Protocol

from plancha.kv.eviction import Eviction
from plancha.kv.page_table import PageHash
from plancha.kv.prefix_index import Listing, PrefixIndex, Tokens


class Watcher(Protocol):
    """Hears of the full pages that enter the cache, and of any that leave."""

    def stored(self, page: Listing, root: PageHash) -> None: ...

    def removed(self, page_hash: PageHash) -> None: ...

    def cleared(self) -> None: ...


class PagePool:
    """Slots are written once, in order, so what a page has published stays true while it lives."""

    def __init__(self, pages: int, page_tokens: int, *, prefix_caching: bool = True) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.prefix_caching = prefix_caching
        self.references: Counter[int] = Counter()
        self.eviction = Eviction(pages)
        self.index = PrefixIndex()
        self.watcher: Watcher | None = None
        self._untouched = 0  # pages from here on have never been used, and take no memory
        self._blank: list[int] = []

    @property
    def available(self) -> int:
        return self.pages - self._untouched + len(self._blank) + self.eviction.idle

    @property
    def usage(self) -> float:
        """The share of pages that sequences hold. Pages that are only cached do not count."""
        return 1 - self.available / self.pages

    def allocate(self) -> int:
        """Hold a page to write in. One must be available."""
        if self._blank:
            page = self._blank.pop()
        elif self._untouched < self.pages:
            page = self._untouched
            self._untouched += 1
        else:
            page = self.eviction.evict()
            if self.watcher:
                self.watcher.removed(self.index.listings[page].hash)
            self.index.discard(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.references[page] += 1
        self.eviction.hold(page)

    def drop(self, page: int, position: int) -> None:
        """Let go of a page. Its `position` says how costly it would be to recompute."""
        self.references[page] -= 1
        if self.references[page]:
            return
        if page in self.index.listings:
            self.eviction.rest(page, position)
        else:
            self._blank.append(page)

    def publish(self, page: int, listing: Listing, root: PageHash) -> int:
        """Let others find a held page. Returns the one to hold in its place, if it has a twin."""
        self.index.discard(page)
        self.eviction.discard(page)
        length, twin = self.index.best_match(listing.parent, listing.tokens)
        if length == self.page_tokens:  # batch invariance makes the two the same, bit for bit
            self.hold(twin)
            self.drop(page, 0)
            return twin
        if length < len(listing.tokens):
            self.index.add(page, listing)
            self.eviction.add(page, listing.hash)
            if self.watcher and len(listing.tokens) == self.page_tokens:
                self.watcher.stored(listing, root)
        return page

    def discard(self, page: int) -> None:
        """Take a page out of the cache, unless it is held."""
        if not self.references[page]:
            self.index.discard(page)
            self.eviction.discard(page)
            self._blank.append(page)

    def lend(self, parent: PageHash, tokens: Tokens, memory: Callable[[int], memoryview]) -> bytes:
        """A copy of the cached page that starts with these tokens, if any. For any thread.

        A page is unlisted before it is reused, so one that stayed listed was not written over.
        """
        _, page = self.index.best_match(parent, tokens)
        listing = self.index.listings.get(page)
        if not listing or (listing.parent, listing.tokens[: len(tokens)]) != (parent, tokens):
            return b""
        content = bytes(memory(page))
        self.eviction.lent.add(page)
        return content if self.index.listings.get(page) is listing else b""

    def forget(self) -> bool:
        """Empty the cache, unless a sequence holds a page."""
        if self.available < self.pages:
            return False
        self._blank = list(reversed(range(self._untouched)))
        self.eviction = Eviction(self.pages, self.eviction.double_cost)
        self.index = PrefixIndex()
        if self.watcher:
            self.watcher.cleared()
        return True
