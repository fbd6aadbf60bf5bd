"""Pages in the host's memory: the first tier below a GPU's pool."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

from plancha.kv.page_table import PageHash


class Mover(Protocol):
    def offload(self, page: int, slot: int) -> None: ...

    def reload(self, slot: int, page: int) -> None: ...


class HostStore:
    """The sequences that were used longest ago go first, each from its end."""

    def __init__(self, slots: int, mover: Mover) -> None:
        self._capacity = slots
        self._mover = mover
        self._lock = threading.Lock()  # as loads run beside the engine
        self._slots: OrderedDict[PageHash, int] = OrderedDict()

    def __contains__(self, page_hash: PageHash) -> bool:
        return page_hash in self._slots

    def keep(self, pages: Sequence[tuple[PageHash, int]]) -> None:
        """Take a sequence's pages, from its first, as far as there is room."""
        pages = pages[: self._capacity]
        with self._lock:
            self._renew(pages)  # so that they do not make room for each other
            for page_hash, page in pages:
                if page_hash not in self._slots:
                    is_full = len(self._slots) == self._capacity
                    slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                    self._mover.offload(page, slot)
                    self._slots[page_hash] = slot
            self._renew(pages)

    def reload(self, page_hash: PageHash, page: int) -> bool:
        """Fill a page of the pool with this one, if it is here."""
        with self._lock:
            if is_here := page_hash in self._slots:
                self._mover.reload(self._slots[page_hash], page)
            return is_here

    def _renew(self, pages: Sequence[tuple[PageHash, int]]) -> None:
        for page_hash, _ in reversed(pages):
            if page_hash in self._slots:
                self._slots.move_to_end(page_hash)
