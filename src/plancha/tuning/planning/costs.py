"""A cost model of one step on this machine, fitted to a few timed steps."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from plancha.backends.cpu.backend import CpuBackend, Timing
from plancha.engine.engine import Engine
from plancha.tuning.cases import Case, build_batch

# The positions that a sequence computes in a step, and its pages.
Span = tuple[int, int, Sequence[int]]

_CASES = [
    *(Case(streams, 1, 96) for streams in (1, 2, 3, 4, 6, 8, 12, 16, 32)),
    Case(1, 1, 4096),
    Case(8, 1, 768),
    Case(16, 1, 2048, shares_context=True),
    Case(1, 64, 2048),
    Case(1, 256, 0),
]
_ROUNDS = 3


@dataclass(frozen=True)
class StepModel:
    """Predicts a step's seconds: matmuls from a table by rows, attention from a linear fit."""

    layers: list[float]  # by the number of tokens
    head: list[float]  # by the number of draws
    attention: list[float]  # for each of `_attention_work`

    def seconds(self, spans: Sequence[Span], selected: int) -> float:
        tokens = sum(end - start for start, end, _ in spans)
        work = zip(self.attention, _attention_work(spans), strict=True)
        return (
            self.layers[tokens] + self.head[selected] + sum(cost * amount for cost, amount in work)
        )

    @classmethod
    def measure(cls, engine: Engine) -> "StepModel":
        """Time some steps and fit the model to them. It overwrites the cache."""
        backend = cast(CpuBackend, engine.backend)
        batches = [build_batch(engine, case) for case in _CASES]
        # Each round visits every case, so that a slow moment spoils only one sample of each.
        rounds = [[_parts(backend.profile(batch)) for batch in batches] for _ in range(_ROUNDS)]
        layers, head, attention = np.median(rounds, axis=0).T
        spans = [
            [
                (each.start, each.start + len(each.tokens), each.page_tables[0])
                for each in batch.chunks
            ]
            for batch in batches
        ]
        tokens = [sum(end - start for start, end, _ in each) for each in spans]
        most = engine.config.step_tokens
        return cls(
            _interpolate(tokens, layers, most),
            [0.0, *_interpolate([len(each.logits_requests) for each in batches], head, most)[1:]],
            _fit(np.array(list(map(_attention_work, spans))), attention),
        )


def _attention_work(spans: Sequence[Span]) -> tuple[float, ...]:
    """Attention's features: sequences, pages read, and query-key pairs in decode and prefill."""
    pages: set[int] = set()
    pairs = [0.0, 0.0]
    for start, end, table in spans:
        pages.update(table[: -(-end // CpuBackend.page_tokens)])
        pairs[end - start > 1] += (end - start) * (start + end) / 2
    return len(spans), len(pages), *pairs


def _parts(timings: Iterable[Timing]) -> list[float]:
    parts, part = [0.0, 0.0, 0.0], 0
    for name, seconds, *_ in timings:
        part |= name == "selection"
        parts[2 if name == "attention" else part] += seconds
    return parts


def _interpolate(rows: Sequence[int], seconds: Sequence[float], most: int) -> list[float]:
    """The seconds for 0 to `most` rows: interpolated, and in proportion past the last measured."""
    known = sorted(set(rows))
    times = [
        float(np.mean([s for r, s in zip(rows, seconds, strict=True) if r == n])) for n in known
    ]
    return [float(np.interp(n, known, times)) * max(1, n / known[-1]) for n in range(most + 1)]


def _fit(work: np.ndarray, seconds: np.ndarray) -> list[float]:
    """Non-negative least squares on relative error, by trying each subset of the few features."""
    scaled, candidates = work / seconds[:, None], []
    for mask in itertools.product((0, 1), repeat=work.shape[1]):
        costs = (np.linalg.lstsq(scaled * mask, np.ones(len(work)))[0] * mask).clip(min=0)
        candidates.append((np.square(scaled @ costs - 1).sum(), costs.tolist()))
    return list(min(candidates)[1])
