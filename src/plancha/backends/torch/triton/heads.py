"""All that comes between a layer's projections and its attention, in one kernel.

That is each head's norm, RoPE and Hadamard rotation, and coding keys and values into the cache.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from plancha.backends.torch.cache import CacheLayer
from plancha.backends.torch.kernels import Heads
from plancha.backends.torch.triton.common import launch
from plancha.backends.torch.triton.norms import scaled

_ROWS = tl.constexpr(16)


def padded_dim(layer: CacheLayer) -> int:
    return max(32, int(triton.next_power_of_2(layer.head_dim)))


def stored(layer: CacheLayer) -> tuple[object, ...]:
    """The arguments by which kernels find a layer's keys and values."""
    keys, values, ranges = layer.split(layer.memory)
    is_dense = layer.codings[0] == "dense"
    return keys, values, keys.stride(0), None if is_dense else ranges, layer.mean_keys


def prepare(
    slots: torch.Tensor, queries: Heads, keys: Heads, values: torch.Tensor, layer: CacheLayer
) -> torch.Tensor:
    """Store the keys and values, and return the queries as attention takes them."""
    out, heads = values.new_empty(queries.rows.shape), queries.rows.shape[1] // layer.head_dim
    launch(
        _prepare,
        (triton.cdiv(len(out), _ROWS.value), heads + 2 * layer.kv_heads),
        *(*_source(queries), *_source(keys), values, values.stride(0)),
        *(out, slots, *stored(layer), len(out), heads, layer.kv_heads),
        KEY_CODING=layer.codings[0],
        VALUE_CODING=layer.codings[1],
        **_sizes(layer),
    )
    return out


def turn_back(x: torch.Tensor, layer: CacheLayer) -> None:
    """Undo, in attention's output, the rotation of the values."""
    grid = triton.cdiv(len(x), _ROWS.value), x.shape[1] // layer.head_dim
    launch(_turn_back, grid, x, x.stride(0), len(x), **_sizes(layer))


def _source(heads: Heads) -> tuple[object, ...]:
    weight, epsilon = (heads.norm.weight, heads.norm.epsilon) if heads.norm else (None, 0.0)
    pairs = 0 if heads.turns is None else heads.turns.shape[1] // 2
    return heads.rows, heads.rows.stride(0), weight, epsilon, heads.turns, pairs


def _sizes(layer: CacheLayer) -> dict[str, float]:
    order = layer.hadamard_order
    return {
        "HEAD_DIM": layer.head_dim,
        "DIMS": padded_dim(layer),
        "STAGES": order.bit_length() - 1,
        "SHRINK": float(1 / np.sqrt(np.float32(order))),
    }


@triton.jit(do_not_specialize=["count"])
def _prepare(
    queries: tl.tensor,
    queries_stride: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    query_turns: tl.tensor,
    query_pairs: tl.tensor,
    keys: tl.tensor,
    keys_stride: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    key_turns: tl.tensor,
    key_pairs: tl.tensor,
    values: tl.tensor,
    values_stride: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cache_stride: tl.tensor,
    ranges: tl.tensor,
    mean_keys: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    KEY_CODING: tl.constexpr,
    VALUE_CODING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    SHRINK: tl.constexpr,
) -> None:
    """The grid is tiles of tokens, and the heads of the queries, the keys and the values."""
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    dims, head = tl.arange(0, DIMS)[None, :], tl.program_id(1)
    own = tl.load(slots + rows, rows < count, -1)
    is_there = (own >= 0) & (dims < HEAD_DIM)
    if head < heads:
        columns = head * HEAD_DIM + dims
        x = tl.load(queries + rows * queries_stride + columns, is_there, 0.0).to(tl.float32)
        if query_weight is not None:
            x = scaled(x, query_weight, dims, HEAD_DIM, query_epsilon)
        if query_turns is not None:
            x = _rope(x, query_turns, query_pairs, rows, dims, is_there)
        x = _hadamard(x, dims, STAGES, SHRINK)
        tl.store(out + rows * heads * HEAD_DIM + columns, x, is_there)
    elif head < heads + kv_heads:
        head -= heads
        columns = head * HEAD_DIM + dims
        x = tl.load(keys + rows * keys_stride + columns, is_there, 0.0).to(tl.float32)
        if key_weight is not None:
            x = scaled(x, key_weight, dims, HEAD_DIM, key_epsilon)
        if key_turns is not None:
            x = _rope(x, key_turns, key_pairs, rows, dims, is_there)
        x = _hadamard(x, dims, STAGES, SHRINK)
        if mean_keys is not None:
            x -= tl.load(mean_keys + columns, dims < HEAD_DIM, 0.0)
        _write(x, key_cache, cache_stride, ranges, own, head, 0, KEY_CODING, HEAD_DIM, DIMS)
    else:
        head -= heads + kv_heads
        columns = head * HEAD_DIM + dims
        x = tl.load(values + rows * values_stride + columns, is_there, 0.0).to(tl.float32)
        x = _hadamard(x, dims, STAGES, SHRINK)
        _write(x, value_cache, cache_stride, ranges, own, head, 1, VALUE_CODING, HEAD_DIM, DIMS)


