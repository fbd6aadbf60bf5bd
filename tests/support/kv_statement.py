"""Every KV format and policy, stated plainly in NumPy. Arrays are [token, head, dim]."""

from dataclasses import dataclass

import numpy as np
import torch

from plancha.backends.kv_layout import KV_FORMATS, KvLayout
from plancha.engine.statistics import Statistics
from plancha.graph.layers import AttentionState, Linear
from plancha.weights.tensor import Tensor
from tests.support.logits import all_logits

LAYERS = 3  # InfiniGen's first two fetch everything


def hadamard(x):
    """The fast form, on blocks of the largest power of two that divides a head, up to 128."""
    order, stride = min(x.shape[-1] & -x.shape[-1], 128), 1
    x = x * (1 / np.sqrt(x.dtype.type(order)))
    while stride < order:
        a, b = np.split(x.reshape(*x.shape[:-1], -1, 2 * stride), 2, axis=-1)
        x, stride = np.concatenate([a + b, a - b], axis=-1).reshape(x.shape), 2 * stride
    return x


def codes(x, bits):
    minimum = x.min(axis=-1, keepdims=True)
    scale = np.maximum(x.max(axis=-1, keepdims=True) - minimum, 1e-8) / (2**bits - 1)
    return np.rint((x - minimum) / scale), scale, minimum


def rounded(x, bits):
    code, scale, minimum = codes(x, bits)
    return code * scale + minimum


def rounded_to_fp8(x):
    scale = np.abs(x).max(axis=-1, keepdims=True) / 448
    return torch.from_numpy(x / scale).to(torch.float8_e4m3fn).float().numpy() * scale


def nearest_centroids(x, centroids):
    """`centroids` is [head, centroid, dim]. A token's heads choose together."""
    centroids = centroids.swapaxes(0, 1)
    return centroids[np.square(x[:, None] - centroids).sum(axis=(2, 3)).argmin(axis=1)]


def as_stored(name, keys, values, calibration):
    """What attention gets back from the cache."""
    if name == "float16":
        return keys, values
    if name == "fp8":
        return rounded_to_fp8(keys), rounded_to_fp8(values)
    if name == "int4-plain":
        return rounded(keys, 4), rounded(values, 4)
    bits = {"int8": (8, 8), "k8v4": (8, 4)}.get(name, (4, 4))
    turned, centres, bases = [hadamard(keys), hadamard(values)], [0, 0], [None, None]
    if name == "int4-mean":
        centres[0] = hadamard(calibration.mean_keys[-1].astype(np.float64)).astype(np.float32)
    if name == "int4-kmeans":
        centroids = hadamard(calibration.centroids[-1].astype(np.float64)).astype(np.float32)
        centres = [nearest_centroids(turned[side], centroids[:, side]) for side in range(2)]
    if name == "int4-hessian":
        bases[0] = calibration.bases[-1]
    return [
        hadamard(
            rounded(x - centre, size) + centre
            if basis is None
            else rounded(x @ basis, size) @ basis.T
        )
        for x, centre, basis, size in zip(turned, centres, bases, bits, strict=True)
    ]


def softmax(scores, sinks=-np.inf):
    top = scores.max(axis=-1, keepdims=True)
    return np.exp(scores - top) / (
        np.exp(scores - top).sum(axis=-1, keepdims=True) + np.exp(sinks - top)
    )


class Everything:
    """A policy says what one KV head's queries see at each position in turn."""

    def __init__(self, retention=None, **_):
        self.rule = retention

    def seen(self, position, queries):
        return np.arange(position + 1)

    def note(self, position, weights):
        pass


class PrefixSliding(Everything):
    def seen(self, position, queries):
        keys = np.arange(position + 1)
        return keys[(keys < self.rule.prompt) | (keys > position - self.rule.recent)]


class HeavyHitters(Everything):
    def __init__(self, retention, **_):
        self.rule, self.attention = retention, {}

    def seen(self, position, queries):
        self.attention[position] = 0
        return np.array(list(self.attention))

    def note(self, position, weights):
        for key, weight in zip(self.attention, weights.sum(axis=0), strict=True):
            self.attention[key] += weight
        older = [key for key in self.attention if key <= position - self.rule.recent]
        if position + 1 >= self.rule.prompt:
            for key in sorted(older, key=self.attention.get, reverse=True)[self.rule.chosen :]:
                del self.attention[key]


