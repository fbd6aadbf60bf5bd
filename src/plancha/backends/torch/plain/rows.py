"""The plain ops that treat each token alone."""

from collections.abc import Callable

import torch

from plancha.backends.torch.kernels import Finish, Mixture, Scaling
from plancha.backends.torch.matrices import Matrix
from plancha.graph.layers import Activation

TILE_ROWS = 16


def padded(x: torch.Tensor) -> torch.Tensor:
    """A fresh copy in whole tiles. BLAS may also order a sum by its input's alignment."""
    whole = x.new_zeros((len(x) + -len(x) % TILE_ROWS, *x.shape[1:]))
    whole[: len(x)] = x
    return whole


def by_tiles(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    return torch.cat([function(tile) for tile in padded(x).split(TILE_ROWS)])[: len(x)]


def sums(x: torch.Tensor) -> torch.Tensor:
    return by_tiles(lambda tile: tile.sum(-1, keepdim=True), x)


def embed(ids: torch.Tensor, table: Matrix, scale: float) -> torch.Tensor:
    rows = table.parts["codes"].index_select(0, ids)
    return rows if scale == 1 else (rows.float() * scale).to(table.dtype)


def norm(x: torch.Tensor, scaling: Scaling) -> torch.Tensor:
    width = len(scaling.weight)
    runs: torch.Tensor = x.float().unflatten(1, (-1, width))
    if scaling.bias is not None:
        runs = runs - sums(runs) / width
    runs = runs / (sums(runs * runs) / width + scaling.epsilon).sqrt() * scaling.weight
    return (runs if scaling.bias is None else runs + scaling.bias).flatten(1).to(x.dtype)


def rope_angles(
    positions: torch.Tensor, frequencies: torch.Tensor, magnitude: float
) -> torch.Tensor:
    angles = positions.float()[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) * magnitude


def rotate(x: torch.Tensor, angles: torch.Tensor, head_dim: int) -> torch.Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    heads, pairs = x.float().unflatten(1, (-1, head_dim)), cos.shape[-1]
    first, second, rest = heads.tensor_split([pairs, 2 * pairs], -1)
    turned = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(turned, -1).flatten(1).to(x.dtype)


def multiply(x: torch.Tensor, matrix: Matrix, finish: Finish) -> torch.Tensor:
    # This way round, tokens are the lanes of BLAS's vectors, which it treats alike. As rows, they
    # would be summed in an order that depends on their alignment and on their place in the tile.
    y = by_tiles(lambda tile: (matrix.parts["codes"] @ tile.T).T, x).float()
    for addend in (finish.update, finish.bias):
        y = y if addend is None else y + addend
    if finish.operand is None:
        y = _activate(y, finish.activation) if finish.activation else y
    elif gate := finish.activation:
        y = _activate(finish.operand.float(), gate) * (
            y.clamp(-gate.limit, gate.limit) + gate.shift
        )
    else:
        y = y + finish.operand
    return y if finish.is_precise else y.to(x.dtype)


def mix_experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    add_to: torch.Tensor,
    mixture: Mixture,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    count, chosen = scores.shape[1], mixture.chosen
    ordered, ranking = scores.sort(dim=1, descending=True, stable=True)
    weights = (ordered - ordered[:, :1]).exp()
    shares = weights / sums(weights[:, :chosen] if mixture.normalise else weights)

    def apply(
        expert: int, inputs: torch.Tensor, all_: tuple[Matrix, torch.Tensor | None], finish: Finish
    ) -> torch.Tensor:
        matrix, bias = all_
        own = slice(expert * matrix.rows // count, (expert + 1) * matrix.rows // count)
        finish = finish._replace(bias=None if bias is None else bias[own])
        return multiply(inputs, Matrix.holding(matrix.parts["codes"][own]), finish)

    choices = ranking[:, :chosen].cpu()
    results = x.new_empty((len(x), chosen, add_to.shape[1]))
    for expert in choices.flatten().bincount().nonzero()[:, 0].tolist():
        rows, ranks = (choices == expert).nonzero().T.to(x.device)
        inputs = x.index_select(0, rows)
        gates = apply(expert, inputs, mixture.gates, Finish())
        gated = Finish(operand=gates, activation=mixture.activation)
        hidden = apply(expert, inputs, mixture.ups, gated)
        results[rows, ranks] = apply(expert, hidden, mixture.downs, Finish())
    out = add_to.float()
    for rank in range(chosen):
        out = out + shares[:, rank, None] * results[:, rank]
    return out.to(x.dtype)


def _activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    """Not by `sigmoid`, which on a CPU rounds the last few elements of an array differently."""
    x = x.clamp(max=activation.limit)
    slope = activation.slope + activation.cubic * x * x if activation.cubic else activation.slope
    return x / (1 + (-x * slope).exp())