@triton.jit(do_not_specialize=["count"])
def _turn_back(
    x: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    SHRINK: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    places = x + rows * stride + tl.program_id(1) * HEAD_DIM + dims
    is_there = (rows < count) & (dims < HEAD_DIM)
    turned = _hadamard(tl.load(places, is_there, 0.0).to(tl.float32), dims, STAGES, SHRINK)
    tl.store(places, turned, is_there)


@triton.jit
def _rope(
    x: tl.tensor,
    turns: tl.tensor,
    pairs: tl.tensor,
    rows: tl.tensor,
    dims: tl.tensor,
    is_there: tl.tensor,
) -> tl.tensor:
    is_first, is_turned = dims < pairs, dims < 2 * pairs
    partners = tl.where(is_first, dims + pairs, tl.where(is_turned, dims - pairs, dims))
    angles = turns + rows * 2 * pairs + tl.where(is_first, dims, partners)
    cos = tl.load(angles, is_there & is_turned, 1.0)
    sin = tl.load(angles + pairs, is_there & is_turned, 0.0)
    return x * cos + tl.gather(x, partners.broadcast_to(x.shape), 1) * tl.where(is_first, -sin, sin)


@triton.jit
def _hadamard(
    x: tl.tensor, dims: tl.tensor, STAGES: tl.constexpr, SHRINK: tl.constexpr
) -> tl.tensor:
    x *= SHRINK
    for stage in tl.static_range(STAGES):
        other = tl.gather(x, (dims ^ 1 << stage).broadcast_to(x.shape), 1)
        x = tl.where(dims & 1 << stage == 0, x + other, other - x)
    return x


@triton.jit
def _write(
    x: tl.tensor,
    cache: tl.tensor,
    stride: tl.tensor,
    ranges: tl.tensor,
    slots: tl.tensor,
    head: tl.tensor,
    SIDE: tl.constexpr,
    CODING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    dims = tl.arange(0, DIMS)[None, :]
    if CODING != "dense":
        if CODING == "e4m3":
            span = tl.max(tl.abs(x), 1)[:, None]
            minimum = tl.zeros_like(span)
        else:
            minimum = tl.min(tl.where(dims < HEAD_DIM, x, float("inf")), 1)[:, None]
            span = tl.max(tl.where(dims < HEAD_DIM, x, float("-inf")), 1)[:, None] - minimum
        top: tl.constexpr = 448.0 if CODING == "e4m3" else 15.0 if CODING == "uint4" else 255.0
        scale = tl.div_rn(tl.maximum(span, 1e-8), top)
        pair = ranges + slots * (stride // 4) + 4 * head + 2 * SIDE
        tl.store(pair, scale, slots >= 0)
        tl.store(pair + 1, minimum, slots >= 0)
        units = tl.div_rn(x - minimum, scale.broadcast_to(x.shape))
        x = _to_e4m3(units) if CODING == "e4m3" else _rounded(units)
    if CODING == "uint4":
        low, high = tl.split(tl.reshape(x, (_ROWS, DIMS // 2, 2)))
        dims, x = tl.arange(0, DIMS // 2)[None, :], low | high << 4
    size: tl.constexpr = HEAD_DIM // 2 if CODING == "uint4" else HEAD_DIM
    tl.store(cache + slots * stride + head * size + dims, x, (slots >= 0) & (dims < size))


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """To the nearest even, for small positive numbers: after 2^23, a float's last bit is a unit."""
    return (x + 8388608.0).to(tl.int32, bitcast=True) & 255


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    return tl.where(size < 0.015625, _rounded(size * 512.0), normal) | tl.where(x < 0, 128, 0)
