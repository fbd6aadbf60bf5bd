"""The NumPy back end: slow, plain, and the oracle for the others.

It decodes weights to float32 and never quantises activations or keys. BLAS chooses its order of
summation, so it is not batch invariant, and it is for tests, not for serving.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import Batch, Chunk, Media, Sample, hidden_samples
from plancha.backends.reference_sampler import sample_token
from plancha.graph import nodes
from plancha.graph.layer_groups import layer_groups
from plancha.graph.layers import Activation, AttentionState, CrossAttention, Linear, Routing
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
        self.state_pages = int(graph.is_recurrent)
        self._recurrent: dict[tuple[Node, int], Floats] = {}  # by node and page
        self._graph = graph
        self._values = cache(Tensor.values)
        self._caches: dict[AttentionState, Floats] = {}
        self._index_keys: dict[int, Floats] = {}  # by layer
        self.memories: dict[tuple[CrossAttention, int], Floats] = {}  # by layer and first page
        self._unchosen: list[NDArray[np.bool_]] = []  # each chunk's [token, key]
        self._batch = Batch((), ())

    def run(self, batch: Batch) -> list[Sample]:
        for kv in (*self._caches.values(), *self._index_keys.values()):
            for source, target in batch.page_copies:
                kv[target] = kv[source]
        self._batch = batch
        known: dict[Value | None, Floats] = {}
        for node, dead in zip(self._graph.nodes, last_uses(self._graph), strict=True):
            out = KERNELS[type(node)](self, node, *(known[x] for x in node.inputs))
            known |= dict.fromkeys(node.outputs, out)
            for value in dead:
                del known[value]
        if self._graph.is_encoder:
            return hidden_samples(batch, known[self._graph.hidden])
        self.logits, positions = known[self._graph.logits], self._positions()
        return [
            sample_token(logits, wanted, positions[wanted.row] + 1)
            for logits, wanted in zip(self.logits, batch.logits_requests, strict=True)
        ]

    def embed(self, node: nodes.Embed) -> Floats:
        rows = self._values(node.table)[self._positions() if node.by_position else self._tokens()]
        return rows * np.float32(node.scale)

    def embed_segments(self, node: nodes.EmbedSegments) -> Floats:
        chunks, table = self._batch.chunks, self._values(node.table)
        are_second = [
            0 < each.second_text <= at for each in chunks for at in range(len(each.tokens))
        ]
        return table[np.minimum(are_second, len(table) - 1)]

    def given(self, node: nodes.Given, otherwise: Floats | None = None) -> Floats:
        out = np.zeros((len(self._tokens()), node.out.width), np.float32)
        out += 0 if otherwise is None else otherwise
        for chunk, rows in self._chunk_rows():
            for first, own, _ in _media(chunk).spans:
                out[rows][first : first + len(own)] = own[:, node.first_column :][:, : out.shape[1]]
        return out

    def token_numbers(self, node: nodes.TokenNumbers) -> Floats:
        return np.array(self._tokens(), np.float32)[:, None].repeat(node.out.width, 1) + 1

    def embed_ngrams(self, node: nodes.EmbedNgrams, history: Floats) -> Floats:
        (multipliers, heads, separator), tokens = node.hashing, history.astype(np.int64) - 1
        earlier = tokens[:, 1:]
        earlier[((earlier < 0) | (earlier == separator)).cumsum(1) > 0] = separator
        mixed = np.bitwise_xor.accumulate(tokens * multipliers, 1)
        rows = (offset + mixed[:, length - 1] % size for length, size, offset in heads)
        return np.hstack([self._values(node.table)[each] for each in rows])

    def normalise(self, node: nodes.Normalise, x: Floats) -> Floats:
        norm = node.norm
        runs = x.reshape(-1, norm.run)
        if norm.bias:
            runs = runs - runs.mean(axis=-1, keepdims=True)
        y: Floats = runs / np.sqrt(np.mean(runs * runs, axis=-1, keepdims=True) + norm.epsilon)
        y = y.reshape(-1, norm.weight.columns) * self._values(norm.weight)
        return (y + self._values(norm.bias) if norm.bias else y).reshape(x.shape)

    def project(self, node: nodes.Project, x: Floats, operand: Floats | None = None) -> Floats:
        y = self._linear(x, node.layer)
        if not node.activation:
            return y if operand is None else y + operand
        if operand is None:
            return _activated(y, node.activation)
        return _gated(operand, y, node.activation)

    def mix_experts(
        self, node: nodes.MixExperts, x: Floats, scores: Floats, add_to: Floats | None = None
    ) -> Floats:
        experts, shares = node.experts, _shares(scores, node.experts.routing)
        out = np.zeros_like(x) if add_to is None else add_to.copy()
        for expert, rows in enumerate(shares.T != 0):
            up = self._linear(x[rows], experts.ups[expert])
            if experts.gates:
                hidden = _gated(
                    self._linear(x[rows], experts.gates[expert]), up, experts.activation
                )
            else:
                hidden = _activated(up, experts.activation)
            out[rows] += shares[rows, expert, None] * self._linear(hidden, experts.downs[expert])
        return out

    def project_heads(self, node: nodes.ProjectHeads, x: Floats) -> Floats:
        heads = zip(np.split(x, len(node.weights), 1), node.weights, strict=True)
        return np.hstack([head[:, -each.columns :] @ self._values(each).T for head, each in heads])

    def rope_angles(self, node: nodes.RopeAngles) -> Floats:
        rope, positions = node.rope, np.array(self._positions(), np.float32)[:, None]
        turns = positions.repeat(len(rope.frequencies), 1)
        for chunk, rows in self._chunk_rows():
            if rope.axes and (shifts := _media(chunk).shifts) is not None:
                turns[rows] += shifts[:, rope.axes]
        angles = (turns - rope.lag) * rope.frequencies
        magnitude = rope.magnitude * (1 + rope.growth * np.log1p(positions // rope.period))
        return np.asarray(np.hstack([np.cos(angles), np.sin(angles)]) * magnitude)

    def rotate(self, node: nodes.Rotate, x: Floats, angles: Floats) -> Floats:
        (cos, sin), pairs = np.split(angles[:, None], 2, -1), angles.shape[1] // 2
        first, second, rest = np.split(x.reshape(len(x), -1, node.head_dim), [pairs, 2 * pairs], -1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest]
        return np.concatenate(turned, axis=-1).reshape(x.shape)

    def choose_keys(self, node: nodes.ChooseKeys, queries: Floats, keys: Floats) -> Floats:
        (dim, size, count), self._unchosen = node.index, []
        empty = np.zeros((self.pages, self.page_tokens, dim), np.float32)
        stored = self._index_keys.setdefault(node.layer, empty)
        for chunk, rows in self._chunk_rows():
            positions = np.arange(chunk.start + len(chunk.tokens))
            table, new = (
                np.array(chunk.page_tables[self._groups[node.layer]]),
                positions[chunk.start :],
            )
            pages, slots = table[positions // self.page_tokens], positions % self.page_tokens
            stored[pages[new], slots[new]] = keys[rows]
            ends = (positions[::size] + size - 1).clip(max=positions[-1])
            products = queries[rows].reshape(len(new), -1, dim) @ stored[pages[ends], slots[ends]].T
            is_whole = positions[::size] + size - 1 <= new[:, None]
            scores = np.where(is_whole, products.clip(min=0).sum(1), -1)
            ranks = np.argsort(-scores, kind="stable").argsort()
            self._unchosen.append((is_whole & (ranks >= count))[:, positions // size])
        return keys

    def attend(
        self, node: nodes.Attend | nodes.AttendAgain, queries: Floats, *stored: Floats
    ) -> Floats:
        state = node.attention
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
            if stored:
                fresh = np.stack([each[rows] for each in stored], axis=1)
                kv[pages[new], slots[new]] = fresh.reshape(len(new), 2, *heads)
            # Axes from here on: KV head, query head within its group, token, dimension or key.
            seen = kv[pages, slots]
            seen[pages < 0] = 0
            seen = seen.transpose(1, 2, 0, 3)[:, :, None]
            grouped = queries[rows].reshape(len(new), state.kv_heads, -1, state.head_dim)
            scores = grouped.transpose(1, 2, 0, 3) @ seen[0].swapaxes(-1, -2) * state.scale
            ages = new[:, None] - positions
            ahead = np.zeros((len(new), 1), int)
            for first, own, is_two_way in _media(chunk).spans if state.sees_spans else ():
                ahead[first : first + len(own), 0] = np.arange(len(own))[::-1] * is_two_way
            scores = np.where((ages < -ahead) | (ages >= (state.window or np.inf)), -np.inf, scores)
            if state.index:
                scores = np.where(self._unchosen.pop(0), -np.inf, scores)
            sinks = np.array(-np.inf, np.float32)
            if state.sinks:
                sinks = self._values(state.sinks).reshape(state.kv_heads, -1, 1, 1)
            top = np.maximum(scores.max(axis=-1, keepdims=True), sinks)
            weights = np.exp(scores - top)
            mixed = weights @ seen[1] / (weights.sum(axis=-1, keepdims=True) + np.exp(sinks - top))
            out[rows] = mixed.transpose(2, 0, 1, 3).reshape(len(new), -1)
        return out

    def attend_bidirectionally(self, node: nodes.AttendBidirectionally, *inputs: Floats) -> Floats:
        rule, out = node.attention, np.empty_like(inputs[0])
        heads = out.shape[1] // rule.head_dim
        for chunk, rows in self._chunk_rows():
            positions = np.arange(len(chunk.tokens))
            split = (x[rows].reshape(len(positions), -1, rule.head_dim) for x in inputs)
            queries, keys, values = (x.repeat(heads // x.shape[1], 1).swapaxes(0, 1) for x in split)
            scores, offsets = queries @ keys.mT * rule.scale, positions - positions[:, None]
            if rule.biases is not None:
                scores += rule.biases[:, offsets + rule.biases.shape[1] // 2]
            scores[:, np.abs(offsets) >= (rule.window or np.inf)] = -np.inf
            out[rows] = _mixed(scores, values)
        return out

    def memorise(self, node: nodes.Memorise, keys: Floats, values: Floats) -> Floats:
        for chunk, rows in self._chunk_rows():
            self.memories[_memory_key(node, chunk)] = np.stack([keys[rows], values[rows]])
        return keys

    def attend_memory(self, node: nodes.AttendMemory, queries: Floats) -> Floats:
        rule, out = node.attention, np.empty_like(queries)
        for chunk, rows in self._chunk_rows():
            own, keys, values = (
                x.reshape(len(x), -1, rule.head_dim).swapaxes(0, 1)
                for x in (queries[rows], *self.memories[_memory_key(node, chunk)])
            )
            out[rows] = _mixed(own @ keys.mT * rule.scale, values)
        return out

    def convolve(self, node: nodes.Convolve, x: Floats) -> Floats:
        layer, out = node.convolution, np.empty_like(x)
        channels, taps = layer.weights.shape
        for state, row in self._states(node, taps - 1, channels):
            window = np.vstack([state, x[row]])
            out[row], state[:] = (window * layer.weights.T).sum(0) + layer.bias, window[1:]
        return out * _sigmoid(out) if layer.has_silu else out

    def recur(
        self, node: nodes.Recur, x: Floats, steps: Floats, strengths: Floats | None = None
    ) -> Floats:
        rule, width = node.rule, node.rule.key_heads * node.rule.key_dim
        if strengths is None:
            values, keys, queries = np.split(x, [-2 * width, -width], 1)
        else:
            queries, keys, values = np.split(x, [width, 2 * width], 1)
        queries, keys = (
            each.reshape(len(x), -1, rule.key_dim)[:, rule.key_head_of_each]
            for each in (queries, keys)
        )
        values, steps = (
            values.reshape(len(x), rule.heads, -1),
            np.logaddexp(0, steps + rule.step_biases),
        )
        if strengths is not None:
            queries, keys = _unit(queries) * rule.key_dim**-0.5, _unit(keys)
        out = values * rule.skips[:, None]
        for state, row in self._states(node, rule.heads, rule.key_dim, rule.value_dim):
            state *= np.exp(steps[row] * rule.rates)[:, None, None]
            if strengths is None:
                change = steps[row, :, None] * values[row]
            else:
                held = np.einsum("hk,hkv->hv", keys[row], state)
                change = _sigmoid(strengths[row, :, None]) * (values[row] - held)
            state += keys[row, :, :, None] * change[:, None]
            out[row] += np.einsum("hk,hkv->hv", queries[row], state)
        return out.reshape(len(x), -1)

    def _states(self, node: Node, *shape: int) -> Iterator[tuple[Floats, int]]:
        """Each row, with its sequence's state. There are no checkpoints or drafts."""
        for chunk, rows in self._chunk_rows():
            key = node, chunk.state.pages[0] if chunk.state else 0
            if chunk.start == 0:
                self._recurrent[key] = np.zeros(shape, np.float32)
            yield from ((self._recurrent[key], row) for row in range(rows.start, rows.stop))

    def select(self, node: nodes.Select, x: Floats) -> Floats:
        return x[[each.row + at for each in self._batch.logits_requests for at in range(each.rows)]]

    def _linear(self, x: Floats, layer: Linear) -> Floats:
        y = x @ self._values(layer.weight).T
        return y + self._values(layer.bias) if layer.bias else y

    def _tokens(self) -> list[int]:
        return [token for chunk in self._batch.chunks for token in chunk.tokens]

    def _positions(self) -> list[int]:
        return [chunk.start + i for chunk in self._batch.chunks for i in range(len(chunk.tokens))]

    def _chunk_rows(self) -> Iterator[tuple[Chunk, slice]]:
        first = 0
        for chunk in self._batch.chunks:
            yield chunk, slice(first, first + len(chunk.tokens))
            first += len(chunk.tokens)


