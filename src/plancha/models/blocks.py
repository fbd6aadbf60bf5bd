"""The parts that architectures share."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from plancha.errors import ModelError
from plancha.graph.layers import (
    GELU_TANH,
    RELU_SQUARED,
    SILU,
    Activation,
    AttentionState,
    Linear,
    Norm,
    Rope,
)
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

MAX_HEAD_DIM = 576

_ACTIVATIONS = {
    "silu": SILU,
    "swish": SILU,
    "gelu_new": GELU_TANH,
    "gelu_pytorch_tanh": GELU_TANH,
    "relu2": RELU_SQUARED,
}


def read_activation(config: Settings, key: str) -> Activation:
    config.expect(key, *_ACTIVATIONS)
    return _ACTIVATIONS[config.text(key)]


def unweighted_norm(width: int, epsilon: float) -> Norm:
    return Norm(Tensor.holding("ones", np.ones(width, np.float32)), epsilon)


class Block(Protocol):
    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value: ...


@dataclass(frozen=True)
class Residual:
    """x + scale * after(block(before(x)))."""

    before: Norm | None
    block: Block
    after: Norm | None = None
    scale: float = 1.0

    def __call__(self, ops: Ops, x: Value) -> Value:
        normed = ops.norm(x, self.before) if self.before else x
        if not self.after and self.scale == 1:
            return self.block(ops, normed, add_to=x)
        y = self.block(ops, normed)
        return ops.add(x, ops.scale(ops.norm(y, self.after) if self.after else y, self.scale))


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int

    @classmethod
    def read(cls, config: Settings) -> "Heads":
        queries = config.size("num_attention_heads")
        kv = config.size("num_key_value_heads", queries)
        dim = config.size("head_dim", config.size("hidden_size") // queries)
        if queries % kv:
            raise ModelError(f"{config.origin}: {queries} heads cannot share {kv} KV heads evenly")
        if dim % 2 or dim > MAX_HEAD_DIM:
            raise ModelError(
                f"{config.origin}: heads of {dim} dimensions are not supported; "
                f"the number must be even and at most {MAX_HEAD_DIM}"
            )
        return cls(queries, kv, dim)

    def projections(self, query: str, key: str, value: str) -> dict[str, range]:
        """The three layers' outputs within a fused one."""
        keys_at, size = self.queries * self.dim, self.kv * self.dim
        values_at = keys_at + size
        return {
            query: range(keys_at),
            key: range(keys_at, values_at),
            value: range(values_at, values_at + size),
        }


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    state: AttentionState
    rope: Rope | None = None
    head_norms: tuple[Norm, Norm] | None = None  # of the queries and of the keys
    gate: Linear | None = None  # its sigmoid multiplies each head, or each of their dimensions
    query_rope: Rope | None = None  # if it is not the keys'
    turns: Value | None = None  # angles that the tokens bring, in place of a RoPE's

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        queries, keys, values = (ops.linear(x, each) for each in (self.query, self.key, self.value))
        gate = self.gate and ops.linear(x, self.gate)
        if self.head_norms:
            queries, keys = map(ops.norm, (queries, keys), self.head_norms)
        if self.rope:
            queries, keys = (
                ops.rope(queries, self.query_rope or self.rope),
                ops.rope(keys, self.rope),
            )
        if self.turns:
            queries, keys = (
                ops.rotate(x, self.turns, self.state.head_dim) for x in (queries, keys)
            )
        y = ops.attend(queries, keys, values, self.state)
        return ops.linear(ops.multiply(y, gate, sigmoid=True) if gate else y, self.output, add_to)


class MlpNames(NamedTuple):
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_and_up: str = "gate_up_proj"


USUAL_NAMES = MlpNames()


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    @classmethod
    def read(
        cls,
        weights: Parameters,
        name: str,
        width: int,
        inner: int,
        activation: Activation,
        roles: MlpNames = USUAL_NAMES,
    ) -> "GatedMlp":
        gate, up, down, both = (f"{name}.{role}" for role in roles)
        weights.unfuse(both, {gate: range(inner), up: range(inner, 2 * inner)}, width)
        halves = weights.linear(gate, inner, width), weights.linear(up, inner, width)
        return cls(*halves, weights.linear(down, width, inner), activation)

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        return ops.linear(ops.gated(x, self.gate, self.up, self.activation), self.down, add_to)


@dataclass(frozen=True)
class PlainMlp:
    up: Linear
    down: Linear
    activation: Activation

    @classmethod
    def read(
        cls, weights: Parameters, name: str, width: int, inner: int, activation: Activation
    ) -> "PlainMlp":
        up = weights.linear(f"{name}.up_proj", inner, width)
        return cls(up, weights.linear(f"{name}.down_proj", width, inner), activation)

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        return ops.linear(ops.activated(x, self.up, self.activation), self.down, add_to)
