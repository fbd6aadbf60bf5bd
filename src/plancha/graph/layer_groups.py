"""Which layers share a page table."""

from collections import defaultdict
from typing import NamedTuple

from plancha.graph.nodes import Graph


class LayerGroup(NamedTuple):
    """Layers with the same window. A page holds one group's keys and values."""

    window: int | None
    layers: list[int]  # indices into Graph.states


def layer_groups(graph: Graph) -> list[LayerGroup]:
    """Those of full attention come first. Every part of a split model finds the same groups.

    None holds more than the smallest kind of layer, so that all fill about the same size of page.
    """
    kinds: dict[int | None, list[int]] = defaultdict(list)
    for layer, state in enumerate(graph.own_states):
        kinds[state.window].append(layer)
    sizes = {
        window: sum(graph.states[at].kv_heads * graph.states[at].head_dim for at in layers)
        for window, layers in kinds.items()
    }
    groups = []
    for window in sorted(kinds, key=lambda window: window or 0):
        count = min(-(-sizes[window] // min(sizes.values())), len(kinds[window]))
        # Dealt out in turn, so that each stage of a pipeline has a like share of every group.
        groups += [LayerGroup(window, kinds[window][first::count]) for first in range(count)]
    for layer, state in enumerate(graph.states):
        if state.only_drafts:
            _join(groups, layer, state.window)
    return groups or [LayerGroup(None, [])]


def _join(groups: list[LayerGroup], layer: int, window: int | None) -> None:
    """A drafter has few layers, and groups of their own would waste most of each page."""
    if alike := [each for each in groups if each.window == window]:
        min(alike, key=lambda each: len(each.layers)).layers.append(layer)
    else:
        groups.insert(len(groups) if window else 0, LayerGroup(window, [layer]))
