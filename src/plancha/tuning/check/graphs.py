"""Small graphs that between them use every op of a text model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from plancha.graph.layers import (
    GELU,
    GELU_TANH,
    RELU_SQUARED,
    SILU,
    Activation,
    AttentionState,
    Bidirectional,
    Convolution,
    Experts,
    Index,
    Linear,
    NgramHash,
    Recurrence,
    Rope,
    Routing,
)
from plancha.graph.nodes import Graph, Value
from plancha.graph.ops import Ops, record
from plancha.tuning.check.weights import held, layer, matrix, norm, numbers
from plancha.weights.formats import FORMATS

ROWS = 96  # the most tokens. An input gives each the row at its position.

Compute = Callable[[Ops], Value]


@dataclass
class _Model:
    compute: Compute
    vocab_size: int = ROWS
    max_positions: int = 1 << 12

    def forward(self, ops: Ops) -> Value:
        return ops.select(self.compute(ops))


def graph_of(compute: Compute) -> Graph:
    return record(_Model(compute))


def _input(ops: Ops, width: int, seed: int = 0) -> Value:
    """It loses nothing as int8, as every 16 columns hold the largest code."""
    table = numbers(ROWS, width, seed=seed)
    table[:, ::16], table[:, 2::16] = 127 / 32, -127 / 32
    return ops.embed_positions(held(table))


def _heads(ops: Ops, dim: int) -> tuple[Value, Value, Value]:
    """Six of queries, and two each of keys and of values."""
    tables = (numbers(ROWS, count * dim, seed=seed) for seed, count in enumerate((6, 2, 2)))
    queries, keys, values = (ops.embed_positions(held(each)) for each in tables)
    return queries, keys, values


def _rope(dim: int, pairs: int) -> Rope:
    return Rope(dim, (0.7 ** np.arange(pairs)).astype(np.float32))


def _weights(name: str, ops: Ops) -> Value:
    embedded = ops.embed(matrix(256, 256, name, seed=1))
    return ops.linear(_input(ops, 768), layer(256, 768, name), embedded)


def _rows(ops: Ops) -> Value:
    x = ops.multiply(_input(ops, 96), _input(ops, 6, 1), sigmoid=True)
    x = ops.add(ops.cap(ops.scale(x, 2), 5), ops.signed_root(_input(ops, 96, 2), 0.1))
    return ops.join(x, ops.columns(ops.rope(_input(ops, 48), _rope(24, 9)), range(6, 42)), 3)


def _norms(ops: Ops) -> Value:
    return ops.add(
        *(ops.norm(_input(ops, 1280), x) for x in (norm(64), norm(1280, is_biased=True)))
    )


def _gated(activation: Activation, ops: Ops) -> Value:
    return ops.gated(_input(ops, 128), layer(96, 128), layer(96, 128, seed=1), activation)


def _experts(routing: Routing, ops: Ops) -> Value:
    gates, ups, downs = (
        [layer(96, 96, seed=8 * kind + at) for at in range(8)] for kind in range(3)
    )
    # No two scores tie.
    scores = np.random.default_rng(0).permuted(np.arange(8)[None].repeat(ROWS, 0), axis=1)
    routed_by = ops.embed_positions(held((scores**2 / 16).astype(np.float32)))
    router = Linear(held(np.eye(8, dtype=np.float32)))
    return ops.experts(
        _input(ops, 96), Experts(router, gates, ups, downs, SILU, routing), None, routed_by
    )


def _attention(ops: Ops) -> Value:
    queries, keys, values = _heads(ops, 128)
    queries, keys = (ops.rope(ops.norm(x, norm(128)), _rope(128, 64)) for x in (queries, keys))
    return ops.attend(queries, keys, values, AttentionState(2, 128, 1 / 32))


def _windows(ops: Ops) -> Value:
    state = AttentionState(2, 40, 0.15, 41, held(numbers(6)))
    return ops.attend(*_heads(ops, 40), state)


def _shared_cache(ops: Ops) -> Value:
    state, others = AttentionState(2, 512, 0.04), _input(ops, 6 * 512, 4)
    return ops.add(ops.attend(*_heads(ops, 512), state), ops.attend_again(others, state))


def _sparse(ops: Ops) -> Value:
    index, heads = Index(6, 4, 5), _heads(ops, 32)
    ops.choose_keys(_input(ops, 18, 4), _input(ops, 6, 5), index)
    return ops.attend(*heads, AttentionState(2, 32, 0.15, index=index))


def _convolution(ops: Ops) -> Value:
    return ops.convolve(_input(ops, 300), Convolution(numbers(300, 4), numbers(300), True))


def _recurrence(ops: Ops, *, is_delta: bool) -> Value:
    rates = -(4.0 ** -np.arange(4, dtype=np.float32))
    rule, strengths = Recurrence(2, 128, 40, numbers(4), rates, numbers(4)), None
    if is_delta:
        strengths = _input(ops, 4, 2)
    return ops.recur(_input(ops, 4 * 128 + 4 * 40), _input(ops, 4, 1), rule, strengths)


def _ngrams(ops: Ops) -> Value:
    hashing = NgramHash((10**16 + 1, 7**19, 3**35), ((2, 31, 0), (3, 37, 31)), 2)
    return ops.embed_ngrams(matrix(68, 64), hashing)


def _encoder(ops: Ops) -> Value:
    rule = replace(Bidirectional(2, 32, 0.15, 30), biases=numbers(6, 255))
    mixed = ops.add(ops.attend(*_heads(ops, 32), rule), ops.embed_segments(held(numbers(2, 192))))
    return ops.add(mixed, ops.activated(_input(ops, 64), layer(192, 64), GELU))


GRAPHS: dict[str, Compute] = {
    **{f"{name} weights": partial(_weights, name) for name in FORMATS},
    "ops on a row": _rows,
    "norms": _norms,
    "SiLU": partial(_gated, SILU),
    "GELU": partial(_gated, GELU_TANH),
    "squared ReLU": lambda ops: ops.activated(_input(ops, 128), layer(96, 128), RELU_SQUARED),
    "products by head": lambda ops: ops.linear_by_head(
        _input(ops, 240), [matrix(40, 64, seed=at) for at in range(3)]
    ),
    "experts": partial(_experts, Routing(3, True)),
    "experts in groups": partial(
        _experts, Routing(3, True, True, 0, 4, 2, numbers(8) / np.float32(8))
    ),
    "attention": _attention,
    "windows and sinks": _windows,
    "a shared cache": _shared_cache,
    "sparse attention": _sparse,
    "a convolution": _convolution,
    "Mamba-2": partial(_recurrence, is_delta=False),
    "the delta rule": partial(_recurrence, is_delta=True),
    "n-gram embeddings": _ngrams,
    "an encoder": _encoder,
}
