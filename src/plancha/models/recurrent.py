"""The blocks that keep a recurrent state in place of keys and values."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plancha.graph.layers import SILU, Convolution, Linear, Norm, Recurrence
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import MAX_HEAD_DIM
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

MAX_TAPS = 16


class StateShape(NamedTuple):
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    taps: int

    @classmethod
    def read(cls, config: Settings, *keys: str) -> "StateShape":
        """The keys are those of the fields."""
        shape = cls(*map(config.size, keys))
        if shape.heads % shape.key_heads:
            raise config.wrong(keys[0], f"a divisor of {keys[2]}")
        if shape.key_dim > MAX_HEAD_DIM:
            raise config.wrong(keys[1], f"at most {MAX_HEAD_DIM}")
        return shape

    @property
    def inner(self) -> int:
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.key_heads * self.key_dim


def read_convolution(
    weights: Parameters, name: str, channels: int, taps: int, *, has_silu: bool
) -> Convolution:
    if not 1 < taps <= MAX_TAPS:
        raise weights.error(f"has convolutions of {taps} taps, and not of 2 to {MAX_TAPS}")
    taken, bias = weights.values(f"{name}.weight", channels, taps), weights.bias(name, channels)
    return Convolution(taken, bias.values() if bias else np.zeros(channels, np.float32), has_silu)


def read_recurrence(
    weights: Parameters, name: str, shape: StateShape, *, keys_alternate: bool = False
) -> Recurrence:
    heads = shape.heads
    if f"{name}.A" in weights:  # as in GGUF
        rates = weights.values(f"{name}.A", heads)
    else:
        rates = -np.exp(weights.values(f"{name}.A_log", heads))
    skips = weights.values(f"{name}.D", heads) if f"{name}.D" in weights else np.zeros_like(rates)
    biases, sizes = weights.values(f"{name}.dt_bias", heads), (shape.key_dim, shape.value_dim)
    return Recurrence(shape.key_heads, *sizes, biases, rates, skips, keys_alternate)


@dataclass(frozen=True)
class DeltaNet:
    input: Linear
    steps: Linear
    strengths: Linear
    gate: Linear
    output: Linear
    convolution: Convolution
    rule: Recurrence
    norm: Norm
    gates_by_sigmoid: bool = False  # and not by SiLU

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        mixed, steps, strengths = (
            ops.linear(x, each) for each in (self.input, self.steps, self.strengths)
        )
        gate = (
            ops.linear(x, self.gate) if self.gates_by_sigmoid else ops.activated(x, self.gate, SILU)
        )
        y = ops.recur(ops.convolve(mixed, self.convolution), steps, self.rule, strengths)
        y = ops.multiply(ops.norm(y, self.norm), gate, sigmoid=self.gates_by_sigmoid)
        return ops.linear(y, self.output, add_to)


@dataclass(frozen=True)
class Mamba2:
    gate: Linear
    input: Linear
    steps: Linear
    output: Linear
    convolution: Convolution
    rule: Recurrence
    norm: Norm

    @classmethod
    def read(
        cls, config: Settings, weights: Parameters, name: str, shape: StateShape, epsilon: float
    ) -> "Mamba2":
        config.expect("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
        width, inner, channels = config.size("hidden_size"), shape.inner, shape.channels
        parts = {
            f"{name}.gate": range(inner),
            f"{name}.input": range(inner, inner + channels),
            f"{name}.steps": range(inner + channels, inner + channels + shape.heads),
        }
        weights.unfuse(f"{name}.in_proj", parts, width)
        scaling = Tensor.holding(name, weights.values(f"{name}.norm.weight", inner))
        return cls(
            weights.linear(f"{name}.gate", inner, width),
            weights.linear(f"{name}.input", channels, width),
            weights.exact_linear(f"{name}.steps", shape.heads, width),
            weights.linear(f"{name}.out_proj", width, inner),
            read_convolution(weights, f"{name}.conv1d", channels, shape.taps, has_silu=True),
            read_recurrence(weights, name, shape),
            Norm(scaling, epsilon, groups=shape.key_heads),
        )

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        gate = ops.activated(x, self.gate, SILU)
        mixed, steps = ops.linear(x, self.input), ops.linear(x, self.steps)
        y = ops.recur(ops.convolve(mixed, self.convolution), steps, self.rule)
        return ops.linear(ops.norm(ops.multiply(y, gate), self.norm), self.output, add_to)
