"""Finding a cached page by its hash, or the one that best continues a prefix."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

from plancha.kv.page_table import PageHash

Tokens = tuple[int, ...]


class Listing(NamedTuple):
    hash: PageHash
    parent: PageHash
    tokens: Tokens


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class PrefixIndex:
    """A tree of pages, each listed under the hash of the full page before it.

    Siblings are kept sorted by their tokens, so the best match for any tokens is next to the
    place where they would be inserted.
    """

    def __init__(self) -> None:
        self.pages: dict[PageHash, int] = {}
        self.listings: dict[int, Listing] = {}
        self._children: dict[PageHash, list[tuple[Tokens, int]]] = {}

    def add(self, page: int, listing: Listing) -> None:
        insort(self._children.setdefault(listing.parent, []), (listing.tokens, page))
        self.pages[listing.hash] = page
        self.listings[page] = listing

    def discard(self, page: int) -> None:
        if not (listing := self.listings.pop(page, None)):
            return
        del self.pages[listing.hash]
        siblings = self._children[listing.parent]
        del siblings[bisect_left(siblings, (listing.tokens, page))]
        if not siblings:
            del self._children[listing.parent]

    def best_match(self, parent: PageHash, tokens: Tokens) -> tuple[int, int]:
        """How many of the tokens the best page starts with, and that page if there are any."""
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, (tokens,))
        neighbours = siblings[max(at - 1, 0) : at + 1]
        return max(
            ((common_length(theirs, tokens), page) for theirs, page in neighbours), default=(0, 0)
        )
