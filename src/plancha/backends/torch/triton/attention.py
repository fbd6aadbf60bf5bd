"""Paged attention for any mix of prefill and decoding, over every coding of the cache.

Keys are dealt out by position, a segment at a time, to a fixed number of lanes. Each lane keeps a
running softmax, and the lanes are merged in order. Keys that a query cannot see leave its sums
unchanged, so it does not matter which other queries share its tile.
"""

import math

import torch
import triton
import triton.language as tl

from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.torch.cache import CacheLayer
from plancha.backends.torch.kernels import Heads
from plancha.backends.torch.step import TILE_QUERIES, Step, Tile
from plancha.backends.torch.triton.common import as_halves, launch, levels
from plancha.backends.torch.triton.heads import padded_dim, prepare, stored, turn_back

_LANES = tl.constexpr(16)
_SEGMENT = tl.constexpr(256)
_PAGE_TOKENS = tl.constexpr(PAGE_TOKENS)
_TILE_FIELDS = tl.constexpr(len(Tile._fields))
_MERGED_HEADS = tl.constexpr(16)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a query that has seen nothing yet does not subtract infinities.
_LOWEST = tl.constexpr(-1e30)
# With more tokens times KV heads than this, the GPU is busy without spreading the lanes.
_SPREAD_PROGRAMS = 128


