"""The operations in which models are written. Each records nodes, and computes nothing."""

from typing import Protocol

from plancha.graph import nodes
from plancha.graph.layers import Activation, AttentionState, Experts, Linear, Norm, Rope
from plancha.graph.nodes import Graph, Node, Value
from plancha.weights.tensor import Tensor


class Ops:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._states: list[AttentionState] = []
        self._hidden: Value | None = None
        self._angles: dict[Rope, Value] = {}
        self._reordered: dict[tuple[Value, bytes], Value] = {}

    def embed(self, table: Tensor, scale: float = 1.0) -> Value:
        """The table's row for each token."""
        return self._record(nodes.Embed(table, scale, False, Value(table.columns)))

    def embed_positions(self, table: Tensor) -> Value:
        return self._record(nodes.Embed(table, 1.0, True, Value(table.columns)))

    def add(self, x: Value, y: Value) -> Value:
        return self._record(nodes.Add(x, y, Value(x.width)))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._record(nodes.Normalise(x, norm, Value(x.width)))

    def linear(self, x: Value, layer: Linear, add_to: Value | None = None) -> Value:
        return self._project(x, layer, add_to=add_to)

    def activated(self, x: Value, layer: Linear, activation: Activation) -> Value:
        return self._project(x, layer, activation=activation)

    def gated(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        """activation(gate(x)) * up(x)."""
        return self._project(x, up, activation=activation, gate=self._project(x, gate))

    def experts(self, x: Value, experts: Experts, add_to: Value) -> Value:
        scores = self._project(x, experts.router)
        return self._record(nodes.MixExperts(x, scores, experts, add_to, Value(x.width)))

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._angles:
            angles = Value(2 * len(rope.frequencies))
            self._angles[rope] = self._record(nodes.RopeAngles(rope, angles))
        return self._record(nodes.Rotate(x, self._angles[rope], rope.head_dim, Value(x.width)))

    def attend(self, queries: Value, keys: Value, values: Value, state: AttentionState) -> Value:
        """Store the keys and values, then attend to all that each token may see in the cache."""
        layer, out = len(self._states), Value(queries.width)
        self._states.append(state)
        return self._record(nodes.Attend(queries, keys, values, state, layer, out))

    def select(self, x: Value) -> Value:
        """Keep the rows whose logits are wanted. Earlier values may not be used after this."""
        return self._record(nodes.Select((x,), (Value(x.width),)))

    def _project(
        self,
        x: Value,
        layer: Linear,
        add_to: Value | None = None,
        activation: Activation | None = None,
        gate: Value | None = None,
    ) -> Value:
        self._hidden = x
        if (order := layer.weight.column_order) is not None:
            if (key := (x, order.tobytes())) not in self._reordered:
                self._reordered[key] = self._record(nodes.GatherColumns(x, order, Value(x.width)))
            x = self._reordered[key]
        out = Value(layer.weight.rows)
        return self._record(nodes.Project(x, layer, out, add_to, activation, gate))

    def _record(self, node: Node) -> Value:
        self._nodes.append(node)
        return node.outputs[0]


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def forward(self, ops: Ops) -> Value:
        """Return logits."""


def record(model: Model) -> Graph:
    """The model's graph. No weight is read."""
    ops = Ops()
    logits = model.forward(ops)
    return Graph(ops._nodes, logits, ops._hidden or logits, logits.width, ops._states)
