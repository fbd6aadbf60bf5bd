"""Choosing each token's experts, and adding up what they give in the order of its ranking."""

import torch
import triton
import triton.language as tl

from plancha.backends.torch.kernels import Finish, Mixture
from plancha.backends.torch.triton.common import launch
from plancha.backends.torch.triton.matmul import Routing, multiply

_ROWS = tl.constexpr(16)
_COLUMNS = tl.constexpr(128)


def mix_experts(
    x: torch.Tensor,
    scores: torch.Tensor,
    add_to: torch.Tensor,
    mixture: Mixture,
    slots: torch.Tensor | None,
) -> torch.Tensor:
    (rows, experts), chosen, width = scores.shape, mixture.routing.chosen, add_to.shape[1]
    members = x.new_empty((experts, rows), dtype=torch.int32)
    routing = Routing(rows * chosen, members, members.new_zeros(experts))
    shares, tiles = scores.new_empty((rows, chosen)), triton.cdiv(rows, _ROWS.value)
    launch(
        _route,
        (tiles,),
        *(scores, slots, members, routing.counts, shares, rows, experts),
        CHOSEN=chosen,
        NORMALISE=mixture.routing.normalise,
        RANKS=triton.next_power_of_2(chosen),
        EXPERTS=triton.next_power_of_2(experts),
    )
    assert mixture.gates, "only plain ops run experts that have none"
    gates = multiply(x, mixture.gates[0], Finish(mixture.gates[1]), routing)
    gated = Finish(mixture.ups[1], None, gates, mixture.activation)
    hidden = multiply(x, mixture.ups[0], gated, routing)
    results = multiply(hidden, mixture.downs[0], Finish(mixture.downs[1]), routing)
    out = add_to.new_empty(add_to.shape)
    launch(
        _combine,
        (tiles, triton.cdiv(width, _COLUMNS.value)),
        *(results, shares, add_to.contiguous(), out, rows, width),
        CHOSEN=chosen,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _route(
    scores: tl.tensor,
    slots: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    CHOSEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    RANKS: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    is_row = rows < count
    if slots is not None:
        is_row &= tl.load(slots + rows, is_row, -1) >= 0
    ids, ranks = tl.arange(0, EXPERTS)[None, :], tl.arange(0, RANKS)[None, :]
    is_free = is_row[:, None] & (ids < experts)
    found = tl.load(scores + rows[:, None] * experts + ids, is_free, float("-inf"))
    weights = tl.exp(found - tl.max(found, 1)[:, None])
    # Even with scores that are not numbers, a token must choose experts that exist, once each.
    found = tl.where(found > float("-inf"), found, float("-inf"))
    kept = tl.zeros((_ROWS, RANKS), tl.float32)
    for rank in range(CHOSEN):
        best = tl.max(tl.where(is_free, found, float("-inf")), 1)[:, None]
        expert = tl.min(tl.where(is_free & (found == best), ids, EXPERTS), 1)
        is_it = ids == expert[:, None]
        is_free &= ~is_it
        kept = tl.where(ranks == rank, tl.sum(tl.where(is_it, weights, 0.0), 1)[:, None], kept)
        # The order of arrival varies, but a row's product is the same at any place in a tile.
        place = tl.atomic_add(counts + expert, 1, is_row, sem="relaxed")
        tl.store(members + expert * count + place, rows * CHOSEN + rank, is_row)
    total = tl.sum(kept, 1) if NORMALISE else tl.sum(weights, 1)
    is_there = is_row[:, None] & (ranks < CHOSEN)
    tl.store(shares + rows[:, None] * CHOSEN + ranks, kept / total[:, None], is_there)


@triton.jit(do_not_specialize=["count"])
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    add_to: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    dims = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    is_there = (rows < count) & (dims < width)
    total = tl.load(add_to + rows * width + dims, is_there, 0.0).to(tl.float32)
    for rank in tl.static_range(CHOSEN):
        pairs = rows * CHOSEN + rank
        result = tl.load(results + pairs * width + dims, is_there, 0.0).to(tl.float32)
        total += tl.load(shares + pairs, rows < count, 0.0) * result
    tl.store(out + rows * width + dims, total, is_there)
