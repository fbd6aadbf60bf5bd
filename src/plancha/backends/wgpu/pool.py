"""The KV pool on the device. shaders/page.wgsl has what a page holds.

A page has a part for each layer of a group. The same part of all pages lies together, cut by pages
into slabs that fit a binding. A shader binds all the slabs of its part, so the order of its sums
does not depend on where a sequence's pages lie.
"""

from typing import NamedTuple

from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.wgpu.device import Buffer
from plancha.backends.wgpu.shader import Argument
from plancha.graph.layer_groups import layer_groups
from plancha.graph.layers import AttentionState
from plancha.graph.nodes import Graph

MOST_SLABS = 8
# For a model with no attention, whose pages hold only recurrent states.
_STATE_PAGE_WORDS = 1 << 13


def head_words(dim: int) -> int:
    """Those of one key or value, which are read four at a time."""
    return -(-dim // 8) * 4


def _page_words(state: AttentionState) -> int:
    index = state.index.dim if state.index else 0
    return PAGE_TOKENS * (state.kv_heads * (2 * head_words(state.head_dim) + 2) + index)


class Access(NamedTuple):
    """What a shader needs to reach one part."""

    definitions: str
    arguments: dict[str, Argument]


class Pool:
    def __init__(self, graph: Graph, pages: int, slab_bytes: int) -> None:
        groups = layer_groups(graph)
        self.windows = [group.window for group in groups]
        # Each layer's group and part.
        self.places = {
            layer: (index, part)
            for index, group in enumerate(groups)
            for part, layer in enumerate(group.layers)
        }
        self.part_words = [0] * max(len(group.layers) for group in groups)
        for layer, (_, part) in self.places.items():
            self.part_words[part] = max(self.part_words[part], _page_words(graph.states[layer]))
        if graph.is_recurrent and not self.part_words:
            self.part_words = [_STATE_PAGE_WORDS]
        self._state_words = [0] * len(self.part_words)
        self.slab_pages = slab_bytes // (4 * max(self.part_words, default=1))
        self._slab_pages = most = max(self.slab_pages, -(-pages // MOST_SLABS))
        self._slabs = [
            [Buffer(4 * words * min(most, pages - first)) for first in range(0, pages, most)]
            for words in self.part_words
        ]

    @property
    def buffers(self) -> list[Buffer]:
        return [slab for slabs in self._slabs for slab in slabs]

    @property
    def page_bytes(self) -> int:
        return 4 * sum(self.part_words)

    @property
    def state_pages(self) -> int:
        sizes = zip(self._state_words, self.part_words, strict=True)
        return max((-(-state // page) for state, page in sizes), default=0)

    def add_state(self, words: int) -> Access:
        """A recurrent layer's state goes in the part where it takes the fewest pages."""
        taken = self._state_words
        part = min(range(len(taken)), key=lambda at: (taken[at] + words) / self.part_words[at])
        definitions, arguments = self.access(part, writes=True)
        arguments["state_start"] = taken[part]
        taken[part] += words
        return Access(definitions, arguments)

    def layer_access(self, layer: int, state: AttentionState, *, writes: bool) -> Access:
        group, part = self.places[layer]
        definitions, arguments = self.access(part, writes=writes)
        sizes = {"WORDS": head_words(state.head_dim), "kv_heads": state.kv_heads}
        return Access(definitions, arguments | sizes | {"layer_group": group})

    def access(self, part: int, *, writes: bool) -> Access:
        slabs = {f"slab{at}": each for at, each in enumerate(self._slabs[part])}
        sizes = {"slab_pages": self._slab_pages, "page_words": self.part_words[part]}
        return Access(_accessors(len(slabs), writes), {**slabs, **sizes})


def _accessors(slabs: int, writes: bool) -> str:
    def in_each(statement: str) -> str:
        cases = (
            f"{f'case {at}u' if at else 'default'}: {{ {statement.format(f'slab{at}')} }}"
            for at in range(slabs)
        )
        return f"{{ switch place.slab {{ {' '.join(cases)} }} }}"

    mode = ", read_write" * writes
    place = "page / settings.slab_pages, page % settings.slab_pages" if slabs > 1 else "0, page"
    lines = [f"var<storage{mode}> slab{at}: array<u32>;" for at in range(slabs)] + [
        "struct Place { slab: u32, word: u32 }",
        f"fn locate(page: u32) -> Place {{ return Place({place} * settings.page_words); }}",
        f"fn read_pool(place: Place, at: u32) -> u32 {in_each('return {}[place.word + at];')}",
    ]
    writer = f"fn write_pool(place: Place, at: u32, x: u32) {in_each('{}[place.word + at] = x;')}"
    return "\n".join(lines + [writer] * writes)
