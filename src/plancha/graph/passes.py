"""Rewrites and analyses of a graph. Each back end takes those that suit it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from plancha.graph.layers import Linear, Norm
from plancha.graph.nodes import (
    Attend,
    Graph,
    MixExperts,
    Node,
    Normalise,
    Project,
    ProjectHeads,
    Rotate,
    Select,
    Value,
)
from plancha.weights.tensor import Tensor


@dataclass(eq=False)
class FusedProject(Node):
    """Projections of one input, done as one job. A part may read the output of an earlier one."""

    parts: list[Project]

    @cached_property
    def inputs(self) -> list[Value]:
        read = dict.fromkeys(value for part in self.parts for value in part.inputs)
        return [value for value in read if value not in self.outputs]

    @cached_property
    def outputs(self) -> list[Value]:
        return [part.out for part in self.parts]

    @property
    def matrices(self) -> list[Tensor]:
        return [part.layer.weight for part in self.parts]


@dataclass(eq=False)
class FusedAttend(Attend):
    """Attention that first applies a norm, and then RoPE, to each head of queries and of keys."""

    norms: tuple[Norm | None, Norm | None]
    angles: tuple[Value | None, Value | None]


def select_early(graph: Graph) -> Graph:
    """Drop the rows whose logits are not wanted as soon as only row-wise nodes remain."""
    nodes = graph.nodes
    found = [(at, node) for at, node in enumerate(nodes) if isinstance(node, Select)]
    if not found:
        return graph
    [(end, select)] = found
    start = end
    while nodes[start - 1].is_row_wise:
        start -= 1
    made = {value for node in nodes[start:end] for value in node.outputs}
    needed = (value for node in nodes[start : end + 1] for value in node.inputs)
    kept = {value: Value(value.width) for value in needed if value not in made}
    new = kept | {out: kept.get(x, x) for x, out in zip(select.xs, select.out, strict=True)}
    later = [node.substituted(new) for node in (*nodes[start:end], *nodes[end + 1 :])]
    logits, hidden = (value and new.get(value, value) for value in (graph.logits, graph.hidden))
    nodes = [*nodes[:start], Select(tuple(kept), tuple(kept.values())), *later]
    return replace(graph, nodes=nodes, logits=logits, hidden=hidden)


def fuse_projections(
    graph: Graph, can_join: Callable[[Project, Project], bool] = lambda first, second: True
) -> Graph:
    """Put every projection in a `FusedProject`, with its neighbours that have the same input."""
    nodes: list[Node] = []
    parts: list[Project] = []
    for node in graph.nodes:
        if not isinstance(node, Project):
            nodes.append(node)
            parts = []
        elif parts and parts[-1].x is node.x and can_join(parts[-1], node):
            parts.append(node)
        else:
            nodes.append(FusedProject(parts := [node]))
    return graph.with_nodes(nodes)


def fuse_attention(graph: Graph) -> Graph:
    """Make every attention a `FusedAttend`. The norms and rotations that it takes over are dead."""
    makers = {value: node for node in graph.nodes for value in node.outputs}

    def undone(x: Value, head_dim: int) -> tuple[Value, Norm | None, Value | None]:
        norm = angles = None
        if isinstance(maker := makers[x], Rotate) and maker.head_dim == head_dim:
            x, angles = maker.x, maker.angles
        maker = makers[x]
        if isinstance(maker, Normalise) and maker.norm.is_rms_of(head_dim):
            x, norm = maker.x, maker.norm
        return x, norm, angles

    def fused(node: Attend) -> FusedAttend:
        heads = (undone(x, node.state.head_dim) for x in (node.queries, node.keys))
        (queries, keys), norms, angles = zip(*heads, strict=True)
        rest = node.values, node.state, node.layer, node.out
        return FusedAttend(queries, keys, *rest, norms, angles)

    return graph.with_nodes([fused(n) if isinstance(n, Attend) else n for n in graph.nodes])


def drop_dead_nodes(graph: Graph) -> Graph:
    needed, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if node.has_effects or not needed.isdisjoint(node.outputs):
            nodes.append(node)
            needed.update(node.inputs)
    return graph.with_nodes(nodes[::-1])


def adapter_layers(graph: Graph) -> list[Linear]:
    """The layers that an adapter may change, in the order that they run."""
    parts = (node.parts if isinstance(node, FusedProject) else [node] for node in graph.nodes)
    return [part.layer for each in parts for part in each if isinstance(part, Project)]


def last_uses(graph: Graph, kept: Iterable[Value] = ()) -> list[list[Value]]:
    """For each node, the values that are dead once it has run. Results and `kept` never are."""
    alive, dying = {*graph.results, *kept}, []
    for node in reversed(graph.nodes):
        dying.append([x for x in dict.fromkeys(node.inputs + node.outputs) if x not in alive])
        alive.update(dying[-1])
    return dying[::-1]


def share_buffers(graph: Graph, kept: Iterable[Value] = ()) -> dict[Value, Value]:
    """Whose buffer each value takes. A few serve for each width, and so stay in the CPU's cache."""
    owners: dict[Value, Value] = {}
    spare: dict[int, list[Value]] = defaultdict(list)
    for node, dying in zip(graph.nodes, last_uses(graph, kept), strict=True):
        # A gated product is written over its gate, if that was made for it alone.
        parts = node.parts if isinstance(node, FusedProject) else []
        over = {p.out: p.gate for p in parts if p.gate in node.outputs and p.gate in dying}
        for value in node.outputs:
            if gate := over.get(value):
                owners[value] = owners[gate]
            else:
                owners[value] = spare[value.width].pop() if spare[value.width] else value
        for value in dying:
            if value not in over.values():
                spare[value.width].append(owners[value])
    return owners


def double_cost_position(graph: Graph) -> float:
    """The position at which a token's attention takes as many products as its layers' weights."""
    weights = for_each_key = 0.0
    for node in takewhile(lambda node: not isinstance(node, Select), graph.nodes):
        if isinstance(node, Attend):
            for_each_key += 0 if node.state.window else 2 * node.queries.width
        elif isinstance(node, Project | ProjectHeads | MixExperts):
            size = sum(each.rows * each.columns for each in node.matrices)
            if isinstance(node, MixExperts):
                size = size * node.experts.routing.chosen // len(node.experts.ups)
            weights += size
    return weights / for_each_key if for_each_key else math.inf
