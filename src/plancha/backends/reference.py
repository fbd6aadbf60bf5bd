"""The NumPy back end: slow, plain, and the oracle for the others.

It decodes weights to float32 and never quantises activations or keys. BLAS chooses its order of
summation, so it is not batch invariant, and it is for tests, not for serving.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from plancha.backends.batch import Batch, Chunk, Sample
from plancha.backends.reference_sampler import sample_token
from plancha.graph.ops import Activation, AttentionState, Experts, Linear, Model, Norm, Rope
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


class ReferenceBackend:
    def __init__(self, model: Model, pages: int, page_tokens: int = 32) -> None:
        self.pages = pages
        self.page_tokens = page_tokens
        self.logits = np.empty((0, model.vocab_size), np.float32)  # of the last step's draws
        self._model = model
        self._values = cache(Tensor.values)
        self._caches: dict[AttentionState, Floats] = {}
        self._batch = Batch((), ())

    def run(self, batch: Batch) -> list[Sample]:
        for kv in self._caches.values():
            for source, target in batch.page_copies:
                kv[target] = kv[source]
        self._batch = batch
        self.logits = self._model.forward(self)
        positions = self._positions()
        return [
            sample_token(logits, wanted, positions[wanted.row] + 1)
            for logits, wanted in zip(self.logits, batch.logits_requests, strict=True)
        ]

    def embed(self, table: Tensor, scale: float = 1.0) -> Floats:
        tokens = [token for chunk in self._batch.chunks for token in chunk.tokens]
        return self._values(table)[tokens] * np.float32(scale)

    def embed_positions(self, table: Tensor) -> Floats:
        return self._values(table)[self._positions()]

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y

    def norm(self, x: Floats, norm: Norm) -> Floats:
        runs = x.reshape(-1, norm.weight.columns)
        if norm.bias:
            runs = runs - runs.mean(axis=-1, keepdims=True)
        y: Floats = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
        y = y * self._values(norm.weight)
        return (y + self._values(norm.bias) if norm.bias else y).reshape(x.shape)

    def linear(self, x: Floats, layer: Linear, add_to: Floats | None = None) -> Floats:
        if (order := layer.weight.column_order) is not None:
            x = x[:, order]
        y = x @ self._values(layer.weight).T
        if layer.bias:
            y += self._values(layer.bias)
        return y if add_to is None else y + add_to

    def linears(self, x: Floats, *layers: Linear) -> list[Floats]:
        return [self.linear(x, layer) for layer in layers]

    def activated(self, x: Floats, layer: Linear, activation: Activation) -> Floats:
        y = self.linear(x, layer).clip(max=activation.limit)
        with np.errstate(over="ignore"):
            return np.asarray(y / (1 + np.exp(-y * (activation.slope + activation.cubic * y * y))))

    def gated(self, x: Floats, gate: Linear, up: Linear, activation: Activation) -> Floats:
        ups = self.linear(x, up).clip(-activation.limit, activation.limit) + activation.shift
        return np.asarray(self.activated(x, gate, activation) * ups)

    def experts(self, x: Floats, experts: Experts, add_to: Floats) -> Floats:
        scores = self.linear(x, experts.router)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        chosen = np.argsort(-scores, kind="stable").argsort() < experts.chosen
        totals = (weights * chosen if experts.normalise else weights).sum(axis=-1, keepdims=True)
        out = add_to.copy()
        for expert, rows in enumerate(chosen.T):
            hidden = self.gated(
                x[rows], experts.gates[expert], experts.ups[expert], experts.activation
            )
            share = weights[rows, expert, None] / totals[rows]
            out[rows] += share * self.linear(hidden, experts.downs[expert])
        return out

    def rope(self, x: Floats, rope: Rope) -> Floats:
        angles = np.array(self._positions(), np.float32)[:, None, None] * rope.frequencies
        cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
        pairs = len(rope.frequencies)
        first, second, rest = np.split(x.reshape(len(x), -1, rope.head_dim), [pairs, 2 * pairs], -1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest]
        return np.concatenate(turned, axis=-1).reshape(x.shape)

    def attend(
        self, queries: Floats, keys: Floats, values: Floats, state: AttentionState
    ) -> Floats:
        heads = (state.kv_heads, state.head_dim)
        if state not in self._caches:
            self._caches[state] = np.zeros((self.pages, self.page_tokens, 2, *heads), np.float32)
        kv, out = self._caches[state], np.empty_like(queries)
        for chunk, rows in self._chunk_rows():
            positions = np.arange(chunk.start + len(chunk.tokens))
            pages = np.array(chunk.pages)[positions // self.page_tokens]
            slots, new = positions % self.page_tokens, positions[chunk.start :]
            fresh = np.stack([keys[rows], values[rows].astype(np.float16)], axis=1)
            kv[pages[new], slots[new]] = fresh.reshape(len(new), 2, *heads)
            # Axes from here on: KV head, query head within its group, token, dimension or key.
            seen = kv[pages, slots].transpose(1, 2, 0, 3)[:, :, None]
            grouped = queries[rows].reshape(len(new), state.kv_heads, -1, state.head_dim)
            scores = grouped.transpose(1, 2, 0, 3) @ seen[0].swapaxes(-1, -2) * state.scale
            ages = new[:, None] - positions
            scores = np.where((ages < 0) | (ages >= (state.window or np.inf)), -np.inf, scores)
            sinks = np.array(-np.inf, np.float32)
            if state.sinks:
                sinks = self._values(state.sinks).reshape(state.kv_heads, -1, 1, 1)
            top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
            weights = np.exp(scores - top)
            mixed = weights @ seen[1] / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top))
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(new), -1)
        return out

    def select(self, x: Floats) -> Floats:
        return x[[wanted.row for wanted in self._batch.logits_requests]]

    def _positions(self) -> list[int]:
        return [chunk.start + i for chunk in self._batch.chunks for i in range(len(chunk.tokens))]

    def _chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        first = 0
        for chunk in self._batch.chunks:
            yield chunk, slice(first, first + len(chunk.tokens))
            first += len(chunk.tokens)
