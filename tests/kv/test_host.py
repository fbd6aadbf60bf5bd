from hypothesis import given
from hypothesis import strategies as st

from plancha.kv.host import HostStore


class Memory:
    """A page's content is its number."""

    def __init__(self, slots):
        self.slots, self.loaded, self.copies = [None] * slots, None, 0

    def offload(self, page, slot):
        self.slots[slot], self.copies = page, self.copies + 1

    def reload(self, slot, page):
        self.loaded = self.slots[slot]


def sequence(first, length):
    return [(bytes([page]), page) for page in range(first, first + length)]


def found(store, memory):
    def content(page):
        return memory.loaded == page if store.reload(bytes([page]), 0) else None

    contents = {page: content(page) for page in range(100)}
    assert False not in contents.values()
    return [page for page in contents if contents[page]]


def test_the_end_of_the_oldest_sequence_goes_first():
    store = HostStore(6, memory := Memory(6))
    for first, length in [(10, 3), (20, 3), (10, 3), (30, 2)]:
        store.keep(sequence(first, length))
    assert (found(store, memory), memory.copies) == ([10, 11, 12, 20, 30, 31], 8)


@given(st.integers(1, 8), st.lists(st.tuples(st.sampled_from([0, 30, 60]), st.integers(0, 12))))
def test_the_latest_sequence_is_kept_from_its_start(slots, sequences):
    store = HostStore(slots, memory := Memory(slots))
    for first, length in sequences:
        store.keep(sequence(first, length))
        assert {*range(first, first + min(length, slots))} <= {*found(store, memory)}
