"""The pass that lets a language model take images' rows among its tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from plancha.graph.nodes import Add, Attend, AttendAgain, Given, Graph, Node, RopeAngles, Value


@dataclass(frozen=True)
class ImageInput:
    # A row has so many parts. The first stands for the embedding, and the others are added to the
    # outputs of the first layers.
    parts: int = 1
    axis_of: Callable[[int], int] | None = None  # each of RoPE's frequencies, for M-RoPE
    is_two_way: bool = False
    only_in_windows: bool = False  # whether layers with full attention stay causal even so


def take_images(graph: Graph, rule: ImageInput) -> Graph:
    states = {
        each: replace(each, sees_spans=True)
        for each in graph.states
        if rule.is_two_way and (each.window or not rule.only_in_windows)
    }
    parts = {value: at for at, value in enumerate(graph.residuals[: rule.parts])}
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, RopeAngles) and rule.axis_of:
            axes = tuple(map(rule.axis_of, range(len(node.rope.frequencies))))
            node = replace(node, rope=replace(node.rope, axes=axes))
        elif isinstance(node, Attend | AttendAgain):
            node = replace(node, attention=states.get(node.attention, node.attention))
        if not (out := next((each for each in node.outputs if each in parts), None)):
            nodes.append(node)
            continue
        nodes.append(node.substituted({out: (plain := Value(out.width))}))
        if first_column := parts[out] * out.width:
            nodes += [Given(first_column, None, given := Value(out.width)), Add(plain, given, out)]
        else:
            nodes.append(Given(0, plain, out))
    return replace(graph, nodes=nodes, states=[states.get(each, each) for each in graph.states])
