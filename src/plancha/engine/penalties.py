"""The history that penalties apply to."""

from array import array
from collections.abc import Sequence


class TokenCounts:
    """Each distinct token with its count, kept packed, so that no step rereads the output."""

    def __init__(self) -> None:
        self._pairs = array("i")
        self._places: dict[int, int] = {}

    def add(self, token: int) -> None:
        if token not in self._places:
            self._places[token] = len(self._pairs)
            self._pairs.extend((token, 0))
        self._pairs[self._places[token] + 1] += 1

    def packed(self, drafts: Sequence[int] = ()) -> bytes:
        """As if the drafts had been added. A token may then be listed more than once."""
        return (self._pairs + array("i", [x for token in drafts for x in (token, 1)])).tobytes()
