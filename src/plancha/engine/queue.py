"""The sequences that wait to start."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

from plancha.kv.sequence import Sequence

S = TypeVar("S", bound=Sequence)
Key = tuple[float, ...]  # the lowest goes first; no two sequences have the same


class WaitingQueue(Generic[S]):
    """It is always in order, by rank and by size, so that a step looks only at its front."""

    def __init__(self) -> None:
        self.by_rank: list[tuple[Key, S]] = []
        self.by_size: list[tuple[Key, S]] = []
        self._keys: dict[S, tuple[Key, Key]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._keys

    def __iter__(self) -> Iterator[S]:
        return (sequence for _, sequence in self.by_rank)

    def add(self, sequence: S, rank: Key, size: Key) -> None:
        self._keys[sequence] = rank, size
        insort(self.by_rank, (rank, sequence))
        insort(self.by_size, (size, sequence))

    def remove(self, sequence: S) -> Key:
        """Returns its size."""
        rank, size = self._keys.pop(sequence)
        del self.by_rank[bisect_left(self.by_rank, (rank,))]
        del self.by_size[bisect_left(self.by_size, (size,))]
        return size

    def first_from(self, rank: Key) -> S | None:
        """The first whose rank is no lower than this."""
        at = bisect_left(self.by_rank, (rank,))
        return self.by_rank[at][1] if at < len(self.by_rank) else None
