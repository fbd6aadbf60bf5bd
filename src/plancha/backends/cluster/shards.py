"""Tensor parallelism: each rank computes some of every layer's outputs, and the ranks swap them.

No sum is ever split between ranks, so the bits are those of one process, in any weight format.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np

from plancha.backends.cpu.trace import Trace, Value
from plancha.errors import ModelError
from plancha.graph.ops import (
    Activation,
    AttentionState,
    Experts,
    Linear,
    Model,
    Norm,
    Ops,
    Rope,
    X,
)
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor

# Takes each rank's columns, this rank's part, and the whole to fill in.
Gather = Callable[[list[range], Floats, Floats], None]


def share(count: int, rank: int, size: int, unit: int = 1) -> range:
    """The first rank gets the least, as it also has the embedding and the head."""
    return range(count * rank // size * unit, count * (rank + 1) // size * unit)


class Shard:
    """One rank's part of a model. `whole` is the model's own trace."""

    def __init__(self, model: Model, whole: Trace, rank: int, size: int, gather: Gather) -> None:
        if (heads := min(state.kv_heads for state in whole.states)) < size:
            raise ModelError(f"tensor_parallel_size is {size}, but there are {heads} KV heads")
        self.vocab_size, self.max_positions = model.vocab_size, model.max_positions
        self.outputs: dict[str, range] = {}  # that this rank has, of each layer that is shared out
        self._model = model
        self._whole = whole
        self._rank, self._size = rank, size
        self._gather = gather

    def forward(self, ops: Ops[X]) -> X:
        self._trace = cast(Trace, ops)
        return cast(X, self._model.forward(self))

    def embed(self, table: Tensor, scale: float = 1.0) -> Value:
        return self._from_first(table.columns, lambda: self._trace.embed(table, scale))

    def embed_positions(self, table: Tensor) -> Value:
        return self._from_first(table.columns, lambda: self._trace.embed_positions(table))

    def add(self, x: Value, y: Value) -> Value:
        return self._trace.add(x, y)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._trace.norm(x, norm)

    def rope(self, x: Value, rope: Rope) -> Value:
        return self._trace.rope(x, rope)

    def select(self, x: Value) -> Value:
        return self._trace.select(x)

    def linear(self, x: Value, layer: Linear, add_to: Value | None = None) -> Value:
        if layer is self._whole.layers[-1]:
            return self._trace.linear(x, layer) if self._rank == 0 else x
        out = self._joined(self._trace.linear(x, self._part(layer)), layer.weight.rows)
        return self._trace.add(out, add_to) if add_to else out

    def linears(self, x: Value, *layers: Linear) -> list[Value]:
        """These are attention's, which stay apart, by heads, until it has run."""
        heads = self._whole.states[len(self._trace.states)].kv_heads
        return self._trace.linears(x, *(self._part(layer, heads) for layer in layers))

    def activated(self, x: Value, layer: Linear, activation: Activation) -> Value:
        part = self._trace.activated(x, self._part(layer), activation)
        return self._joined(part, layer.weight.rows)

    def gated(self, x: Value, gate: Linear, up: Linear, activation: Activation) -> Value:
        part = self._trace.gated(x, self._part(gate), self._part(up), activation)
        return self._joined(part, up.weight.rows)

    def experts(self, x: Value, experts: Experts, add_to: Value) -> Value:
        raise ModelError("experts cannot be split by tensor; use pipeline_parallel_size")

    def attend(self, queries: Value, keys: Value, values: Value, state: AttentionState) -> Value:
        heads = len(self._shares(state.kv_heads)[self._rank])
        part = self._trace.attend(queries, keys, values, replace(state, kv_heads=heads))
        return self._joined(part, part.width // heads * state.kv_heads, state.kv_heads)

    def _shares(self, width: int, pieces: int | None = None) -> list[range]:
        pieces = pieces or width
        return [share(pieces, rank, self._size, width // pieces) for rank in range(self._size)]

    def _part(self, layer: Linear, pieces: int | None = None) -> Linear:
        self.outputs[layer.name] = rows = self._shares(layer.weight.rows, pieces)[self._rank]
        wanted = np.array(rows)
        return Linear(layer.weight.take(wanted), layer.bias and layer.bias.take(wanted), layer.name)

    def _joined(self, part: Value, width: int, pieces: int | None = None) -> Value:
        shares, whole = self._shares(width, pieces), Value(width)
        self._trace.exchange(lambda own, out: self._gather(shares, own, out), part, whole)
        return whole

    def _from_first(self, width: int, compute: Callable[[], Value]) -> Value:
        shares = [range(width)] + [range(0)] * (self._size - 1)
        whole = compute() if self._rank == 0 else Value(width)
        own = len(shares[self._rank])
        self._trace.exchange(lambda out: self._gather(shares, out[:, :own], out), whole)
        return whole
