"""A model's forward pass as a list of typed nodes, which passes rewrite and back ends run."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from plancha.errors import ModelError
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
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


@dataclass(eq=False)
class Value:
    """Activations: a row of this width for each token. One node makes them."""

    width: int


@dataclass(eq=False)
class Node:
    """One op. It makes the values in its field `out`, and reads those in its other fields."""

    # Whether each row of the outputs depends only on the same row of the inputs.
    is_row_wise: ClassVar[bool] = False

    @cached_property
    def inputs(self) -> list[Value]:
        read = (getattr(self, field.name) for field in fields(self) if field.name != "out")
        return list(_values_in(tuple(read)))

    @cached_property
    def outputs(self) -> list[Value]:
        return list(_values_in(getattr(self, "out", None)))

    @property
    def state(self) -> AttentionState | None:
        """The attention whose keys and values it stores."""
        return None

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing reads its outputs."""
        return self.state is not None

    @property
    def matrices(self) -> list[Tensor]:
        """Its large weights, which a back end stores in a form of its own."""
        return []

    def substituted(self, values: Mapping[Value, Value]) -> Self:
        return type(self)(*(_swapped(getattr(self, each.name), values) for each in fields(self)))


def _swapped(field: Any, values: Mapping[Value, Value]) -> Any:
    if type(field) is tuple:
        return tuple(_swapped(each, values) for each in field)
    return values.get(field, field) if isinstance(field, Value) else field


def _values_in(field: object) -> Iterator[Value]:
    if isinstance(field, Value):
        yield field
    elif type(field) is tuple:
        for each in field:
            yield from _values_in(each)


class RowWise(Node):
    is_row_wise = True


@dataclass(eq=False)
class Embed(Node):
    """The table's row for each token's id, or for its position."""

    table: Tensor
    scale: float
    by_position: bool
    out: Value

    @property
    def matrices(self) -> list[Tensor]:
        return [self.table]


@dataclass(eq=False)
class EmbedSegments(Node):
    """The table's second row, if it has one, for a pair's second text. Otherwise its first."""

    table: Tensor
    out: Value

    @property
    def matrices(self) -> list[Tensor]:
        return [self.table]


@dataclass(eq=False)
class Given(Node):
    """Some columns of the row that a token brings. Other tokens get `otherwise`, or zeros."""

    first_column: int
    otherwise: Value | None
    out: Value


@dataclass(eq=False)
class TokenNumbers(Node):
    """Every column is 1 + the token's id, so that a state's zeros stand for no token."""

    out: Value


@dataclass(eq=False)
class EmbedNgrams(RowWise):
    """The heads' rows, side by side. The history has token numbers, the latest first."""

    history: Value
    table: Tensor
    hashing: NgramHash
    out: Value

    @property
    def matrices(self) -> list[Tensor]:
        return [self.table]


@dataclass(eq=False)
class Add(RowWise):
    x: Value
    y: Value
    out: Value


@dataclass(eq=False)
class Multiply(RowWise):
    """Each column of the gate, or its sigmoid, multiplies an equal run of x's columns."""

    x: Value
    gate: Value
    is_sigmoid: bool
    out: Value


@dataclass(eq=False)
class Scale(RowWise):
    x: Value
    factor: float
    out: Value


@dataclass(eq=False)
class Cap(RowWise):
    """limit * tanh(x / limit)."""

    x: Value
    limit: float
    out: Value


@dataclass(eq=False)
class Clamp(RowWise):
    x: Value
    bounds: tuple[float, float]
    out: Value


@dataclass(eq=False)
class SignedRoot(RowWise):
    """sign(x) * sqrt(max(|x|, floor))."""

    x: Value
    floor: float
    out: Value


@dataclass(eq=False)
class Join(RowWise):
    """Each head has its columns of x, and then those of y."""

    x: Value
    y: Value
    heads: int
    out: Value


@dataclass(eq=False)
class Normalise(RowWise):
    x: Value
    norm: Norm
    out: Value


@dataclass(eq=False)
class GatherColumns(RowWise):
    x: Value
    order: NDArray[np.int32]
    out: Value


@dataclass(eq=False)
class Project(RowWise):
    """y = layer(x), and then one of: y, y + add_to, activation(y), activation(gate) * y."""

    x: Value
    layer: Linear
    out: Value
    add_to: Value | None = None
    activation: Activation | None = None
    gate: Value | None = None

    @property
    def matrices(self) -> list[Tensor]:
        return [self.layer.weight]


@dataclass(eq=False)
class ProjectHeads(RowWise):
    """Each head has a matrix of its own. If that is narrower, it takes the head's last columns."""

    x: Value
    weights: list[Tensor]
    out: Value

    @property
    def matrices(self) -> list[Tensor]:
        return self.weights


@dataclass(eq=False)
class MixExperts(RowWise):
    x: Value
    scores: Value  # the router's
    experts: Experts
    add_to: Value | None
    out: Value

    @property
    def matrices(self) -> list[Tensor]:
        experts = self.experts
        return [layer.weight for layer in (*experts.gates, *experts.ups, *experts.downs)]


