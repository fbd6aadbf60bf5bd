"""Where each tile of recurrent state goes among a sequence's pages."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plancha._native import PANEL, TILE_CHANNELS
from plancha.graph.nodes import Convolve, Graph, Node, Recur

Places = NDArray[np.int32]  # [tile, page or offset]


@dataclass(eq=False)
class PagedConvolve(Convolve):
    places: Places


@dataclass(eq=False)
class PagedRecur(Recur):
    places: Places


class StatePlan:
    """States share the KV cache's pool, and so its budget, its eviction and its tiers."""

    def __init__(self, graph: Graph, kv_page_bytes: int) -> None:
        sizes = (_tiles(node)[1] for node in graph.nodes if isinstance(node, Convolve | Recur))
        self.page_bytes = max([kv_page_bytes, *sizes])
        self.pages, self._used = 0, self.page_bytes
        self.graph = graph.with_nodes([self._lower(node) for node in graph.nodes])

    def _lower(self, node: Node) -> Node:
        if isinstance(node, Convolve):
            return PagedConvolve(node.x, node.convolution, node.out, self._allot(*_tiles(node)))
        if isinstance(node, Recur):
            inputs = node.x, node.steps, node.strengths
            return PagedRecur(*inputs, node.rule, node.out, self._allot(*_tiles(node)))
        return node

    def _allot(self, count: int, size: int) -> Places:
        places = []
        for _ in range(count):
            if self._used + size > self.page_bytes:
                self.pages, self._used = self.pages + 1, 0
            places.append((self.pages - 1, self._used))
            self._used += size
        return np.array(places, np.int32)


def _tiles(node: Convolve | Recur) -> tuple[int, int]:
    """How many, and the bytes of each, as csrc/kernels/recurrent.h lays them out."""
    if isinstance(node, Convolve):
        channels, taps = node.convolution.weights.shape
        return -(-channels // TILE_CHANNELS), 4 * (taps - 1) * TILE_CHANNELS
    rule = node.rule
    return rule.heads * -(-rule.value_dim // PANEL), 4 * rule.key_dim * PANEL
