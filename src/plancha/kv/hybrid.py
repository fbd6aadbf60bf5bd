"""The cache manager for a model with recurrent layers.

A running sequence holds pages for its state, beside those of its keys and values. It leaves
checkpoints at landmarks, where a waiting prompt parts from it, and at regular intervals. One more
follows it from page to page, for its next turn or its return from a preemption.
"""

from dataclasses import dataclass, field, replace
from typing import Any, cast

from plancha.kv.checkpoints import (
    Demand,
    HybridLoad,
    checkpoint_after,
    checkpoint_root,
    is_regular,
    landmarks,
)
from plancha.kv.manager import KvCacheManager, Match
from plancha.kv.sequence import Sequence
from plancha.kv.tiers import Load, Tiers


def manager_for(state_pages: int, *parts: Any) -> KvCacheManager:
    """The further arguments are those of `KvCacheManager`."""
    return HybridCacheManager(state_pages, *parts) if state_pages else KvCacheManager(*parts)


@dataclass
class _Trail:
    """A running sequence's checkpoints. Each is known by the count of pages before it."""

    landmarks: set[int]
    latest: int = 0  # one that it made only to replace it with the next
    pending: dict[int, Sequence] = field(default_factory=dict)  # that the step is writing


class HybridCacheManager(KvCacheManager):
    def __init__(self, state_pages: int, *parts: Any) -> None:
        super().__init__(*parts)
        self.state_pages = state_pages
        self._demand = Demand()
        self._trails: dict[Sequence, _Trail] = {}

    def expect(self, sequence: Sequence, *, is_coming: bool = True) -> None:
        self._demand.set(sequence, is_coming * self.reusable(sequence) // self._size)

    def awaits_checkpoint(self, sequence: Sequence, match: Match, other: Sequence) -> bool:
        pages = match.paged_length // self._size
        ours, theirs = (each.tables[0].hashes[pages - 1 : pages] for each in (sequence, other))
        return max(match.length, other.computed) < pages * self._size and ours == theirs

    def lookup(self, sequence: Sequence) -> Match:
        match = super().lookup(sequence)
        paged_length, hashes = match.length, sequence.tables[0].hashes
        blank = (0,) * self._size
        for pages in range(paged_length // self._size, 0, -1):
            is_begun, _ = self.pool.index.best_match(checkpoint_root(hashes[pages - 1]), blank)
            if is_begun and (checkpoint := self._find(sequence, pages)):
                match = self._match(sequence, pages * self._size)
                if match.length == pages * self._size:  # a sliding group may lack that window
                    return replace(match, paged_length=paged_length, checkpoint=checkpoint)
        return replace(self._match(sequence, 0), paged_length=paged_length)

    def claim(self, sequence: Sequence, match: Match) -> list[tuple[int, int]]:
        super().claim(sequence, match)
        self.expect(sequence, is_coming=False)
        self.recomputed += match.paged_length - match.length
        # Keys and values past the checkpoint show that another prompt has parted from it there.
        known = {match.length // self._size, match.paged_length // self._size} - {0}
        self._trails[sequence] = _Trail(landmarks(sequence) | known)
        for page in match.checkpoint:
            self.pool.hold(page)
            self.pool.eviction.hit(page)
            self.pool.drop(page, match.length)
        copies = self._copy(match.checkpoint, match.length)
        sequence.state = [page for _, page in copies] or self._allocate_state()
        return copies

    def plan_checkpoints(self, sequence: Sequence, end: int) -> list[tuple[int, list[int]]]:
        trail, table, size = self._trails[sequence], sequence.tables[0], self._size
        last = min(end, self.shareable(sequence)) // size
        for pages in range(sequence.computed // size + 1, last + 1):
            table.hash_pages(sequence.tokens, pages)
            if self._demand.branches_after(table, pages):
                trail.landmarks.add(pages)
            stays = pages in trail.landmarks or is_regular(pages, self.state_pages)
            if not (stays or pages == last) or self._find(sequence, pages):
                continue
            if not stays:
                for page in self._find(sequence, trail.latest):
                    self.pool.discard(page)
                trail.latest = pages
            if self.pool.available >= self.state_pages:
                trail.pending[pages] = checkpoint_after(sequence, pages, self.state_pages)
                trail.pending[pages].tables[0].pages = self._allocate_state()
        return [(pages * size, each.tables[0].pages) for pages, each in trail.pending.items()]

    def commit(self, sequence: Sequence, end: int) -> None:
        super().commit(sequence, end)
        trail = self._trails[sequence]
        for pages, checkpoint in trail.pending.items():
            self._cache(checkpoint, is_lasting=pages != trail.latest)
        trail.pending.clear()

    def release(self, sequence: Sequence, *, is_paused: bool = False) -> None:
        """Its checkpoints are renewed, so that they stay as long as the pages that they go with."""
        trail = self._trails.pop(sequence)
        for page in sequence.state:
            self.pool.drop(page, 0)
        sequence.state = []
        for pages in sorted({trail.latest, *trail.landmarks}):
            if pages * self._size <= sequence.computed and (found := self._find(sequence, pages)):
                checkpoint = checkpoint_after(sequence, pages, self.state_pages)
                checkpoint.is_handed_on, [table] = sequence.is_handed_on, checkpoint.tables
                table.hash_pages(checkpoint.tokens, self.state_pages)
                table.pages, table.published, table.reused = found, len(found), len(found)
                for page in found:
                    self.pool.hold(page)
                self._cache(checkpoint, is_lasting=True)
        super().release(sequence)

    def end_load(self, load: Load) -> None:
        load.stop()
        load, targets = cast(HybridLoad, load), load.targets[-1]
        if checkpoint := load.checkpoint:
            checkpoint.tables[0].pages = targets.copy()
            self._cache(checkpoint, is_lasting=False)
        else:
            for page in targets:
                self.pool.drop(page, 0)
        super().end_load(load)

    def _new_load(self, tiers: Tiers, sequence: Sequence, match: Match) -> Load:
        limit = self.reusable(sequence) // self._size * self._size
        return HybridLoad(tiers, sequence, match.length, limit, state_pages=self.state_pages)

    def _allocate_state(self) -> list[int]:
        return [self.pool.allocate() for _ in range(self.state_pages)]

    def _find(self, sequence: Sequence, pages: int) -> list[int]:
        """The pages of the checkpoint after so many of its own, if the cache has all of them."""
        if not (pages and self.pool.prefix_caching):
            return []
        checkpoint, found = checkpoint_after(sequence, pages, self.state_pages), []
        for count in range(1, self.state_pages + 1):
            page_hash = checkpoint.tables[0].hash_until(checkpoint.tokens, count * self._size)
            if page_hash not in self.pool.index.pages:
                return []
            found.append(self.pool.index.pages[page_hash])
        return found

    def _cache(self, checkpoint: Sequence, *, is_lasting: bool) -> None:
        """Publish one whose pages are held, and let go of them."""
        if self.tiers and is_lasting:
            self._publish(checkpoint)
            self.tiers.save(checkpoint)
        super().release(checkpoint)
