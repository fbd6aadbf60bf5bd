"""Timing a back end's steps, on random weights in a real model's shape."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plancha.backends.batch import Backend, Batch, Chunk, LogitsRequest, Sampling
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.wgpu.backend import Timing, WgpuBackend
from plancha.graph.layers import SILU, AttentionState, Linear, Rope
from plancha.graph.nodes import Graph, Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, GatedMlp, Residual, unweighted_norm
from plancha.tuning.check.weights import matrix

PROMPT_TOKENS, STREAMS = 128, 16
PAGES = PROMPT_TOKENS // PAGE_TOKENS + STREAMS
CONTEXT = PROMPT_TOKENS + PAGE_TOKENS
_SECONDS, _MOST_STEPS = 1, 200


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int


# Qwen3's, and one whose step is nearly all the host's.
SHAPES = {
    "tiny": Shape(32, 256, 256, 2, 1, 512),
    "0.6B": Shape(28, 1024, 3072, 16, 8, 151936),
    "8B": Shape(36, 4096, 12288, 32, 8, 151936),
}
# Each with the format of most matrices, and that of the few which matter most.
WEIGHTS = {"BF16": ("BF16", "BF16"), "Q4_K_M": ("Q4_K", "Q6_K")}


@dataclass
class Decoder:
    shape: Shape
    weights: str
    max_positions: int = CONTEXT

    @property
    def vocab_size(self) -> int:
        return self.shape.vocabulary

    def forward(self, ops: Ops) -> Value:
        (usual, finer), (layers, width, inner, heads, kv_heads, _) = (
            WEIGHTS[self.weights],
            self.shape,
        )
        rope = Rope(128, (1e6 ** -(np.arange(64) / 64)).astype(np.float32))
        norm, head_norm = unweighted_norm(width, 1e-6), unweighted_norm(128, 1e-6)
        x = ops.embed(matrix(self.vocab_size, width, usual))
        for layer in range(layers):
            own = finer if layer % 2 else usual
            sizes = (128 * heads, usual), (128 * kv_heads, usual), (128 * kv_heads, own)
            query, key, value = (Linear(matrix(rows, width, name)) for rows, name in sizes)
            output, state = (
                Linear(matrix(width, 128 * heads, usual)),
                AttentionState(kv_heads, 128, 0.09),
            )
            attention = Attention(query, key, value, output, state, rope, (head_norm, head_norm))
            gate, up = (Linear(matrix(inner, width, usual, seed)) for seed in (1, 2))
            mlp = GatedMlp(gate, up, Linear(matrix(width, inner, own)), SILU)
            x = Residual(norm, mlp)(ops, Residual(norm, attention)(ops, x))
        head = Linear(matrix(self.vocab_size, width, finer))
        return ops.linear(ops.norm(ops.select(x), norm), head)


class Speed(NamedTuple):
    """In tokens a second."""

    prompt: float
    one_stream: float
    streams: float
    weight_bytes: int  # that one stream's step reads, as a file has them
    host: Timing | None  # the median for one stream, on wgpu


def measure(backend: Backend, graph: Graph) -> Speed:
    """The streams decode after a shared prompt."""
    shared = [*range(PROMPT_TOKENS // PAGE_TOKENS)]
    prompt, _ = _rate(backend, [Chunk(range(PROMPT_TOKENS), 0, [shared])])
    streams = [Chunk([at], PROMPT_TOKENS, [[*shared, len(shared) + at]]) for at in range(STREAMS)]
    (one, host), (many, _) = _rate(backend, streams[:1]), _rate(backend, streams)
    _, *read = graph.matrices  # of the embedding, a step reads one row
    return Speed(prompt, one, many, sum(each.nbytes for each in read), host)


def _rate(backend: Backend, chunks: Sequence[Chunk]) -> tuple[float, Timing | None]:
    """By the median step. The first only warms up."""
    ends = np.cumsum([len(each.tokens) for each in chunks]).tolist()
    batch = Batch(chunks, [LogitsRequest(end - 1, Sampling()) for end in ends])
    seconds: list[float] = []
    timings: list[Timing] = []
    while len(seconds) < 2 or (sum(seconds[1:]) < _SECONDS and len(seconds) < _MOST_STEPS):
        started = time.perf_counter()
        backend.run(batch)
        seconds.append(time.perf_counter() - started)
        if isinstance(backend, WgpuBackend):
            timings.append(backend.last_timing)
    host = sorted(timings[1:])[(len(timings) - 1) // 2] if timings else None
    return ends[-1] / statistics.median(seconds[1:]), host
