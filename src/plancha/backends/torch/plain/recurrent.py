"""Recurrent layers in plain ops. They go token by token, so each op always has one shape."""

from typing import NamedTuple

import torch

from plancha.backends.torch.plain.rows import sigmoid


class Convolution(NamedTuple):
    weights: torch.Tensor  # [tap, channel]
    bias: torch.Tensor
    has_silu: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.weights) - 1, len(self.bias)

    def advance(self, state: torch.Tensor, *row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        window = torch.vstack([state, *row])
        out = (window * self.weights).sum(0) + self.bias
        return window[1:], out * sigmoid(out) if self.has_silu else out


class Recurrence(NamedTuple):
    """As graph/layers.py defines it. The tensors have a row for each head."""

    key_heads: torch.Tensor
    step_biases: torch.Tensor
    rates: torch.Tensor
    skips: torch.Tensor
    shape: tuple[int, ...]

    def advance(self, state: torch.Tensor, *row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (x, step, *strengths), (heads, key_dim, value_dim) = row, self.shape
        inner = heads * value_dim
        values, pairs = (x[-inner:], x[:-inner]) if strengths else (x[:inner], x[inner:])
        pairs = pairs.view(2, -1, key_dim, 1).index_select(1, self.key_heads)
        step = torch.nn.functional.softplus(step + self.step_biases)[:, None]
        values, state = (
            values.view(heads, -1),
            state * (step * self.rates[:, None]).exp()[..., None],
        )
        if strengths:
            queries, keys = pairs / ((pairs * pairs).sum(2, keepdim=True) + 1e-6).sqrt()
            queries = queries * key_dim**-0.5
            change = sigmoid(strengths[0])[:, None] * (values - (state * keys).sum(1))
        else:
            (keys, queries), change = pairs, step * values
        state = state + keys * change[:, None]
        return state, ((state * queries).sum(1) + values * self.skips[:, None]).flatten()
