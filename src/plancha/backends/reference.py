"""The NumPy back end: slow, plain, and the oracle for the others.

It decodes weights to float32 and never quantises activations or keys. BLAS chooses its order of
summation, so it is not batch invariant, and it is for tests, not for serving.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from plancha.backends.batch import Batch, Chunk, Sample
from plancha.backends.reference_sampler import sample_token
from plancha.graph import nodes
from plancha.graph.layer_groups import layer_groups
from plancha.graph.layers import Activation, AttentionState, Linear
from plancha.graph.nodes import Graph, Node, Value
from plancha.graph.passes import last_uses
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor


class ReferenceBackend:
    """It runs the graph as it was recorded, so that it checks the passes too."""

    def __init__(self, graph: Graph, pages: int, page_tokens: int = 32) -> None:
        graph.require_kernels(KERNELS, "reference")
        self.pages = pages
        self.page_tokens = page_tokens
        self.logits = np.empty((0, graph.vocab_size), np.float32)  # that the last step wanted
        groups = layer_groups(graph)
        self.windows = [group.window for group in groups]
        self._groups = {layer: at for at, group in enumerate(groups) for layer in group.layers}
        self._graph = graph
        self._values = cache(Tensor.values)
        self._caches: dict[AttentionState, Floats] = {}
        self._batch = Batch((), ())

    def run(self, batch: Batch) -> list[Sample]:
        for kv in self._caches.values():
            for source, target in batch.page_copies:
                kv[target] = kv[source]
        self._batch = batch
        known: dict[Value | None, Floats] = {}
        for node, dead in zip(self._graph.nodes, last_uses(self._graph), strict=True):
            [out] = node.outputs
            known[out] = KERNELS[type(node)](self, node, *(known[x] for x in node.inputs))
            for value in dead:
                del known[value]
        self.logits, positions = known[self._graph.logits], self._positions()
        return [
            sample_token(logits, wanted, positions[wanted.row] + 1)
            for logits, wanted in zip(self.logits, batch.logits_requests, strict=True)
        ]

    def embed(self, node: nodes.Embed) -> Floats:
        tokens = [token for chunk in self._batch.chunks for token in chunk.tokens]
        rows = self._values(node.table)[self._positions() if node.by_position else tokens]
        return rows * np.float32(node.scale)

    def normalise(self, node: nodes.Normalise, x: Floats) -> Floats:
        norm = node.norm
        runs = x.reshape(-1, norm.weight.columns)
        if norm.bias:
            runs = runs - runs.mean(axis=-1, keepdims=True)
        y: Floats = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
        y = y * self._values(norm.weight)
        return (y + self._values(norm.bias) if norm.bias else y).reshape(x.shape)

    def project(self, node: nodes.Project, x: Floats, operand: Floats | None = None) -> Floats:
        y = self._linear(x, node.layer)
        if not node.activation:
            return y if operand is None else y + operand
        if operand is None:
            return _activated(y, node.activation)
        return _gated(operand, y, node.activation)

    def mix_experts(
        self, node: nodes.MixExperts, x: Floats, scores: Floats, add_to: Floats
    ) -> Floats:
        experts = node.experts
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        chosen = np.argsort(-scores, kind="stable").argsort() < experts.chosen
        totals = (weights * chosen if experts.normalise else weights).sum(axis=-1, keepdims=True)
        out = add_to.copy()
        for expert, rows in enumerate(chosen.T):
            gate, up = (
                self._linear(x[rows], each[expert]) for each in (experts.gates, experts.ups)
            )
            hidden = _gated(gate, up, experts.activation)
            share = weights[rows, expert, None] / totals[rows]
            out[rows] += share * self._linear(hidden, experts.downs[expert])
        return out

    def rope_angles(self, node: nodes.RopeAngles) -> Floats:
        angles = np.array(self._positions(), np.float32)[:, None] * node.rope.frequencies
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * node.rope.magnitude)

    def rotate(self, node: nodes.Rotate, x: Floats, angles: Floats) -> Floats:
        (cos, sin), pairs = np.split(angles[:, None], 2, -1), angles.shape[1] // 2
        first, second, rest = np.split(x.reshape(len(x), -1, node.head_dim), [pairs, 2 * pairs], -1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest]
        return np.concatenate(turned, axis=-1).reshape(x.shape)

    def attend(self, node: nodes.Attend, queries: Floats, keys: Floats, values: Floats) -> Floats:
        state = node.state
        heads = (state.kv_heads, state.head_dim)
        if state not in self._caches:
            self._caches[state] = np.zeros((self.pages, self.page_tokens, 2, *heads), np.float32)
        kv, out = self._caches[state], np.empty_like(queries)
        for chunk, rows in self._chunk_rows():
            positions = np.arange(chunk.start + len(chunk.tokens))
            pages = np.array(chunk.page_tables[self._groups[node.layer]])[
                positions // self.page_tokens
            ]
            slots, new = positions % self.page_tokens, positions[chunk.start :]
            fresh = np.stack([keys[rows], values[rows]], axis=1)
            kv[pages[new], slots[new]] = fresh.reshape(len(new), 2, *heads)
            # Axes from here on: KV head, query head within its group, token, dimension or key.
            seen = kv[pages, slots]
            seen[pages < 0] = 0
            seen = seen.transpose(1, 2, 0, 3)[:, :, None]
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

    def select(self, node: nodes.Select, x: Floats) -> Floats:
        return x[[wanted.row for wanted in self._batch.logits_requests]]

    def _linear(self, x: Floats, layer: Linear) -> Floats:
        y = x @ self._values(layer.weight).T
        return y + self._values(layer.bias) if layer.bias else y

    def _positions(self) -> list[int]:
        return [chunk.start + i for chunk in self._batch.chunks for i in range(len(chunk.tokens))]

    def _chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        first = 0
        for chunk in self._batch.chunks:
            yield chunk, slice(first, first + len(chunk.tokens))
            first += len(chunk.tokens)


def _activated(x: Floats, activation: Activation) -> Floats:
    x = x.clip(max=activation.limit)
    with np.errstate(over="ignore"):
        return np.asarray(x / (1 + np.exp(-x * (activation.slope + activation.cubic * x * x))))


def _gated(gate: Floats, up: Floats, activation: Activation) -> Floats:
    ups = up.clip(-activation.limit, activation.limit) + activation.shift
    return np.asarray(_activated(gate, activation) * ups)


# Each takes the back end, the node, and the node's inputs.
KERNELS: dict[type[Node], Callable[..., Floats]] = {
    nodes.Embed: ReferenceBackend.embed,
    nodes.Add: lambda _, node, x, y: x + y,
    nodes.Normalise: ReferenceBackend.normalise,
    nodes.GatherColumns: lambda _, node, x: x[:, node.order],
    nodes.Project: ReferenceBackend.project,
    nodes.MixExperts: ReferenceBackend.mix_experts,
    nodes.RopeAngles: ReferenceBackend.rope_angles,
    nodes.Rotate: ReferenceBackend.rotate,
    nodes.Attend: ReferenceBackend.attend,
    nodes.Select: ReferenceBackend.select,
}