@dataclass(eq=False)
class RopeAngles(Node):
    """The cosines, and then the sines, for each token's position."""

    rope: Rope
    out: Value


@dataclass(eq=False)
class Rotate(RowWise):
    x: Value
    angles: Value
    head_dim: int
    out: Value


@dataclass(eq=False)
class Attend(Node):
    """Stores the keys and values, then attends to all that each token may see in the cache."""

    queries: Value
    keys: Value
    values: Value
    attention: AttentionState
    layer: int  # an index into Graph.states
    out: Value

    @property
    def state(self) -> AttentionState:
        return self.attention


@dataclass(eq=False)
class Store(Node):
    """Stores the keys and values, for another graph's `Attend`."""

    has_effects = True

    keys: Value
    values: Value
    attention: AttentionState
    layer: int


@dataclass(eq=False)
class KeepRow(Node):
    """Stores each token's row in its page, in 16 bits. A graph has at most one."""

    has_effects = True

    x: Value


@dataclass(eq=False)
class PreviousRow(Node):
    """What `KeepRow` has stored for the token before, or zeros."""

    out: Value


@dataclass(eq=False)
class ConvolveChunk(Node):
    """out[i] = sum over t of (weights[t] + changes[i, t]) * x[i - t], within the chunk.

    A tap has one change for each equal run of columns.
    """

    x: Value
    changes: Value
    weights: Floats  # [tap, column]
    out: Value


@dataclass(eq=False)
class ChooseKeys(Node):
    """Stores the index's keys, and decides what each token sees in the layer's coming `Attend`."""

    has_effects = True

    queries: Value
    keys: Value
    index: Index
    layer: int


@dataclass(eq=False)
class AttendAgain(RowWise):
    """Attends to what an earlier layer has stored. It reads no other row, so it is row-wise."""

    queries: Value
    attention: AttentionState
    layer: int
    out: Value


@dataclass(eq=False)
class AttendBidirectionally(Node):
    """Each chunk is a whole input, whose tokens see one another."""

    queries: Value
    keys: Value
    values: Value
    attention: Bidirectional
    out: Value


@dataclass(eq=False)
class Memorise(Node):
    """Stores the keys and values in the chunk's memory."""

    has_effects = True

    keys: Value
    values: Value
    attention: CrossAttention


@dataclass(eq=False)
class AttendMemory(Node):
    queries: Value
    attention: CrossAttention
    out: Value


class Recurrent(Node):
    """It has a state of a fixed size for each sequence, which every token changes."""

    has_effects = True


@dataclass(eq=False)
class Convolve(Recurrent):
    x: Value
    convolution: Convolution
    out: Value


@dataclass(eq=False)
class Recur(Recurrent):
    x: Value
    steps: Value
    strengths: Value | None
    rule: Recurrence
    out: Value


@dataclass(eq=False)
class Select(Node):
    """Keeps the rows whose logits are wanted. No later node reads an earlier value."""

    has_effects = True  # a rank with no logits must still gather as many rows as the others

    xs: tuple[Value, ...]
    out: tuple[Value, ...]


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # in the order that they run
    # An encoder has no logits, and one process's part of a model may have neither.
    logits: Value | None
    hidden: Value | None  # what the logits are projected from, unless the model reports another
    # These describe the whole model, even in a part of it.
    vocab_size: int
    states: list[AttentionState]
    residuals: Sequence[Value] = ()  # as they were recorded: the embedding, and each layer's output

    @property
    def results(self) -> list[Value]:
        return [value for value in (self.logits, self.hidden) if value]

    @property
    def matrices(self) -> list[Tensor]:
        """In the order of their first use."""
        return list(dict.fromkeys(each for node in self.nodes for each in node.matrices))

    @property
    def own_states(self) -> list[AttentionState]:
        """Without a drafter's, which come last."""
        return [each for each in self.states if not each.only_drafts]

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(node, Recurrent) for node in self.nodes)

    @property
    def is_encoder(self) -> bool:
        """A tower counts as one, and has no embedding."""
        kinds = set(map(type, self.nodes))
        return AttendBidirectionally in kinds or isinstance(self.nodes[0], Given)

    @property
    def memory_tokens(self) -> int:
        reading = (node for node in self.nodes if isinstance(node, AttendMemory))
        return max((node.attention.tokens for node in reading), default=0)

    @property
    def shares_caches(self) -> bool:
        return any(isinstance(node, AttendAgain) for node in self.nodes)

    def with_nodes(self, nodes: list[Node]) -> "Graph":
        return replace(self, nodes=nodes)

    def require_kernels(self, kernels: Container[type[Node]], backend: str) -> None:
        for kind in map(type, self.nodes):
            if kind not in kernels:
                raise ModelError(
                    f"this model needs the op {kind.__name__}, which the {backend} back end lacks"
                )
