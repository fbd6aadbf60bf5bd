"""Copies of a recurrent state, from which a later sequence can go on.

A state cannot be cut back to an earlier token, so a prefix is reusable only where one was saved.
They are saved only at the ends of pages.
"""

from collections import Counter
from dataclasses import dataclass, field

from plancha.kv.page_table import PageHash, PageTable
from plancha.kv.sequence import Sequence
from plancha.kv.tiers import Load

# Tokens before a prompt's end. The next turn may part from it in the header of the reply, as many
# templates drop earlier reasoning. Another question about the same text parts from it earlier.
_MARGINS = (16, 256)
# Between regular checkpoints, there are this many times as many pages as a checkpoint has.
_SPACING = 2
# A peer is asked about this many of a prefix's last pages, beside those that have landmarks.
_ASKED_PAGES = 3


def checkpoint_after(sequence: Sequence, pages: int, state_pages: int) -> Sequence:
    """The state after its first pages, in the form of a sequence that fills `state_pages`.

    So the pool, the disk and peers all treat it as they do any other chain of pages.
    """
    table = sequence.tables[0]
    table.hash_pages(sequence.tokens, pages)
    own = PageTable(table.page_tokens, checkpoint_root(table.hashes[pages - 1]), None)
    tokens = [0] * (state_pages * table.page_tokens)
    return Sequence(tokens, len(tokens), [own], source=sequence.source)


def checkpoint_root(last_page: PageHash) -> PageHash:
    """Backwards, a hash is another one, and a search of every page need not compute any."""
    return last_page[::-1]


def landmarks(sequence: Sequence) -> set[int]:
    """Counts of pages after which later prompts are likely to part from this one."""
    size, length = sequence.tables[0].page_tokens, len(sequence.tokens)
    ends = {sequence.first_turn, *(length - margin for margin in _MARGINS)}
    return {end // size for end in ends if end >= size}


def is_regular(pages: int, state_pages: int) -> bool:
    """These bound what is lost where a prompt parts from another at no landmark."""
    return pages % (_SPACING * state_pages) == 0


class Demand:
    """The prefixes that waiting sequences have."""

    def __init__(self) -> None:
        self._counts: Counter[PageHash] = Counter()
        self._hashes: dict[Sequence, list[PageHash]] = {}

    def set(self, sequence: Sequence, pages: int) -> None:
        for each in self._hashes.pop(sequence, ()):
            self._counts[each] -= 1
            if not self._counts[each]:
                del self._counts[each]
        if pages:
            self._hashes[sequence] = sequence.tables[0].hashes[:pages]
            self._counts.update(self._hashes[sequence])

    def branches_after(self, table: PageTable, pages: int) -> bool:
        """Whether one of them has so many of the table's pages, and not the next."""
        last, *following = (self._counts[each] for each in table.hashes[pages - 1 : pages + 1])
        return last > sum(following)


@dataclass(eq=False)
class HybridLoad(Load):
    """Its last list of targets is for the latest checkpoint within the prefix that it finds."""

    state_pages: int = 0
    checkpoint: Sequence | None = None  # once the whole of it has arrived
    _inner: Load | None = field(default=None, init=False)

    def page_counts(self) -> list[int]:
        return [*super().page_counts(), self.state_pages]

    def stop(self) -> dict[int, int]:
        ends = super().stop()
        if self._inner:
            self._inner.stop()
        return ends

    def _usable(self, reached: int, page_seconds: float) -> int:
        last, likely = reached // self._size, landmarks(self.sequence)
        for pages in range(last, self._first, -1):
            checkpoint = checkpoint_after(self.sequence, pages, self.state_pages)
            checkpoint.loadable = end = len(checkpoint.tokens)
            with self._lock:
                if self._is_stopped:
                    break
                self._inner = inner = Load(
                    self.tiers, checkpoint, 0, end, targets=self.targets[-1:]
                )
            loaded = inner._load_stored(0, 0, end)
            is_likely = last - pages < _ASKED_PAGES or pages in likely
            if loaded < end and (is_likely or is_regular(pages, self.state_pages)):
                loaded = inner._fetch(0, loaded, end, page_seconds * pages / self.state_pages)
            if loaded == end:
                self.checkpoint = checkpoint
                return pages * self._size
        return self.cached
