"""The weights and settings of each kind of layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    name: str = ""  # by which adapters know it
    # If the checkpoint has it within a larger layer: that one's name, these outputs, and its count.
    fused: tuple[str, range, int] | None = None

    @property
    def fused_name(self) -> str:
        return self.fused[0] if self.fused else ""


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm. It applies to each run as long as the weight."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None

    def is_rms_of(self, width: int) -> bool:
        return self.bias is None and self.weight.columns == width


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cubic * x^3), with x capped at the limit.

    As a gate, it multiplies a value that is kept within the limit and then shifted.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Activation()
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which the router chooses a few for each token."""

    router: Linear
    gates: Sequence[Linear]
    ups: Sequence[Linear]
    downs: Sequence[Linear]
    activation: Activation
    chosen: int
    normalise: bool  # whether the softmax is over the chosen experts or over all


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns dimensions i and i + len(frequencies) of each head by position * frequencies[i]."""

    head_dim: int
    frequencies: Floats
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class AttentionState:
    """One layer's causal attention. Each instance gets its own part of every KV page."""

    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens each sees, itself included
    sinks: Tensor | None = None  # each query head's score for a key whose value is zero