class InfiniGen(Everything):
    def __init__(self, retention, keys, turn):
        """The keys have had their mean taken off."""
        self.rule, self.turn, self.sketches = retention, turn, rounded(keys @ turn, 4)

    def seen(self, position, queries):
        rule, older = self.rule, max(0, position + 1 - self.rule.recent)
        if position < rule.prompt:
            return np.arange(position + 1)
        scores = queries @ self.turn @ self.sketches[: position + 1].T
        gaps = (scores.max(axis=1, keepdims=True) - scores).min(axis=0)[:older]
        most = max(rule.chosen, int(rule.share * (position + 1)) - rule.recent)
        best = [key for key in np.argsort(gaps)[:most] if gaps[key] <= rule.margin]
        return np.array([*best, *range(older, position + 1)])


POLICIES = {
    "full": Everything,
    "prefix-sliding": PrefixSliding,
    "h2o": HeavyHitters,
    "infinigen": InfiniGen,
}


@dataclass
class Layers:
    """A model whose logits are its attention's output. Token i brings row i of each input."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    sinks: np.ndarray | None = None
    window: int | None = None

    @classmethod
    def random(cls, dim=64, tokens=600, **extras):
        """As in real models, a few dimensions of queries and keys are large, and off centre."""
        rng = np.random.default_rng(dim)
        queries, keys, values = (
            rng.standard_normal((tokens, heads, dim), np.float32) for heads in (6, 2, 2)
        )
        queries[..., 2:5] *= 3
        keys[..., 2:5] *= 2
        keys[..., 1] += 12
        return cls(queries, keys, values, **extras)

    def forward(self, ops):
        inputs = [
            ops.embed(Tensor.holding("input", x.reshape(len(x), -1)))
            for x in (self.queries, self.keys, self.values)
        ]
        tokens, heads, dim = self.keys.shape
        sinks = None if self.sinks is None else Tensor.holding("sinks", self.sinks)
        for _ in range(LAYERS):
            out = ops.attend(*inputs, AttentionState(heads, dim, dim**-0.5, self.window, sinks))
        copy = Tensor.holding("copy", np.eye(tokens, self.queries[0].size, dtype=np.float32))
        return ops.linear(ops.select(out), Linear(copy))

    def calibration(self):
        statistics = Statistics()
        statistics.observe(
            *(np.stack([x] * LAYERS) for x in (self.queries, self.keys, self.values))
        )
        return statistics.fit()

    def native(
        self,
        name,
        policy="full",
        retention=None,
        calibration=None,
        instruction_set=None,
        chunk=256,
    ):
        from tests.support.backends import INSTRUCTION_SETS, native  # the rest needs no build

        layout = KvLayout(KV_FORMATS[name], policy, calibration)
        backend = native(self, instruction_set or INSTRUCTION_SETS[0], layout=layout)
        logits = all_logits(backend, list(range(len(self.keys))), chunk, retention)
        return logits[:, : self.queries[0].size].reshape(self.queries.shape)

    def stated(self, name, policy="full", retention=None, calibration=None):
        keys, values = as_stored(name, self.keys, self.values, calibration)
        tokens, heads, dim = keys.shape
        grouped = self.queries.astype(np.float64).reshape(tokens, heads, -1, dim) * dim**-0.5
        out = np.empty_like(grouped)
        for head in range(heads):
            mean = calibration.mean_keys[-1, head] if calibration else 0
            turn = hadamard(np.eye(dim))
            turn = turn @ calibration.bases[-1] if name == "int4-hessian" else turn
            rule = POLICIES[policy](retention, keys=self.keys[:, head] - mean, turn=turn)
            sinks = -np.inf if self.sinks is None else self.sinks.reshape(heads, -1, 1)[head]
            for position, queries in enumerate(grouped[:, head]):
                seen = rule.seen(position, queries)
                seen = seen[seen > position - (self.window or tokens)]
                scores, stored = queries @ keys[seen, head].T, values[seen, head]
                if policy == "infinigen":  # the rest count by their sketches, with the mean value
                    rest = np.delete(rule.sketches[: position + 1], seen, axis=0) @ turn.T + mean
                    scores = np.hstack([scores, queries @ rest.T])
                    stored = np.vstack([stored, *[calibration.mean_values[-1, head]] * len(rest)])
                weights = softmax(scores, sinks)
                rule.note(position, weights)
                out[position, head] = weights @ stored
        return out.reshape(self.queries.shape)
