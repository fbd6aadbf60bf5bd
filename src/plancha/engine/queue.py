"""The sequences that wait to start."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import merge
from typing import Generic, NamedTuple, TypeVar

from plancha.kv.sequence import Client, Sequence

S = TypeVar("S", bound=Sequence)
Key = tuple[float, ...]  # the lowest goes first; no two sequences have the same


class Lane(NamedTuple, Generic[S]):
    """One client's sequences."""

    by_rank: list[tuple[Key, S]]
    by_size: list[tuple[Key, S]]


class WaitingQueue(Generic[S]):
    """It is always in order, by rank and by size, so that a step looks only at its front."""

    def __init__(self) -> None:
        self.lanes: dict[Client, Lane[S]] = {}  # none is empty
        self._keys: dict[S, tuple[Key, Key]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, sequence: S) -> bool:
        return sequence in self._keys

    def __iter__(self) -> Iterator[S]:
        return (each for _, each in merge(*(lane.by_rank for lane in self.lanes.values())))

    def lane(self, client: Client) -> Lane[S]:
        return self.lanes.get(client) or Lane([], [])

    def first_of(self, client: Client) -> S | None:
        return self.lanes[client].by_rank[0][1] if client in self.lanes else None

    def add(self, sequence: S, rank: Key, size: Key) -> None:
        self._keys[sequence] = rank, size
        lane = self.lanes.setdefault(sequence.client, Lane([], []))
        insort(lane.by_rank, (rank, sequence))
        insort(lane.by_size, (size, sequence))

    def remove(self, sequence: S) -> Key:
        """Returns its size."""
        (rank, size), lane = self._keys.pop(sequence), self.lanes[sequence.client]
        del lane.by_rank[bisect_left(lane.by_rank, (rank,))]
        del lane.by_size[bisect_left(lane.by_size, (size,))]
        if not lane.by_rank:
            del self.lanes[sequence.client]
        return size

    def first_from(self, rank: Key) -> S | None:
        """The first whose rank is no lower than this."""
        firsts = [
            line[at]
            for line, _ in self.lanes.values()
            if (at := bisect_left(line, (rank,))) < len(line)
        ]
        return min(firsts)[1] if firsts else None
