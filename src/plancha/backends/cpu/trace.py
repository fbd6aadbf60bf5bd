"""Recording a model's calls as native ops, before any weight is read."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from plancha._native import Finish
from plancha.backends.calibration import hadamard_order
from plancha.backends.cpu.kv_plan import KvPlan
from plancha.backends.cpu.packing import packed_bytes, padded
from plancha.backends.kv_layout import KvLayout
from plancha.graph.ops import (
    SILU,
    Activation,
    AttentionState,
    Experts,
    Linear,
    Model,
    Norm,
    Rope,
)
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor

_NO_WINDOW = 2**31 - 1


@dataclass(eq=False)
class Value:
    """Activations that will be given a buffer."""

    width: int
    last_use: int = 0  # the index of an op


@dataclass
class Op:
    """A call to a method of the native Program, with values and matrices still to be placed."""

    method: str
    arguments: tuple[object, ...]
    values: list[Value] = field(default_factory=list)


class _Part(NamedTuple):
    layer: Linear
    out: Value
    finish: Finish = Finish.STORE
    operand: Value | None = None
    activation: Activation = SILU

    def input_order(self) -> bytes:
        order = self.layer.weight.column_order
        return b"" if order is None else order.tobytes()


class Trace:
    def __init__(self, model: Model, layout: KvLayout | None = None) -> None:
        self.ops: list[Op] = []
        self.matrices: dict[Tensor, None] = {}  # in the order of their first use
        self.layers: list[Linear] = []  # of the projections, in order
        self.hidden: Value | None = None  # the input of the last
        self._turns: dict[Rope, Value] = {}
        self.kv = KvPlan(layout or KvLayout())
        self.taps: list[tuple[int, tuple[Value, Value, Value]]] = []  # with their heads' size
        self.states: list[AttentionState] = []
        self.logits = model.forward(self)
        self.vocab_size = self.logits.width
        self._record("sample", self.logits)
        self.kv.finish()
        for value in (value for _, values in self.taps for value in values):
            value.last_use = len(self.ops)

    @property
    def weight_bytes(self) -> int:
        return sum(map(packed_bytes, self.matrices))

    @property
    def page_bytes(self) -> int:
        return self.kv.page.size

    def activation_bytes(self, rows: int) -> int:
        """With a large vocabulary, most of these are the logits."""
        return 4 * rows * sum(padded(owner.width) for owner in set(self.buffer_owners().values()))

    def buffer_owners(self) -> dict[Value, Value]:
        """Whose buffer each value takes. A few serve for each width, and so stay in the cache."""
        owners: dict[Value, Value] = {}
        spare: dict[int, list[Value]] = defaultdict(list)
        for index, op in enumerate(self.ops):
            for value in op.values:
                if value not in owners:
                    owners[value] = spare[value.width].pop() if spare[value.width] else value
            for value in op.values:
                if value.last_use == index:
                    spare[value.width].append(owners[value])
        return owners

    def embed(self, table: Tensor, scale: float = 1.0) -> Value:
        return self._produce(table.columns, "embed", table, scale)

    def embed_positions(self, table: Tensor) -> Value:
        return self._produce(table.columns, "embed_positions", table)

    def add(self, x: Value, y: Value) -> Value:
        return self._produce(x.width, "add", x, y)

    def norm(self, x: Value, norm: Norm) -> Value:
        bias = norm.bias and norm.bias.values()
        return self._produce(x.width, "norm", x, norm.weight.values(), bias, norm.epsilon)

    def linear(self, x: Value, layer: Linear, add_to: Value | None = None) -> Value:
        out = Value(layer.weight.rows)
        self._project(x, _Part(layer, out, Finish.ADD if add_to else Finish.STORE, add_to))
        return out

    def linears(self, x: Value, *layers: Linear) -> list[Value]:
        outs = [Value(layer.weight.rows) for layer in layers]
        self._project(x, *map(_Part, layers, outs))
        return outs

    def activated(self, x: Value, layer: Linear, activation: Activation) -> Value:
        out = Value(layer.weight.rows)
        self._project(x, _Part(layer, out, Finish.ACTIVATE, None, activation))
        return out

    def gated(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        out = Value(up.weight.rows)
        self._project(x, _Part(gate, out), _Part(up, out, Finish.GATE, out, activation))
        return out

    def experts(self, x: Value, experts: Experts, add_to: Value) -> Value:
        scores = self.linear(x, experts.router)
        layers = [
            tuple(map(_weights, each)) for each in (experts.gates, experts.ups, experts.downs)
        ]
        routing = experts.activation, experts.chosen, experts.normalise
        return self._produce(x.width, "mix_experts", x, scores, *layers, *routing, add_to)

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._turns:
            width = 2 * len(rope.frequencies)
            self._turns[rope] = self._produce(width, "turns", rope.frequencies, rope.magnitude)
        return self._produce(x.width, "rotate", x, self._turns[rope], rope.head_dim)

    def attend(self, queries: Value, keys: Value, values: Value, state: AttentionState) -> Value:
        layout, plan, dim = self.kv.layout, self.kv.add(state), state.head_dim
        self.states.append(state)
        if layout.is_tapped:
            self.taps.append((dim, (queries, keys, values)))

        def rotated(x: Value) -> Value:
            if not layout.format.is_rotated:
                return x
            return self._produce(x.width, "hadamard", x, hadamard_order(dim))

        def rebased(x: Value) -> Value:
            return x if plan.basis is None else self._produce(x.width, "rebase", x, plan.basis, dim)

        inputs = rebased(rotated(queries)), rebased(rotated(keys)), rotated(values)
        rule = state.scale, state.window or _NO_WINDOW, state.sinks and state.sinks.values()
        call = *inputs, plan.place, *rule
        # The rotation is its own inverse.
        return rotated(self._produce(queries.width, plan.method, call, *plan.further_arguments))

    def select(self, x: Value) -> Value:
        """Rows mix only in attention, so they are dropped as soon as the last has run."""
        cut = max(
            (i + 1 for i, op in enumerate(self.ops) if op.method.startswith("attend")),
            default=len(self.ops),
        )
        self.ops, later = self.ops[:cut], self.ops[cut:]
        earlier = {value for op in self.ops for value in op.values}
        needed = [x, *(value for op in later for value in op.values)]
        kept = {value: Value(value.width) for value in needed if value in earlier}

        def swap(argument: object) -> object:
            if isinstance(argument, tuple):
                return tuple(map(swap, argument))
            return kept.get(argument, argument) if isinstance(argument, Value) else argument

        self._record("select", tuple(kept.items()))
        for op in later:
            self._record(op.method, *map(swap, op.arguments))
        return kept.get(x, x)

    def exchange(self, function: Callable[..., None], *values: Value) -> None:
        self._record("exchange", function, *values)

    def narrow(self, ops: Sequence[Op]) -> None:
        """Keep only these ops, and the weights that they use."""
        self.ops, self.matrices = [], {}
        for op in ops:
            self._record(op.method, *op.arguments)
        projected = {
            weight
            for op in ops
            if op.method == "project"
            for (weight, _), *_ in cast(Any, op.arguments[1])
        }
        self.layers = [layer for layer in self.layers if layer.weight in projected]

    def _project(self, x: Value, *parts: _Part) -> None:
        self.layers += [part.layer for part in parts]
        self.hidden = x
        for order, alike in groupby(parts, _Part.input_order):
            source = (
                self._produce(x.width, "gather", x, np.frombuffer(order, np.int32)) if order else x
            )
            products = [
                (_weights(p.layer), p.finish, p.activation, p.operand, p.out) for p in alike
            ]
            self._record("project", source, tuple(products))

    def _produce(self, width: int, method: str, *arguments: object) -> Value:
        out = Value(width)
        self._record(method, *arguments, out)
        return out

    def _record(self, method: str, *arguments: object) -> None:
        op = Op(method, arguments)
        self._note_uses(op, arguments)
        self.ops.append(op)

    def _note_uses(self, op: Op, argument: object) -> None:
        if isinstance(argument, tuple):
            for each in argument:
                self._note_uses(op, each)
        elif isinstance(argument, Tensor):
            self.matrices[argument] = None
        elif isinstance(argument, Value) and argument not in op.values:
            argument.last_use = len(self.ops)
            op.values.append(argument)


def _weights(layer: Linear) -> tuple[Tensor, Floats | None]:
    spare = padded(layer.weight.rows) - layer.weight.rows
    return layer.weight, np.pad(layer.bias.values(), (0, spare)) if layer.bias else None