def attend(
    step: Step, queries: Heads, keys: Heads, values: torch.Tensor, layer: CacheLayer
) -> torch.Tensor:
    tiles = step.tiles[layer.group]
    prepared = prepare(step.slots[layer.group], queries, keys, values, layer)
    out, rows, heads = torch.empty_like(prepared), len(values), prepared.shape[1] // layer.head_dim
    group, dims = heads // layer.kv_heads, padded_dim(layer)
    sums = summaries = None
    if rows * layer.kv_heads <= _SPREAD_PROGRAMS:
        sums, summaries = (
            out.new_empty((rows, heads, _LANES.value, size), dtype=torch.float32)
            for size in (dims, 2)
        )
    launch(
        _attend,
        (len(tiles) // len(Tile._fields), layer.kv_heads, 1 if sums is None else _LANES.value),
        *(prepared, tiles, step.pages, *stored(layer), layer.sinks, out, sums, summaries),
        *(layer.scale * _LOG2_E.value, layer.window, heads),
        KEY_CODING=layer.codings[0],
        VALUE_CODING=layer.codings[1],
        HEAD_DIM=layer.head_dim,
        GROUP=group,
        DIMS=dims,
        QUERIES=max(TILE_QUERIES, triton.next_power_of_2(group)),
        KEYS=64 if dims <= 128 else 32,
        num_warps=4 if dims <= 128 else 8,
        num_stages=2,
    )
    if sums is not None:
        launch(
            _merge_lanes,
            (rows, triton.cdiv(heads, _MERGED_HEADS.value)),
            *(sums, summaries, step.positions, layer.sinks, out, heads),
            HEAD_DIM=layer.head_dim,
            DIMS=dims,
        )
    if layer.hadamard_order > 1:
        turn_back(out, layer)
    return out


@triton.jit(do_not_specialize=["window"])
def _attend(
    queries: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    stride: tl.tensor,
    ranges: tl.tensor,
    mean_keys: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lane_sums: tl.tensor,
    lane_summaries: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    heads: tl.tensor,
    KEY_CODING: tl.constexpr,
    VALUE_CODING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUP: tl.constexpr,
    DIMS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The grid is tiles, KV heads, and lanes if they are spread."""
    tile, kv_head = tiles + tl.program_id(0) * _TILE_FIELDS, tl.program_id(1)
    count, start = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    end = start + count
    lanes = tl.minimum(tl.cdiv(end, _SEGMENT), _LANES)
    if tl.program_id(2) >= lanes:
        return
    pages += tl.load(tile + 3)
    prompt, recent = tl.load(tile + 4).to(tl.int32), tl.load(tile + 5).to(tl.int32)

    tokens, dims = tl.arange(0, QUERIES) // GROUP, tl.arange(0, DIMS)[None, :]
    own_heads = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    places = (tl.load(tile) + tokens) * heads + own_heads
    is_query = tokens < count
    is_there = is_query[:, None] & (dims < HEAD_DIM)
    taken = tl.load(queries + places[:, None] * HEAD_DIM + dims, is_there, 0.0)

    # The blocks that any of them sees run from `first` to `last`, but for a gap after the prompt.
    first, last = tl.maximum(start - window + 1, 0) // KEYS, tl.cdiv(end, KEYS)
    gap = tl.minimum(tl.maximum(tl.cdiv(prompt, KEYS), first), last)
    gap_end = tl.minimum(tl.maximum(tl.maximum(start - recent + 1, 0) // KEYS, gap), last)
    BLOCKS: tl.constexpr = _SEGMENT // KEYS

    all_top, all_total, all_sums = _before_any_key(sinks, own_heads, is_query, DIMS)
    for lane in range(tl.program_id(2), lanes, tl.num_programs(2)):
        top = tl.full((QUERIES,), _LOWEST, tl.float32)
        total, sums = tl.zeros_like(top), tl.zeros((QUERIES, DIMS), tl.float32)
        before_gap = _turns_before(gap, lane, BLOCKS)
        skipped = _turns_before(gap_end, lane, BLOCKS) - before_gap
        stop = _turns_before(last, lane, BLOCKS) - skipped
        for visit in range(_turns_before(first, lane, BLOCKS), stop):
            turn = visit + tl.where(visit < before_gap, 0, skipped)
            at = (turn // BLOCKS * _LANES + lane) * _SEGMENT + turn % BLOCKS * KEYS
            positions = at + tl.arange(0, KEYS)
            slots = tl.load(pages + positions // _PAGE_TOKENS, positions < end, -1) * _PAGE_TOKENS
            is_key = slots >= 0  # neither past the end nor in a freed page
            slots += positions % _PAGE_TOKENS
            keys = _read(key_cache, stride, ranges, slots, is_key, 0, KEY_CODING, HEAD_DIM, DIMS)
            if mean_keys is not None:
                keys += tl.load(mean_keys + kv_head * HEAD_DIM + dims, dims < HEAD_DIM, 0.0)
            scores = tl.dot(taken, tl.trans(keys.to(taken.dtype)), input_precision="ieee") * scale
            if (at + KEYS > tl.minimum(start, prompt)) | (at < end - window):  # partly hidden
                ages = (start + tokens)[:, None] - positions[None, :]
                is_seen = (ages < window) & ((positions < prompt)[None, :] | (ages < recent))
                scores = tl.where((ages >= 0) & is_seen, scores, float("-inf"))

            higher = tl.maximum(top, tl.max(scores, 1))
            fading, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
            top, total = higher, total * fading + tl.sum(weights, 1)
            values = _read(
                value_cache, stride, ranges, slots, is_key, 1, VALUE_CODING, HEAD_DIM, DIMS
            ).to(taken.dtype)
            sums *= fading[:, None]
            sums = tl.dot(weights.to(taken.dtype), values, sums, input_precision="ieee")
        if lane_sums is not None:
            spots = places * _LANES + lane
            tl.store(lane_summaries + 2 * spots, top, is_query)
            tl.store(lane_summaries + 2 * spots + 1, total, is_query)
            tl.store(lane_sums + spots[:, None] * DIMS + dims, sums, is_query[:, None])
        else:
            all_top, all_total, all_sums = _merged(all_top, all_total, all_sums, top, total, sums)
    if lane_sums is None:
        tl.store(out + places[:, None] * HEAD_DIM + dims, all_sums / all_total[:, None], is_there)


@triton.jit
def _merge_lanes(
    lane_sums: tl.tensor,
    lane_summaries: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0), tl.arange(0, DIMS)[None, :]
    own_heads = tl.program_id(1) * _MERGED_HEADS + tl.arange(0, _MERGED_HEADS)
    places, is_head = row * heads + own_heads, own_heads < heads
    lanes = tl.minimum(tl.load(positions + row).to(tl.int32) // _SEGMENT + 1, _LANES)
    all_top, all_total, all_sums = _before_any_key(sinks, own_heads, is_head, DIMS)
    for lane in tl.range(lanes, num_stages=4):
        spots = places * _LANES + lane
        top = tl.load(lane_summaries + 2 * spots, is_head, 0.0)
        total = tl.load(lane_summaries + 2 * spots + 1, is_head, 1.0)
        sums = tl.load(lane_sums + spots[:, None] * DIMS + dims, is_head[:, None], 0.0)
        all_top, all_total, all_sums = _merged(all_top, all_total, all_sums, top, total, sums)
    is_there = is_head[:, None] & (dims < HEAD_DIM)
    tl.store(out + places[:, None] * HEAD_DIM + dims, all_sums / all_total[:, None], is_there)


@triton.jit
def _turns_before(block: tl.tensor, lane: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    """How many of the blocks before this one are the lane's."""
    within = block % (_LANES * BLOCKS) - lane * BLOCKS
    return block // (_LANES * BLOCKS) * BLOCKS + tl.minimum(tl.maximum(within, 0), BLOCKS)


@triton.jit
def _before_any_key(
    sinks: tl.tensor, heads: tl.tensor, is_head: tl.tensor, DIMS: tl.constexpr
) -> tl.tensor:
    top, total = tl.full(heads.shape, _LOWEST, tl.float32), tl.zeros(heads.shape, tl.float32)
    if sinks is not None:
        top, total = tl.load(sinks + heads, is_head, 0.0) * _LOG2_E, total + 1
    return top, total, tl.zeros((heads.shape[0], DIMS), tl.float32)


@triton.jit
def _merged(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_top: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tl.tensor:
    higher = tl.maximum(top, next_top)
    fading, next_fading = tl.exp2(top - higher), tl.exp2(next_top - higher)
    sums = sums * fading[:, None] + next_sums * next_fading[:, None]
    return higher, total * fading + next_total * next_fading, sums


@triton.jit
def _read(
    cache: tl.tensor,
    stride: tl.tensor,
    ranges: tl.tensor,
    slots: tl.tensor,
    is_key: tl.tensor,
    SIDE: tl.constexpr,
    CODING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """The program's head of some keys or values. Slots that were never written read as zeros."""
    per_byte: tl.constexpr = 2 if CODING == "uint4" else 1
    head, dims = tl.program_id(1), tl.arange(0, DIMS // per_byte)[None, :]
    places = cache + slots[:, None] * stride + head * (HEAD_DIM // per_byte) + dims
    found = tl.load(places, is_key[:, None] & (dims < HEAD_DIM // per_byte), 0)
    if CODING == "uint4":
        found = tl.interleave(found & 15, found >> 4)
    if CODING != "dense":
        pairs = ranges + slots * (stride // 4) + 4 * head + 2 * SIDE
        halves = as_halves(found.to(tl.uint32) << 16 - 8 // per_byte, CODING)
        found = levels(halves, CODING).to(tl.float32) * tl.load(pairs, is_key, 0.0)[:, None]
        if CODING != "e4m3":
            found += tl.load(pairs + 1, is_key, 0.0)[:, None]
    return found
