"""The operations in which models are written. Each records nodes, and computes nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import numpy as np

from plancha.graph import nodes
from plancha.graph.layers import (
    Activation,
    AttentionState,
    Bidirectional,
    Convolution,
    CrossAttention,
    Experts,
    Index,
    Linear,
    NgramHash,
    Norm,
    Recurrence,
    Rope,
)
from plancha.graph.nodes import Graph, Node, Value
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


class Ops:
    def __init__(self, states: Sequence[AttentionState] = ()) -> None:
        """A drafter's layers are numbered after these, which are its target's."""
        self._nodes: list[Node] = []
        self._states = list(states)
        self._hidden: Value | None = None
        self._reported: Value | None = None
        self._residuals: list[Value] = []
        self._angles: dict[Rope, Value] = {}
        self._reordered: dict[tuple[Value, bytes], Value] = {}

    def embed(self, table: Tensor, scale: float = 1.0) -> Value:
        """The table's row for each token."""
        return self._record(nodes.Embed(table, scale, False, Value(table.columns)))

    def embed_positions(self, table: Tensor) -> Value:
        return self._record(nodes.Embed(table, 1.0, True, Value(table.columns)))

    def embed_segments(self, table: Tensor) -> Value:
        return self._record(nodes.EmbedSegments(table, Value(table.columns)))

    def given(self, columns: range, otherwise: Value | None = None) -> Value:
        """Those of the row that a token brings. Other tokens get `otherwise`, or zeros."""
        return self._record(nodes.Given(columns.start, otherwise, Value(len(columns))))

    def embed_ngrams(self, table: Tensor, hashing: NgramHash) -> Value:
        """A convolution that only delays remembers the tokens, as it would any other state."""
        length = len(hashing.multipliers)
        delays = Convolution(
            np.eye(length, dtype=np.float32)[::-1], np.zeros(length, np.float32), False
        )
        history = self.convolve(self._record(nodes.TokenNumbers(Value(length))), delays)
        out = Value(len(hashing.heads) * table.columns)
        return self._record(nodes.EmbedNgrams(history, table, hashing, out))

    def add(self, x: Value, y: Value) -> Value:
        return self._record(nodes.Add(x, y, Value(x.width)))

    def multiply(self, x: Value, gate: Value, *, sigmoid: bool = False) -> Value:
        """The gate has a column for each of x's, or for each equal run of them."""
        return self._record(nodes.Multiply(x, gate, sigmoid, Value(x.width)))

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self._record(nodes.Scale(x, factor, Value(x.width)))

    def cap(self, x: Value, limit: float) -> Value:
        """limit * tanh(x / limit)."""
        return self._record(nodes.Cap(x, limit, Value(x.width)))

    def clamp(self, x: Value, bounds: tuple[float, float]) -> Value:
        return self._record(nodes.Clamp(x, bounds, Value(x.width)))

    def signed_root(self, x: Value, floor: float) -> Value:
        return self._record(nodes.SignedRoot(x, floor, Value(x.width)))

    def columns(self, x: Value, wanted: Iterable[int]) -> Value:
        order = np.fromiter(wanted, np.int32)
        return self._record(nodes.GatherColumns(x, order, Value(len(order))))

    def repeat(self, x: Value, times: int) -> Value:
        return self.columns(x, [*range(x.width)] * times)

    def join(self, x: Value, y: Value, heads: int) -> Value:
        """Each head has its columns of x, and then those of y."""
        return self._record(nodes.Join(x, y, heads, Value(x.width + y.width)))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._record(nodes.Normalise(x, norm, Value(x.width)))

    def linear(self, x: Value, layer: Linear, add_to: Value | None = None) -> Value:
        return self._project(x, layer, add_to=add_to)

    def activated(self, x: Value, layer: Linear, activation: Activation) -> Value:
        return self._project(x, layer, activation=activation)

    def gated(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        """activation(gate(x)) * up(x)."""
        return self._project(x, up, activation=activation, gate=self._project(x, gate))

    def linear_by_head(self, x: Value, weights: Sequence[Tensor]) -> Value:
        """If a head is wider than its matrix, its last columns are taken."""
        out = Value(sum(weight.rows for weight in weights))
        return self._record(nodes.ProjectHeads(x, list(weights), out))

    def experts(
        self,
        x: Value,
        experts: Experts,
        add_to: Value | None = None,
        routed_by: Value | None = None,
    ) -> Value:
        scores = self._project(routed_by or x, experts.router)
        return self._record(nodes.MixExperts(x, scores, experts, add_to, Value(x.width)))

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._angles:
            angles = Value(2 * len(rope.frequencies))
            self._angles[rope] = self._record(nodes.RopeAngles(rope, angles))
        return self.rotate(x, self._angles[rope], rope.head_dim)

    def rotate(self, x: Value, angles: Value, head_dim: int) -> Value:
        """The angles are cosines, and then sines."""
        return self._record(nodes.Rotate(x, angles, head_dim, Value(x.width)))

    def attend(self, queries: Value, keys: Value, values: Value, state: AttentionState) -> Value:
        """Store the keys and values, then attend to all that each token may see in the cache."""
        layer, out = len(self._states), Value(queries.width)
        if isinstance(state, Bidirectional):
            return self._record(nodes.AttendBidirectionally(queries, keys, values, state, out))
        self._states.append(state)
        return self._record(nodes.Attend(queries, keys, values, state, layer, out))

    def store(self, keys: Value, values: Value, state: AttentionState) -> None:
        self._nodes.append(nodes.Store(keys, values, state, len(self._states)))
        self._states.append(state)

    def keep_row(self, x: Value) -> None:
        self._nodes.append(nodes.KeepRow(x))

    def previous_row(self, width: int) -> Value:
        return self._record(nodes.PreviousRow(Value(width)))

    def convolve_chunk(self, x: Value, changes: Value, weights: Floats) -> Value:
        return self._record(nodes.ConvolveChunk(x, changes, weights, Value(x.width)))

    def choose_keys(self, queries: Value, keys: Value, index: Index) -> None:
        """For the next `attend`, whose state has this index."""
        self._nodes.append(nodes.ChooseKeys(queries, keys, index, len(self._states)))

    def attend_again(self, queries: Value, state: AttentionState) -> Value:
        """Attend to what an earlier `attend` has stored."""
        layer = self._states.index(state)
        return self._record(nodes.AttendAgain(queries, state, layer, Value(queries.width)))

    def memorise(self, keys: Value, values: Value, attention: CrossAttention) -> None:
        """For a decoder's `attend_memory`. The two must take their layers in the same order."""
        self._nodes.append(nodes.Memorise(keys, values, attention))

    def attend_memory(self, queries: Value, attention: CrossAttention) -> Value:
        return self._record(nodes.AttendMemory(queries, attention, Value(queries.width)))

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        return self._record(nodes.Convolve(x, convolution, Value(x.width)))

    def recur(
        self, x: Value, steps: Value, rule: Recurrence, strengths: Value | None = None
    ) -> Value:
        """The gated delta rule if there are strengths, and otherwise Mamba-2."""
        out = Value(rule.heads * rule.value_dim)
        return self._record(nodes.Recur(x, steps, strengths, rule, out))

    def select(self, x: Value) -> Value:
        """Keep the rows whose logits are wanted. Earlier values may not be used after this."""
        return self._record(nodes.Select((x,), (Value(x.width),)))

    def residual(self, x: Value) -> Value:
        """Mark the embedding or a layer's output, for passes that add to those."""
        self._residuals.append(x)
        return x

    def report(self, x: Value) -> None:
        """Make these selected rows a decoder's hidden states."""
        self._reported = x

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
        """Return logits or, for an encoder, the final hidden states."""


def record_more(graph: Graph, extend: Callable[[Ops], None]) -> Graph:
    """Nodes that may read the graph's values. They are returned alone, with the states of both."""
    extend(ops := Ops(graph.states))
    return Graph(ops._nodes, None, None, graph.vocab_size, ops._states)


def record(model: Model, states: Sequence[AttentionState] = ()) -> Graph:
    """The model's graph. No weight is read."""
    ops = Ops(states)
    out = model.forward(ops)
    hidden = ops._reported or ops._hidden or out
    graph = Graph(ops._nodes, out, hidden, out.width, ops._states, ops._residuals)
    return Graph(ops._nodes, None, out, model.vocab_size, []) if graph.is_encoder else graph
