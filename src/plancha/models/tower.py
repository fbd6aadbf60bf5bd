"""What the networks that take in images and sound have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from plancha.graph.layers import Activation, AttentionState, Bidirectional, Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Heads, PlainMlp, Residual
from plancha.models.parameters import Parameters


@dataclass(frozen=True, eq=False)
class Tower:
    """An encoder whose tokens bring rows of numbers, and have no ids."""

    max_positions: int
    network: Callable[[Ops], Value]
    vocab_size = 1

    def forward(self, ops: Ops) -> Value:
        return ops.select(self.network(ops))


class LayerNames(NamedTuple):
    attention_norm: str
    mlp_norm: str
    up: str
    down: str
    attention: str = "self_attn"
    output: str = "out_proj"


@dataclass(frozen=True)
class LayerReader:
    """Of layers whose blocks each begin with a layer norm."""

    weights: Parameters
    names: LayerNames
    width: int
    inner: int
    heads: Heads
    epsilon: float
    activation: Activation

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight, bias = (
            self.weights.tensor(f"{name}.{part}", width or self.width)
            for part in ("weight", "bias")
        )
        return Norm(weight, self.epsilon, bias)

    def layer(self, name: str) -> list[Residual]:
        return [Residual(*self.attention(name, Bidirectional)), self.mlp(name)]

    def attention(self, layer: str, kind: type[AttentionState]) -> tuple[Norm, Attention]:
        weights, heads, name = self.weights, self.heads, f"{layer}.{self.names.attention}"
        parts = heads.projections(*(f"{name}.{role}_proj" for role in "qkv"))
        weights.unfuse(f"{name}.qkv", parts, self.width)
        norm = weights.smoothed(self.norm(f"{layer}.{self.names.attention_norm}"), *parts)
        query, key, value, output = (
            weights.linear(each, self.width, self.width)
            for each in (*parts, f"{name}.{self.names.output}")
        )
        return norm, Attention(
            query, key, value, output, kind(heads.kv, heads.dim, heads.dim**-0.5)
        )

    def mlp(self, layer: str) -> Residual:
        weights, up, down = self.weights, f"{layer}.{self.names.up}", f"{layer}.{self.names.down}"
        norm = weights.smoothed(self.norm(f"{layer}.{self.names.mlp_norm}"), up)
        layers = (
            weights.linear(up, self.inner, self.width),
            weights.linear(down, self.width, self.inner),
        )
        return Residual(norm, PlainMlp(*layers, self.activation))
