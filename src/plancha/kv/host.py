"""Pages in the host's memory: the first tier below a GPU's pool."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Protocol

from plancha.kv.prefix_index import Name


class Mover(Protocol):
    def offload(self, page: int, slot: int) -> None: ...

    def reload(self, slot: int, page: int) -> None: ...


class HostStore:
    """The sequences that were used longest ago go first, each from its end."""

    def __init__(self, slots: int, mover: Mover) -> None:
        self._capacity = slots
        self._mover = mover
        self._slots: OrderedDict[Name, int] = OrderedDict()

    def keep(self, pages: Sequence[tuple[Name, int]]) -> None:
        """Take a sequence's pages, from its first, as far as there is room."""
        pages = pages[: self._capacity]
        self._renew(pages)  # so that they do not make room for each other
        for name, page in pages:
            if name not in self._slots:
                is_full = len(self._slots) == self._capacity
                slot = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
                self._mover.offload(page, slot)
                self._slots[name] = slot
        self._renew(pages)

    def filler(self, name: Name) -> Callable[[int], None] | None:
        """What fills a page of the pool with this one, if it is here. It holds until `keep`."""
        if (slot := self._slots.get(name)) is None:
            return None
        return lambda page: self._mover.reload(slot, page)

    def _renew(self, pages: Sequence[tuple[Name, int]]) -> None:
        for name, _ in reversed(pages):
            if name in self._slots:
                self._slots.move_to_end(name)
