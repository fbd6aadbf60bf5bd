"""The small layers that follow pooling. Each takes one input alone, so batches cannot matter."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plancha.models.parameters import Parameters
from plancha.weights.formats import Floats
from plancha.weights.settings import Settings

Step = Callable[[Floats], Floats]


def sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def unit(x: Floats) -> Floats:
    lengths = np.sqrt(np.square(x, dtype=np.float64).sum(axis=-1, keepdims=True))
    return np.asarray(x / np.where(lengths, lengths, 1), np.float32)


def identity(x: Floats) -> Floats:
    return x


# By the lower-case names that configs, and PyTorch's classes, give them.
ACTIVATIONS: dict[str, Step] = {
    "gelu": lambda x: x * np.vectorize(math.erfc, [np.float32])(-x * 0.5**0.5) / 2,
    "identity": identity,
    "relu": lambda x: x.clip(min=0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "tanh": np.tanh,
}


def head_activation(config: Settings, key: str, default: str) -> Step:
    if (name := config.text(key, default).rpartition(".")[2].lower()) not in ACTIVATIONS:
        config.expect(key)
    return ACTIVATIONS[name]


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Floats  # [outputs, inputs]
    bias: Floats | float = 0.0
    activation: Step = identity

    @classmethod
    def read(
        cls, weights: Parameters, name: str, inputs: int, activation: Step = identity
    ) -> "Dense":
        stored = weights.shape(f"{name}.weight")
        layer = weights.exact_linear(name, max(1, stored[0]) if len(stored) == 2 else 1, inputs)
        return cls(layer.weight.values(), layer.bias.values() if layer.bias else 0.0, activation)

    def __call__(self, x: Floats) -> Floats:
        # Unlike BLAS, einsum sums in one order on any number of threads.
        return self.activation(np.einsum("...i,oi->...o", x, self.weight) + self.bias)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Floats
    bias: Floats | float
    epsilon: float

    def __call__(self, x: Floats) -> Floats:
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = np.square(centred).mean(axis=-1, keepdims=True)
        return np.asarray(centred / np.sqrt(variance + self.epsilon) * self.weight + self.bias)


class Classifier(NamedTuple):
    """A checkpoint's own head."""

    mode: str  # of pooling
    hidden: Sequence[Step]
    output: Dense


def classifies(config: Settings) -> str | None:
    """What its head labels, if it was saved with one: "Sequence" or "Token"."""
    names = config.items("architectures", str, [])
    kinds = ("Sequence", "Token")
    return next((k for k in kinds for name in names if name.endswith(f"{k}Classification")), None)
