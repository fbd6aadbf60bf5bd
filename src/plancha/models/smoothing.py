"""Balancing a layer norm against the matrices that follow it, before those are quantised.

An encoder's norms give a few channels huge values, which magnify the rounding of their weights and
coarsen that of the other activations. As in SmoothQuant, each channel's size is shared evenly
between the two, but it is judged by the norm's own weight, so no sample text is needed. The norm's
bias goes exactly into the matrices' biases. Together these halve the error.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from plancha.graph.layers import Norm
from plancha.weights.formats import F32, Floats
from plancha.weights.tensor import Tensor

Layer = tuple[Tensor, Tensor | None]  # a matrix and its bias


def smooth(norm: Norm, layers: Sequence[Layer]) -> tuple[Norm, list[Layer]]:
    """The same function in other weights. None is read until a back end asks."""

    @cache
    def factors() -> Floats:
        squares = sum(np.square(weight.values()).sum(axis=0) for weight, _ in layers)
        sizes, columns = (_relative(x) for x in (np.abs(norm.weight.values()), np.sqrt(squares)))
        return np.asarray(np.sqrt(sizes / columns))

    def scaled(weight: Tensor) -> Tensor:
        return replace(
            weight, format=F32, read=lambda start, stop: weight.decode(start, stop) * factors()
        )

    def shifted(weight: Tensor, bias: Tensor | None) -> Tensor:
        def values() -> Floats:
            shift = np.einsum("oi,i->o", weight.values(), norm.bias.values()) if norm.bias else 0
            return np.full(weight.rows, shift + (bias.values() if bias else 0), np.float32)

        return _vector(weight.rows, values)

    width = norm.weight.columns
    weight = _vector(width, lambda: norm.weight.values() / factors())
    zeros = Tensor.holding("zeros", np.zeros(width, np.float32))
    return replace(norm, weight=weight, bias=zeros), [(scaled(x), shifted(x, y)) for x, y in layers]


def _relative(sizes: Floats) -> Floats:
    """A dead channel must not give a factor without bound."""
    return np.asarray(sizes / (np.median(sizes) or 1)).clip(min=0.01)


def _vector(size: int, values: Callable[[], Floats]) -> Tensor:
    known = cache(values)
    return Tensor("smoothed", (size,), F32, lambda start, stop: known()[None])
