"""The plain ops that treat each token alone."""

from collections.abc import Callable
from itertools import accumulate

import torch

from plancha.backends.torch.kernels import Finish, Mixture, Scaling
from plancha.backends.torch.matrices import Matrix
from plancha.graph.layers import Activation, NgramHash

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


def token_numbers(ids: torch.Tensor, width: int) -> torch.Tensor:
    return (ids[:, None] + 1.0).expand(-1, width)


def embed_ngrams(history: torch.Tensor, table: Matrix, hashing: NgramHash) -> torch.Tensor:
    (multipliers, heads, separator), tokens = hashing, history.long() - 1
    earlier = tokens[:, 1:]
    earlier[((earlier < 0) | (earlier == separator)).cumsum(1) > 0] = separator
    mixed = [*accumulate(map(torch.mul, tokens.T, multipliers), torch.bitwise_xor)]
    ids = (offset + mixed[length - 1] % size for length, size, offset in heads)
    return torch.hstack([embed(each, table, 1) for each in ids])


def norm(x: torch.Tensor, scaling: Scaling) -> torch.Tensor:
    width = len(scaling.weight) // scaling.groups
    runs: torch.Tensor = x.float().unflatten(1, (-1, width))
    if scaling.bias is not None:
        runs = runs - sums(runs) / width
    runs = runs / (sums(runs * runs) / width + scaling.epsilon).sqrt()
    runs = (
        runs.view(len(x), x.shape[1] // len(scaling.weight), len(scaling.weight)) * scaling.weight
    )
    return (runs if scaling.bias is None else runs + scaling.bias).flatten(1).to(x.dtype)


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    """Not PyTorch's, which on a CPU rounds the last few elements of an array differently."""
    return 1 / (1 + (-x).exp())


def gated(x: torch.Tensor, gate: torch.Tensor, is_sigmoid: bool) -> torch.Tensor:
    factors = sigmoid(gate.float()) if is_sigmoid else gate.float()
    return (x * factors.repeat_interleave(x.shape[1] // gate.shape[1], 1)).to(x.dtype)


def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return (x.float() * factor).to(x.dtype)


def capped(x: torch.Tensor, limit: float) -> torch.Tensor:
    return ((sigmoid(x.float() * (2 / limit)) - 0.5) * (2 * limit)).to(x.dtype)


def signed_root(x: torch.Tensor, floor: float) -> torch.Tensor:
    return (x.sign() * x.float().abs().clamp(floor).sqrt()).to(x.dtype)


def joined(x: torch.Tensor, y: torch.Tensor, heads: int) -> torch.Tensor:
    return torch.cat([each.unflatten(1, (heads, -1)) for each in (x, y)], 2).flatten(1)


def multiply_heads(x: torch.Tensor, matrix: Matrix, heads: int) -> torch.Tensor:
    pairs = zip(x.chunk(heads, 1), matrix.parts["codes"].chunk(heads), strict=True)
    return torch.hstack(
        [multiply(head[:, -matrix.columns :], Matrix.holding(own), Finish()) for head, own in pairs]
    )


def rope_angles(
    positions: torch.Tensor,
    frequencies: torch.Tensor,
    lag: int,
    magnitude: float,
    growth: float,
    period: int,
) -> torch.Tensor:
    angles = (positions - lag).float()[:, None] * frequencies
    turns = torch.cat([angles.cos(), angles.sin()], 1) * magnitude
    return turns * (1 + growth * (positions[:, None] // period + 1.0).log()) if growth else turns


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
    count, chosen = scores.shape[1], mixture.routing.chosen
    ranking, shares = _route(scores, mixture)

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
        gates = mixture.gates and apply(expert, inputs, mixture.gates, Finish())
        finish = Finish(operand=gates, activation=mixture.activation)
        hidden = apply(expert, inputs, mixture.ups, finish)
        results[rows, ranks] = apply(expert, hidden, mixture.downs, Finish())
    out = add_to.float()
    for rank in range(chosen):
        out = out + shares[:, rank, None] * results[:, rank]
    return out.to(x.dtype)


def _route(scores: torch.Tensor, mixture: Mixture) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's experts, the best first, and their shares."""
    routing = mixture.routing
    keys = scores
    if routing.is_sigmoid:
        weights = sigmoid(scores)
        keys = weights if mixture.bias is None else weights + mixture.bias
    else:
        weights = (scores - scores.amax(1, keepdim=True)).exp()
    if routing.groups > 1:
        groups = keys.unflatten(1, (routing.groups, -1))
        places = (
            groups.topk(2).values.sum(-1).argsort(dim=1, descending=True, stable=True).argsort(1)
        )
        keys = groups.masked_fill(places[..., None] >= routing.chosen_groups, -torch.inf).flatten(1)
    ranking = keys.argsort(dim=1, descending=True, stable=True)
    shares = weights.gather(1, ranking)
    if routing.normalise or not routing.is_sigmoid:
        counted = shares[:, : routing.chosen] if routing.normalise else shares
        shares = shares / (sums(counted) + routing.epsilon)
    return ranking, shares if mixture.scales is None else shares * mixture.scales[ranking]


def _activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    x = x.clamp(max=activation.limit)
    slope = activation.slope + activation.cubic * x * x if activation.cubic else activation.slope
    y = x / (1 + (-x * slope).exp())
    return y * x if activation.squares else y
