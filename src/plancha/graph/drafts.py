"""The passes that let a drafter work in its target's own pages."""

from collections.abc import Callable
from dataclasses import replace

from plancha.graph.layers import Linear
from plancha.graph.nodes import Attend, Graph, MixExperts, Node, Project, ProjectHeads, Store
from plancha.graph.passes import drop_dead_nodes
from plancha.weights.tensor import Tensor

# A matrix with fewer outputs is a gate. It costs nothing, and an error in it does much harm.
_LEAST_RECODED_ROWS = 64


def with_follower(graph: Graph, follower: Graph) -> Graph:
    """Add the nodes that fill a drafter's part of the pages, as early as their inputs allow.

    Coming early lets the target's last layers drop the rows whose logits are not wanted.
    """
    nodes = follower.nodes.copy()
    for at, node in reversed(list(enumerate(nodes))):
        if isinstance(node, Attend):  # nothing that is stored depends on the last one's result
            nodes[at] = Store(node.keys, node.values, node.attention, node.layer)
            break
    nodes = list(map(_nameless, drop_dead_nodes(follower.with_nodes(nodes)).nodes))
    read = {value for node in nodes for value in node.inputs}
    place = 1 + max(at for at, node in enumerate(graph.nodes) if read.intersection(node.outputs))
    joined = [*graph.nodes[:place], *nodes, *graph.nodes[place:]]
    return replace(graph, nodes=joined, states=follower.states)


def _nameless(node: Node) -> Node:
    """Or an adapter would take a drafter's layer for the target's that has its name."""
    if not isinstance(node, Project):
        return node
    return replace(node, layer=Linear(node.layer.weight, node.layer.bias))


def with_matrices(graph: Graph, recode: Callable[[Tensor], Tensor]) -> Graph:
    """A copy with other forms of the matrices that every token reads, but for routers and gates."""
    routers = {node.scores for node in graph.nodes if isinstance(node, MixExperts)}

    def layer(old: Linear) -> Linear:
        return replace(old, weight=recode(old.weight))

    def changed(node: Node) -> Node:
        match node:
            case Project() if node.out not in routers and node.out.width >= _LEAST_RECODED_ROWS:
                return replace(node, layer=layer(node.layer))
            case ProjectHeads():
                return replace(node, weights=list(map(recode, node.weights)))
            case MixExperts(experts=old):
                gates, ups, downs = ([*map(layer, x)] for x in (old.gates, old.ups, old.downs))
                return replace(node, experts=replace(old, gates=gates, ups=ups, downs=downs))
        return node

    return graph.with_nodes(list(map(changed, graph.nodes)))
