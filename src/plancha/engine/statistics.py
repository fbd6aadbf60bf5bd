"""Gathering what a model's queries, keys and values are like, and fitting a calibration to that."""

import threading
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from plancha.backends.calibration import CENTROIDS, Calibration, hadamard_matrix
from plancha.errors import RequestError
from plancha.weights.formats import Floats

# With fewer, a centroid could be one token's own key.
MIN_TOKENS = 256
# More changes little, and gathering slows every step.
MAX_TOKENS = 1 << 16
_SAMPLES = 1024
_RESTARTS, _ITERATIONS = 10, 300


class Statistics:
    """One thread may observe while another fits."""

    def __init__(self) -> None:
        self.tokens = 0
        self._lock = threading.Lock()
        self._rng = np.random.default_rng(0)
        self._moments: NDArray[np.float64] = np.zeros(())
        self._sums: NDArray[np.float64] = np.zeros(())  # [key or value, layer, head, dim]
        self._samples: list[Floats] = []  # each is [key or value, layer, head, dim]

    def observe(self, queries: Floats, keys: Floats, values: Floats) -> None:
        """Each is [layer, token, head, dim]."""
        if not all(np.isfinite(each).all() for each in (queries, keys, values)):
            return
        layers, tokens, heads, dim = keys.shape
        grouped = queries.reshape(layers, tokens, heads, -1, dim).swapaxes(1, 2)
        grouped = grouped.reshape(layers, heads, -1, dim)
        with self._lock:
            self._moments = self._moments + grouped.swapaxes(-1, -2) @ grouped.astype(np.float64)
            self._sums = self._sums + [x.sum(axis=1, dtype=np.float64) for x in (keys, values)]
            for token in range(tokens):  # every token so far has the same chance of being kept
                self.tokens += 1
                at = self.tokens - 1 if self.tokens <= _SAMPLES else self._rng.integers(self.tokens)
                if at < _SAMPLES:
                    self._samples[at : at + 1] = [np.stack([keys[:, token], values[:, token]])]

    def fit(self, advance: Callable[[int], None] = lambda layers: None) -> Calibration:
        with self._lock:
            tokens, moments, sums = self.tokens, self._moments, self._sums
            samples = self._samples.copy()
        if tokens < MIN_TOKENS:
            raise RequestError(f"calibrating needs {MIN_TOKENS} tokens, and there are {tokens}")
        _, layers, heads, dim = sums.shape
        centroids = np.empty((layers, heads, 2, CENTROIDS, dim), np.float32)
        for layer in range(layers):
            for side in range(2):
                found = cluster(
                    np.stack([each[side, layer].ravel() for each in samples]), CENTROIDS
                )
                centroids[layer, :, side] = found.reshape(-1, heads, dim).swapaxes(0, 1)
            advance(1)
        turn = hadamard_matrix(dim)
        return Calibration(
            mean_keys=(sums[0] / tokens).astype(np.float32),
            mean_values=(sums[1] / tokens).astype(np.float32),
            centroids=centroids,
            bases=_eigenvectors(turn @ moments.sum(axis=1) @ turn),
        )


def _eigenvectors(moments: NDArray[np.float64]) -> Floats:
    """As columns, by falling eigenvalue, each with its largest entry positive."""
    vectors = np.linalg.eigh(moments).eigenvectors[..., ::-1]
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(axis=-2, keepdims=True), axis=-2)
    return np.asarray(vectors * np.sign(largest), np.float32)


def cluster(points: Floats, count: int) -> Floats:
    """k-means. It is here because the libraries that have it are larger than all of Plancha."""
    rng, middle = np.random.default_rng(0), points.mean(axis=0)
    points = points - middle
    sizes = np.square(points).sum(axis=1)

    def distances(centres: Floats) -> Floats:
        return np.asarray(sizes[:, None] - 2 * points @ centres.T + np.square(centres).sum(axis=1))

    def attempt() -> tuple[float, Floats]:
        centres = np.empty((count, points.shape[1]), np.float32)
        gaps = np.full(len(points), np.inf)
        for index in range(count):  # each starts far from those before it
            odds = gaps.clip(1e-30) if index else np.ones(len(points))
            centres[index] = points[rng.choice(len(points), p=odds / odds.sum())]
            gaps = np.minimum(gaps, distances(centres[index : index + 1])[:, 0])
        labels = np.full(len(points), -1)
        for _ in range(_ITERATIONS):
            labels, before = distances(centres).argmin(axis=1), labels
            if np.array_equal(labels, before):
                break
            members = (labels == np.arange(count)[:, None]).astype(np.float32)
            totals = members.sum(axis=1, keepdims=True)
            centres = np.where(totals > 0, members @ points / totals.clip(1), centres)
        return float(distances(centres).min(axis=1).sum()), centres

    _, best = min((attempt() for _ in range(_RESTARTS)), key=lambda result: result[0])
    return np.asarray(best + middle)
