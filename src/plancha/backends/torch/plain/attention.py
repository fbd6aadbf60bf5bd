"""Paged attention in plain ops: a tile of queries against a segment of keys at a time.

Tiles and segments lie at fixed positions, as BLAS may order a row's sum by its place in the tile.
A segment that a query cannot see leaves its sums unchanged.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from plancha.backends.batch import Chunk
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.torch.cache import CacheLayer
from plancha.backends.torch.kernels import Heads
from plancha.backends.torch.plain.coding import decode, encode, hadamard
from plancha.backends.torch.plain.rows import TILE_ROWS, norm, rotate
from plancha.backends.torch.step import Integers, Step, retained
from plancha.graph.layers import Index

# A GPU takes longer to start an op than to do it, so it gets few and large ones.
_CPU_SEGMENT, _GPU_SEGMENT = 128, 1024
# Finite, so that a query that has seen nothing yet does not subtract infinities.
_LOWEST = -1e30


class _Segment(NamedTuple):
    keys: slice
    slots: torch.Tensor
    tiles: dict[int, torch.Tensor | None]  # those that see it, and the [token, key] they do not


class _Plan(NamedTuple):
    sources: torch.Tensor  # the row at each place of each tile
    places: torch.Tensor  # of each row
    segments: list[_Segment]


def attend(
    step: Step, queries: Heads, keys: Heads, values: torch.Tensor, layer: CacheLayer
) -> torch.Tensor:
    _write(step.slots[layer.group], _prepared(keys, layer), _prepared(Heads(values), layer), layer)
    return attend_again(step, queries, layer)


def attend_again(step: Step, queries: Heads, layer: CacheLayer) -> torch.Tensor:
    if layer.group not in step.notes:
        step.notes[layer.group] = _plan(step, layer)
    plan: _Plan = step.notes[layer.group]

    # Axes from here on: tile, KV head, query head within its group and token, dimension or key.
    heads, dim = layer.kv_heads, layer.head_dim
    gathered = (_prepared(queries, layer) * layer.scale).index_select(0, plan.sources)
    tiles = gathered.view(-1, TILE_ROWS, heads, gathered.shape[1] // heads, dim)
    tiles = tiles.permute(0, 2, 3, 1, 4).flatten(2, 3).contiguous()
    start = torch.full_like(tiles[0, ..., :1], _LOWEST)
    if layer.sinks is not None:
        start = layer.sinks.repeat_interleave(TILE_ROWS).view_as(start)
    total = torch.full_like(start, layer.sinks is not None)
    states = [(start, total, torch.zeros_like(tiles[0]))] * len(tiles)
    for segment in plan.segments:
        seen_keys, seen_values = _read(segment.slots, layer)
        for tile, hidden in segment.tiles.items():
            scores = torch.bmm(tiles[tile], seen_keys)
            if hidden is not None:
                scores.unflatten(1, (-1, TILE_ROWS)).masked_fill_(hidden, -torch.inf)
            if layer.index_dim:
                unchosen = step.notes[layer][plan.sources.view(-1, TILE_ROWS)[tile], segment.keys]
                scores.unflatten(1, (-1, TILE_ROWS)).masked_fill_(unchosen, -torch.inf)
            top, total, mixed = states[tile]
            higher = torch.maximum(top, scores.amax(-1, keepdim=True))
            fading, weights = (top - higher).exp_(), scores.sub_(higher).exp_()
            total = total * fading + weights.sum(-1, keepdim=True)
            states[tile] = higher, total, mixed * fading + torch.bmm(weights, seen_values)
    out = torch.stack([mixed / total for _, total, mixed in states])
    out = out.unflatten(2, (-1, TILE_ROWS)).permute(0, 3, 1, 2, 4).flatten(0, 1).flatten(1, 2)
    out = hadamard(out.index_select(0, plan.places), layer.hadamard_order)
    return out.flatten(1).to(queries.rows.dtype)


def choose_keys(
    step: Step, queries: torch.Tensor, keys: torch.Tensor, layer: CacheLayer, index: Index
) -> tuple[()]:
    """Notes the keys that each row may not see. Row by row, so that the batch is in no shape."""
    layer.index_keys[step.slots[layer.group]] = keys.float()
    longest, size = max(each.start + len(each.tokens) for each in step.chunks), index.group_tokens
    unchosen = keys.new_zeros((len(keys), longest + _GPU_SEGMENT), dtype=torch.bool)
    places = ((each, each.start + at) for each in step.chunks for at in range(len(each.tokens)))
    for row, (chunk, position) in enumerate(places):
        ends = np.arange(size - 1, position + 1, size)
        if len(ends) > index.chosen_groups:
            pages = np.array(chunk.page_tables[layer.group])[ends // PAGE_TOKENS]
            stored = layer.index_keys[torch.from_numpy(pages * PAGE_TOKENS + ends % PAGE_TOKENS)]
            heads = queries[row].to(torch.float32, copy=True).view(-1, index.dim)
            order = (heads @ stored.T).relu().sum(0).argsort(descending=True, stable=True)
            unchosen[row, : len(ends) * size].view(-1, size)[order[index.chosen_groups :]] = True
    step.notes[layer] = unchosen
    return ()


def _prepared(heads: Heads, layer: CacheLayer) -> torch.Tensor:
    x = heads.rows.float()
    x = norm(x, heads.norm) if heads.norm else x
    x = x if heads.turns is None else rotate(x, heads.turns, layer.head_dim)
    return hadamard(x.unflatten(1, (-1, layer.head_dim)), layer.hadamard_order)


def _write(
    slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layer: CacheLayer
) -> None:
    rows = layer.memory.new_zeros((len(slots), layer.kv_bytes))
    fresh = layer.split(rows)
    keys = keys if layer.mean_keys is None else keys - layer.mean_keys
    encode(keys, layer.codings[0], fresh.keys, fresh.ranges[..., :2])
    encode(values, layer.codings[1], fresh.values, fresh.ranges[..., 2:])
    layer.memory[slots, : layer.kv_bytes] = rows


def _read(slots: torch.Tensor, layer: CacheLayer) -> tuple[torch.Tensor, torch.Tensor]:
    stored = layer.split(layer.memory.index_select(0, slots))
    keys = decode(stored.keys, layer.codings[0], stored.ranges[..., :2])
    values = decode(stored.values, layer.codings[1], stored.ranges[..., 2:])
    keys = keys if layer.mean_keys is None else keys + layer.mean_keys
    return keys.permute(1, 2, 0), values.transpose(0, 1)


def _plan(step: Step, layer: CacheLayer) -> _Plan:
    device = step.tokens.device
    sources: list[int] = []
    places: list[int] = []
    segments: list[_Segment] = []
    for chunk in step.chunks:
        count, before = len(chunk.tokens), chunk.start % TILE_ROWS
        # The first and last tokens stand in for those that a tile lacks.
        offsets = np.arange(-before, count + -(before + count) % TILE_ROWS).clip(0, count - 1)
        positions, first = chunk.start + offsets.reshape(-1, TILE_ROWS), len(sources) // TILE_ROWS
        segments += _segments(chunk, positions, first, layer, device)
        own = range(len(sources) + before, len(sources) + before + count)
        sources += (len(places) + offsets).tolist()
        places += own
    return _Plan(
        torch.tensor(sources, device=device), torch.tensor(places, device=device), segments
    )


def _segments(
    chunk: Chunk, positions: Integers, first_tile: int, layer: CacheLayer, device: torch.device
) -> Iterator[_Segment]:
    (prompt, recent), window, last = retained(chunk), layer.window, positions[-1, -1]
    pages = np.array(chunk.page_tables[layer.group])
    size = _CPU_SEGMENT if device.type == "cpu" else _GPU_SEGMENT
    for start in range(max(0, chunk.start - window + 1) // size * size, last + 1, size):
        keys = np.arange(start, start + size)
        ages = positions[..., None] - keys
        hidden = (ages < 0) | (ages >= window) | ((keys >= prompt) & (ages >= recent))
        tiles = {
            first_tile + tile: torch.from_numpy(mask).to(device) if mask.any() else None
            for tile, mask in enumerate(hidden)
            if not mask.all()
        }
        if tiles:
            # Later slots and freed pages may hold any bits, and 0 * NaN is not 0.
            keys = keys.clip(max=last)
            keys[pages[keys // PAGE_TOKENS] < 0] = last
            slots = pages[keys // PAGE_TOKENS] * PAGE_TOKENS + keys % PAGE_TOKENS
            yield _Segment(slice(start, start + size), torch.from_numpy(slots).to(device), tiles)
