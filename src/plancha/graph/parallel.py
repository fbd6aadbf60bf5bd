"""Passes that give one process its part of a model: a pipeline's stage, and a rank's shard."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from plancha.errors import ModelError
from plancha.graph.layers import Linear
from plancha.graph.nodes import (
    Add,
    Attend,
    Embed,
    Graph,
    MixExperts,
    Node,
    Normalise,
    Project,
    Rotate,
    Value,
)
from plancha.graph.passes import drop_dead_nodes, last_uses


class Collective(Node):
    """Another process waits for it."""

    has_effects = True


@dataclass(eq=False)
class Receive(Collective):
    """Takes the activations of the stage before."""

    out: tuple[Value, ...]


@dataclass(eq=False)
class Send(Collective):
    xs: tuple[Value, ...]


@dataclass(eq=False)
class Broadcast(Collective):
    """Gives every rank the first rank's value. Only that rank has `x`."""

    x: Value | None
    out: Value


@dataclass(eq=False)
class AllGather(Collective):
    """Joins the ranks' columns."""

    is_row_wise = True

    x: Value
    shares: list[range]  # each rank's columns of the output
    out: Value


def share(count: int, rank: int, size: int, unit: int = 1) -> range:
    """The first rank gets the least, as it also has the embedding and the head."""
    return range(count * rank // size * unit, count * (rank + 1) // size * unit)


def check_splittable(graph: Graph) -> None:
    if graph.is_recurrent:
        raise ModelError("a model with recurrent layers cannot be split over workers")
    if graph.shares_caches:
        raise ModelError("a model whose layers share keys and values cannot be split over workers")


def cut_stage(graph: Graph, stage: int, stages: int) -> Graph:
    """Pipeline parallelism: a stage runs some consecutive layers."""
    nodes, dying = graph.nodes, last_uses(graph)
    stateful = [at for at, node in enumerate(nodes) if node.state]
    if stages > len(stateful):
        raise ModelError(
            f"pipeline_parallel_size is {stages}, but there are {len(stateful)} layers"
        )
    growth = (
        sum(x.width for x in node.outputs) - sum(x.width for x in dead)
        for node, dead in zip(nodes, dying, strict=True)
    )
    widths = list(accumulate(growth, initial=0))  # of all that is alive before each node

    def cut(layer: int) -> tuple[int, tuple[Value, ...]]:
        """Where the least crosses, which is just before the layer's first norm, and what does."""
        if layer in (0, len(stateful)):
            return layer and len(nodes), ()
        at = min(range(stateful[layer], stateful[layer - 1], -1), key=widths.__getitem__)
        dead = {x for each in dying[:at] for x in each}
        return at, tuple(x for node in nodes[:at] for x in node.outputs if x not in dead)

    layers = share(len(stateful), stage, stages)
    (start, received), (stop, sent) = cut(layers.start), cut(layers.stop)
    own = [Receive(received), *nodes[start:stop]] if received else nodes[start:stop]
    if not sent:
        return graph.with_nodes(own)
    return replace(graph, nodes=[*own, Send(sent)], logits=None, hidden=None)


def shard(graph: Graph, rank: int, ranks: int) -> tuple[Graph, dict[str, range]]:
    """Tensor parallelism: each rank computes some of every layer's outputs, and all gather them.

    No sum is ever split between ranks, so the bits are those of one process, in any weight format.
    Also returns the rank's outputs of each layer that is split, by its name.
    """
    if ranks == 1:
        return graph, {}
    if (heads := min(state.kv_heads for state in graph.states)) < ranks:
        raise ModelError(f"tensor_parallel_size is {ranks}, but there are {heads} KV heads")
    apart = _values_kept_apart(graph)
    nodes: list[Node] = []
    own: dict[Value, Value] = {}  # the rank's columns of each value that is split
    outputs: dict[str, range] = {}

    def add_split(node: Node, pieces: int) -> None:
        [whole] = node.outputs
        shares = [share(pieces, each, ranks, whole.width // pieces) for each in range(ranks)]
        part = Value(len(shares[rank]))
        if isinstance(node, Project):
            outputs[node.layer.name] = shares[rank]
            node = replace(node, layer=_some_outputs(node.layer, shares[rank]))
        nodes.append(node.substituted(own | {whole: part}))
        if whole in apart:
            own[whole] = part
        else:
            nodes.append(AllGather(part, shares, whole))

    for node in graph.nodes:
        match node:
            case MixExperts():
                raise ModelError("experts cannot be split by tensor; use pipeline_parallel_size")
            case Embed():
                first = Value(node.out.width) if rank == 0 else None
                nodes += [replace(node, out=first)] if first else []
                nodes.append(Broadcast(first, node.out))
            case Project() if node.out is graph.logits:
                nodes.append(node)
            case Project(add_to=Value() as add_to):
                product = Value(node.out.width)
                add_split(replace(node, out=product, add_to=None), product.width)
                nodes.append(Add(product, add_to, node.out))
            case Project():
                add_split(node, apart.get(node.out, node.out.width))
            case Attend(attention=state):
                kv_heads = len(share(state.kv_heads, rank, ranks))
                add_split(
                    replace(node, attention=replace(state, kv_heads=kv_heads)), state.kv_heads
                )
            case Normalise() | Rotate() if node.out in apart:
                add_split(node, apart[node.out])
            case _ if node.state or not apart.keys().isdisjoint(node.inputs + node.outputs):
                raise ModelError(f"the op {type(node).__name__} cannot be split by tensor")
            case _:
                nodes.append(node)
    if rank:  # only the first rank has the head, and samples
        graph = replace(graph, logits=None, hidden=None)
    return drop_dead_nodes(graph.with_nodes(nodes)), outputs


def _values_kept_apart(graph: Graph) -> dict[Value, int]:
    """Those that need no gathering, each with the number of pieces that ranks may share out."""
    pieces: dict[Value, int] = {}
    for node in reversed(graph.nodes):
        if isinstance(node, Attend):
            pieces |= dict.fromkeys(node.inputs, node.state.kv_heads)
        elif isinstance(node, Normalise | Rotate) and node.out in pieces:
            run = node.head_dim if isinstance(node, Rotate) else node.norm.weight.columns
            if node.x.width // pieces[node.out] % run:
                raise ModelError("a norm over several heads cannot be split by tensor")
            pieces[node.x] = pieces[node.out]
        elif isinstance(node, Project) and node.gate:
            pieces[node.gate] = node.gate.width
    return pieces


def _some_outputs(layer: Linear, outputs: range) -> Linear:
    rows = np.array(outputs)
    return Linear(layer.weight.take(rows), layer.bias and layer.bias.take(rows), layer.name)
