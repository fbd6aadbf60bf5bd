"""A sequence's pages in one layer group, and the hashes by which they are cached."""

import hashlib
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

PageHash = bytes

ROOT: PageHash = b""
# Stands for a page that was freed, because no later token attends to it.
NO_PAGE = -1


def page_hash(parent: PageHash, tokens: Sequence[int]) -> PageHash:
    """A hash of all the tokens up to a page's end. A collision would mix up two prompts."""
    return hashlib.sha256(parent + array("I", tokens).tobytes()).digest()


@dataclass
class PageTable:
    page_tokens: int
    root: PageHash  # the first page's parent, which differs between groups
    window: int | None  # how many tokens each sees, itself included
    # Those of the sequence's full pages. They outlast a preemption, so each is computed once.
    hashes: list[PageHash] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)  # from position 0
    # Counts of pages from the first: taken from the cache, offered to it, and saved to a tier.
    reused: int = 0
    published: int = 0
    saved: int = 0
    # By page: what else it depends on than its tokens, which is the images that begin in it.
    salts: Mapping[int, bytes] = field(default_factory=dict)

    def hash_pages(self, tokens: Sequence[int], count: int) -> None:
        """Extend `hashes` to the first `count` pages."""
        size = self.page_tokens
        for at in range(len(self.hashes), count):
            self.hashes.append(page_hash(self.parent(at), tokens[at * size : (at + 1) * size]))

    def parent(self, at: int) -> PageHash:
        """Pages that have the same one are told apart by their tokens alone."""
        before = self.hashes[at - 1] if at else self.root
        salt = self.salts.get(at)
        return hashlib.blake2s(before + salt).digest() if salt else before

    def hash_until(self, tokens: Sequence[int], end: int) -> PageHash:
        """The hash of the page, full or not, whose tokens end at this position."""
        at, rest = divmod(end, self.page_tokens)
        self.hash_pages(tokens, at)
        return page_hash(self.parent(at), tokens[end - rest : end]) if rest else self.hashes[at - 1]

    def first_visible(self, position: int) -> int:
        """The index of the first page that a token at this position attends to."""
        return max(0, position - self.window + 1) // self.page_tokens if self.window else 0