def _media(chunk: Chunk) -> Media:
    return chunk.media or Media()


def _memory_key(
    node: nodes.Memorise | nodes.AttendMemory, chunk: Chunk
) -> tuple[CrossAttention, int]:
    memory = _media(chunk).memory
    return node.attention, memory.pages[0] if memory else 0


def _mixed(scores: NDArray[np.floating[Any]], values: Floats) -> Floats:
    """From [head, token, key] and [head, key, dimension], a row for each token."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Floats = weights @ values / weights.sum(axis=-1, keepdims=True)
    return mixed.swapaxes(0, 1).reshape(scores.shape[1], -1)


def _activated(x: Floats, activation: Activation) -> Floats:
    if activation.is_erf:
        return np.asarray(x * np.vectorize(math.erfc, [np.float32])(-x * 0.5**0.5) / 2)
    x = x.clip(max=activation.limit)
    y: Floats = x * _sigmoid(x * (activation.slope + activation.cubic * x * x))
    return y * x if activation.squares else y


def _sigmoid(x: NDArray[np.floating[Any]]) -> Floats:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def _unit(x: Floats) -> Floats:
    return np.asarray(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))


def _multiply(_: object, node: nodes.Multiply, x: Floats, gate: Floats) -> Floats:
    factors = _sigmoid(gate) if node.is_sigmoid else gate
    return x * factors.repeat(x.shape[1] // gate.shape[1], axis=1)


def _join(_: object, node: nodes.Join, *inputs: Floats) -> Floats:
    heads = [x.reshape(len(x), node.heads, -1) for x in inputs]
    return np.concatenate(heads, axis=-1).reshape(-1, node.out.width)


def _shares(scores: Floats, routing: Routing) -> Floats:
    """Zero for an expert that is not chosen."""

    def are_best(keys: Floats, count: int) -> NDArray[np.bool_]:
        return np.argsort(-keys, kind="stable").argsort() < count

    if routing.is_sigmoid:
        weights = _sigmoid(scores)
        keys = weights if routing.bias is None else weights + routing.bias
        groups = keys.reshape(len(keys), routing.groups, -1)
        are_kept = are_best(np.sort(groups)[..., -2:].sum(-1), routing.chosen_groups)
        keys = np.where(are_kept[..., None], groups, -np.inf).reshape(keys.shape)
    else:
        keys, weights = scores, np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
    shares: Floats = weights * are_best(keys, routing.chosen)
    if routing.normalise:
        shares /= shares.sum(axis=-1, keepdims=True) + routing.epsilon
    return shares if routing.scales is None else shares * routing.scales


def _gated(gate: Floats, up: Floats, activation: Activation) -> Floats:
    ups = up.clip(-activation.limit, activation.limit) + activation.shift
    return np.asarray(_activated(gate, activation) * ups)


# Each takes the back end, the node, and the node's inputs.
KERNELS: dict[type[Node], Callable[..., Floats]] = {
    nodes.Embed: ReferenceBackend.embed,
    nodes.EmbedSegments: ReferenceBackend.embed_segments,
    nodes.Given: ReferenceBackend.given,
    nodes.TokenNumbers: ReferenceBackend.token_numbers,
    nodes.EmbedNgrams: ReferenceBackend.embed_ngrams,
    nodes.Add: lambda _, node, x, y: x + y,
    nodes.Multiply: _multiply,
    nodes.Scale: lambda _, node, x: x * node.factor,
    nodes.Cap: lambda _, node, x: np.tanh(x / node.limit) * node.limit,
    nodes.Clamp: lambda _, node, x: x.clip(*node.bounds),
    nodes.SignedRoot: lambda _, node, x: np.sign(x) * np.sqrt(np.abs(x).clip(node.floor)),
    nodes.Join: _join,
    nodes.Normalise: ReferenceBackend.normalise,
    nodes.GatherColumns: lambda _, node, x: x[:, node.order],
    nodes.Project: ReferenceBackend.project,
    nodes.ProjectHeads: ReferenceBackend.project_heads,
    nodes.MixExperts: ReferenceBackend.mix_experts,
    nodes.RopeAngles: ReferenceBackend.rope_angles,
    nodes.Rotate: ReferenceBackend.rotate,
    nodes.ChooseKeys: ReferenceBackend.choose_keys,
    nodes.Attend: ReferenceBackend.attend,
    nodes.AttendAgain: ReferenceBackend.attend,
    nodes.AttendBidirectionally: ReferenceBackend.attend_bidirectionally,
    nodes.Memorise: ReferenceBackend.memorise,
    nodes.AttendMemory: ReferenceBackend.attend_memory,
    nodes.Convolve: ReferenceBackend.convolve,
    nodes.Recur: ReferenceBackend.recur,
    nodes.Select: ReferenceBackend.select,
}
