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
    fused: tuple[str, Sequence[int], int] | None = None
    is_rescaled: bool = False  # so that its input is not the one that an adapter expects

    @property
    def fused_name(self) -> str:
        return self.fused[0] if self.fused else ""


@dataclass(frozen=True)
class Norm:
    """An RMS norm or, with a bias, a layer norm. A weight that is shorter than a row repeats."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    groups: int = 1  # into which the weight's columns fall, each normalised apart

    @property
    def run(self) -> int:
        return self.weight.columns // self.groups

    def is_rms_of(self, width: int) -> bool:
        return self.bias is None and self.weight.columns == self.run == width


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cubic * x^3), with x capped at the limit.

    As a gate, it multiplies a value that is kept within the limit and then shifted.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0
    squares: bool = False  # whether the result is multiplied by x once more
    is_erf: bool = False  # if so, the normal distribution's CDF stands in place of the sigmoid


SILU = Activation()
GELU = Activation(is_erf=True)
RELU = Activation(slope=1e20)  # so steep a sigmoid is a step
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
RELU_SQUARED = RELU._replace(squares=True)


class Routing(NamedTuple):
    """How a router's scores choose a token's experts, and give each its share."""

    chosen: int
    normalise: bool  # whether the chosen experts' shares add up to one
    is_sigmoid: bool = False  # or else the shares are a softmax
    epsilon: float = 0.0  # added to the sum that normalises them
    # With sigmoids, only the best groups are chosen from. A group is as good as its best two.
    groups: int = 1
    chosen_groups: int = 1
    bias: Floats | None = None  # added to the sigmoids, but only for choosing
    scales: Floats | None = None  # each expert's factor for its share


@dataclass(frozen=True)
class Experts:
    """MLPs, with gates or without, of which the router chooses a few for each token."""

    router: Linear
    gates: Sequence[Linear]
    ups: Sequence[Linear]
    downs: Sequence[Linear]
    activation: Activation
    routing: Routing


@dataclass(frozen=True, eq=False)
class Rope:
    """Turns dimensions i and i + len(frequencies) of each head by position * frequencies[i]."""

    head_dim: int
    frequencies: Floats
    magnitude: float = 1.0
    # The magnitude is also multiplied by 1 + growth * ln(1 + position // period).
    growth: float = 0.0
    period: int = 1
    lag: int = 0  # a token is turned as the one this many places before it would be
    # M-RoPE: whether each frequency takes an image token's time (0), row (1) or column (2).
    axes: tuple[int, ...] = ()


class Index(NamedTuple):
    """Sparse attention: a token sees the whole groups that score best, and the unfinished one.

    A group's score is the sum, over the index's query heads, of max(0, query @ key). Its key is
    that of its last token. Of equal scores, the earlier wins.
    """

    dim: int
    group_tokens: int
    chosen_groups: int


class NgramHash(NamedTuple):
    """The row of a table that each head takes for a token and those before it.

    With t[i] the token i places back, a head's is offset + XOR(t[i] * multipliers[i]) % size,
    over i < length. The separator stands for all before it, and before the start.
    """

    multipliers: tuple[int, ...]
    heads: tuple[tuple[int, int, int], ...]  # each one's length, size and offset
    separator: int


@dataclass(frozen=True, eq=False)
class AttentionState:
    """One layer's causal attention. Each instance gets its own part of every KV page."""

    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # how many tokens each sees, itself included
    sinks: Tensor | None = None  # each query head's score for a key whose value is zero
    index: Index | None = None
    sees_spans: bool = False  # whether an image's tokens also see those of it that come later
    only_drafts: bool = False  # whether it is a drafter's, in the pages of the model that it serves
    skips_first: bool = False  # whether position 0 is hidden from all the others


@dataclass(frozen=True, eq=False)
class Bidirectional(AttentionState):
    """An encoder's attention, which keeps nothing. Its window reaches both ways."""

    # [head, offset]: what is added to a score, for key - query from 1 - longest to longest - 1.
    biases: Floats | None = None


@dataclass(frozen=True, eq=False)
class CrossAttention:
    """One layer's view of a memory: the keys and values that a tower made of another input."""

    kv_heads: int
    head_dim: int
    scale: float
    tokens: int  # that a memory has


@dataclass(frozen=True, eq=False)
class Convolution:
    """A causal one of each channel. Its state is the last inputs, with zeros before the first."""

    weights: Floats  # [channel, tap], the oldest input's first
    bias: Floats
    has_silu: bool


@dataclass(frozen=True, eq=False)
class Recurrence:
    """A state S for each head, of [key_dim, value_dim], which starts as zeros.

    With a token's step = softplus(its input + step_bias), and decay = exp(step * rate):

        S = decay * S + key (x) change;  out = query @ S + skip * value

    - Mamba-2's input is values, keys and queries. Its change is step * value.
    - The gated delta rule's is queries, keys and values, and it has strengths too. Keys are given
      a length of 1, and queries one of key_dim ** -0.5.
      Its change is sigmoid(strength) * (value - decay * key @ S).
    """

    key_heads: int
    key_dim: int
    value_dim: int
    # These three have a number for each head.
    step_biases: Floats
    rates: Floats
    skips: Floats
    keys_alternate: bool = False  # whether heads take the key heads in turn, and not in runs

    @property
    def heads(self) -> int:
        return len(self.rates)

    @property
    def key_head_of_each(self) -> list[int]:
        heads, run = range(self.heads), self.heads // self.key_heads
        return [head % self.key_heads if self.keys_alternate else head // run for head in heads]
