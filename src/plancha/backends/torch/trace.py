"""Recording a model's calls, before any matrix is read, and running them for a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch

from plancha.backends.batch import LowRank
from plancha.backends.kv_layout import KvLayout
from plancha.backends.torch.cache import Cache, CacheLayer
from plancha.backends.torch.kernels import Finish, Heads, Kernels, Mixture, Scaling
from plancha.backends.torch.matrices import Matrix, Stack
from plancha.backends.torch.place import Place
from plancha.backends.torch.plain.rows import rotate, turns
from plancha.backends.torch.step import TILE_QUERIES, Step
from plancha.graph.ops import Activation, AttentionState, Experts, Linear, Model, Norm, Rope
from plancha.weights.tensor import Tensor


@dataclass(eq=False)
class Value:
    """Activations, and the call that makes them. Other values are among its arguments."""

    width: int
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    @property
    def inputs(self) -> list["Value"]:
        return [each for each in self.arguments if isinstance(each, Value)]


@dataclass
class Projection:
    matrix: Matrix
    finish: Finish
    is_selected: bool  # whether its input has only the rows that are drawn from
    outputs: dict[int, slice] = field(default_factory=dict)  # of each of the trace's layers in it


class Adapter:
    def __init__(self, updates: Sequence[LowRank | None], place: Place) -> None:
        self.updates = [
            update and [Matrix.holding(place.put(each).to(place.dtype)) for each in update]
            for update in updates
        ]


class Trace:
    def __init__(self, model: Model, place: Place, layout: KvLayout | None = None) -> None:
        self.place = place
        package = "triton" if place.uses_triton else "plain"
        self.kernels = cast(Kernels, import_module(f"plancha.backends.torch.{package}"))
        self.matrices: dict[Stack, Matrix] = {}
        self.layers: list[Linear] = []
        self.cache = Cache(layout or KvLayout(), place)
        self.tile_tokens = TILE_QUERIES
        self.widest = 0  # the most numbers that a call before `select` holds for a token
        self.calls: list[Value] = []
        self._step, self._is_selected = Value(0, Step), False
        self._turns: dict[Rope, Value] = {}
        self._hidden: Value | None = None
        self.logits = model.forward(self)
        self.cache.finish()
        self._keep_precise(self.logits)
        self._last_uses = self._prune()

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices.values())

    def run(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits of the step's draws, and the states that they were made from."""
        known: dict[Value, Any] = {self._step: step}
        for call, spent in zip(self.calls, self._last_uses, strict=True):
            known[call] = call.function(
                *[known[each] if isinstance(each, Value) else each for each in call.arguments]
            )
            for value in spent:
                del known[value]
        return known[self.logits].float(), known[self._hidden or self.logits]

    def embed(self, table: Tensor, scale: float = 1.0) -> Value:
        ids, matrix = self._of_step("tokens"), self._matrix((table,))
        return self._record(table.columns, self.kernels.embed, ids, matrix, scale)

    def embed_positions(self, table: Tensor) -> Value:
        ids, matrix = self._of_step("positions"), self._matrix((table,))
        return self._record(table.columns, self.kernels.embed, ids, matrix, 1.0)

    def add(self, x: Value, y: Value) -> Value:
        return self._record(x.width, torch.add, x, y)

    def norm(self, x: Value, norm: Norm) -> Value:
        bias = self.place.put(norm.bias.values()) if norm.bias else None
        scaling = Scaling(self.place.put(norm.weight.values()), bias, norm.epsilon)
        return self._record(x.width, self.kernels.norm, x, scaling)

    def linear(self, x: Value, layer: Linear, add_to: Value | None = None) -> Value:
        return self._project(x, [layer], add_to)

    def linears(self, x: Value, *layers: Linear) -> list[Value]:
        outs = []
        for alike in (list(group) for _, group in groupby(layers, _kind)):
            joined, start = self._project(x, alike), 0
            for width in (layer.weight.rows for layer in alike):
                outs.append(self._record(width, torch.narrow, joined, 1, start, width))
                start += width
        return outs

    def activated(self, x: Value, layer: Linear, activation: Activation) -> Value:
        return self._project(x, [layer], None, activation)

    def gated(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        return self._project(x, [up], self._project(x, [gate]), activation)

    def experts(self, x: Value, experts: Experts, add_to: Value) -> Value:
        self._keep_precise(scores := self.linear(x, experts.router))
        gates, ups, downs = map(self._weights, (experts.gates, experts.ups, experts.downs))
        mixture = Mixture(gates, ups, downs, experts.activation, experts.chosen, experts.normalise)
        self.widest = max(self.widest, experts.chosen * max(x.width, downs[0].columns))
        slots = None if self._is_selected else self._of_step("slots")
        return self._record(x.width, self.kernels.mix_experts, x, scores, add_to, mixture, slots)

    def rope(self, x: Value, rope: Rope) -> Value:
        if rope not in self._turns:
            settings = self._of_step("positions"), self.place.put(rope.frequencies), rope.magnitude
            self._turns[rope] = self._record(2 * len(rope.frequencies), turns, *settings)
        return self._record(x.width, rotate, x, self._turns[rope], rope.head_dim)

    def attend(self, queries: Value, keys: Value, values: Value, state: AttentionState) -> Value:
        self.tile_tokens = min(self.tile_tokens, max(1, TILE_QUERIES * keys.width // queries.width))
        heads = [self._heads(each, state.head_dim) for each in (queries, keys)]
        layer = self.cache.add(state)
        return self._record(queries.width, self.kernels.attend, self._step, *heads, values, layer)

    def select(self, x: Value) -> Value:
        self._is_selected = True
        return self._record(x.width, torch.index_select, x, 0, self._of_step("logits_requests"))

    def _heads(self, x: Value, head_dim: int) -> Value:
        """Leave a head's norm and RoPE to attention, which does them as it writes the cache."""
        scaling = angles = None
        if x.function is rotate and x.arguments[2] == head_dim:
            x, angles, _ = x.arguments
        if x.function is self.kernels.norm:
            source, found = x.arguments
            if len(found.weight) == head_dim and found.bias is None:
                x, scaling = source, found
        return self._record(x.width, Heads, x, scaling, angles)

    def _project(
        self,
        x: Value,
        layers: Sequence[Linear],
        operand: Value | None = None,
        activation: Activation | None = None,
    ) -> Value:
        self._hidden = x
        if (order := layers[0].weight.column_order) is not None:
            x = self._record(x.width, torch.index_select, x, 1, self.place.put(order))
        matrix, bias = self._weights(layers)
        projection, end = (
            Projection(matrix, Finish(bias, activation=activation), self._is_selected),
            0,
        )
        for layer in layers:
            projection.outputs[len(self.layers)] = slice(end, end := end + layer.weight.rows)
            self.layers.append(layer)
        return self._record(end, self._multiply, self._step, x, operand, projection)

    def _multiply(
        self, step: Step, x: torch.Tensor, operand: torch.Tensor | None, projection: Projection
    ) -> torch.Tensor:
        multiply, matrix, update = self.kernels.multiply, projection.matrix, None
        for adapter, choices in step.adapters.items():
            rows = choices[projection.is_selected]
            for layer, outputs in projection.outputs.items():
                if adapter.updates[layer] and len(rows):
                    down, up = adapter.updates[layer]
                    if update is None:
                        update = x.new_zeros((len(x), matrix.rows), dtype=torch.float32)
                    low = multiply(x.index_select(0, rows), down, Finish())
                    update[rows, outputs] = multiply(low, up, Finish(is_precise=True))
        return multiply(x, matrix, projection.finish._replace(update=update, operand=operand))

    def _keep_precise(self, x: Value) -> None:
        for projection in x.arguments:
            if isinstance(projection, Projection):
                projection.finish = projection.finish._replace(is_precise=True)

    def _weights(self, layers: Sequence[Linear]) -> tuple[Matrix, torch.Tensor | None]:
        matrix = self._matrix(tuple(layer.weight for layer in layers))
        if not any(layer.bias for layer in layers):
            return matrix, None
        biases = [
            layer.bias.values() if layer.bias else np.zeros(layer.weight.rows, np.float32)
            for layer in layers
        ]
        return matrix, self.place.put(np.concatenate(biases))

    def _matrix(self, stack: Stack) -> Matrix:
        return self.matrices.setdefault(stack, Matrix.planned(stack, self.place))

    def _of_step(self, name: str) -> Value:
        return self._record(0, getattr, self._step, name)

    def _record(self, width: int, function: Callable[..., Any], *arguments: object) -> Value:
        if not self._is_selected:
            self.widest = max(self.widest, width)
        self.calls.append(Value(width, function, arguments))
        return self.calls[-1]

    def _prune(self) -> list[list[Value]]:
        """Drop the calls that nothing needs. For each other, return what it is the last to use."""
        needed, kept = {self.logits, self._hidden}, {}
        for call in reversed(self.calls):
            if call in needed or any(isinstance(each, CacheLayer) for each in call.arguments):
                kept[call] = list({*call.inputs} - needed)
                needed.update(call.inputs)
        self.calls = list(reversed(kept))
        return list(reversed(kept.values()))


def _kind(layer: Linear) -> tuple[str, bytes]:
    """Layers of one kind can be multiplied as one matrix."""
    order = layer.weight.column_order
    return layer.weight.format.name, b"" if order is None else order.tobytes()
