"""A request for a prompt's final hidden states, pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import LogitsRequest, Sample
from plancha.engine.request import Output, Request
from plancha.weights.formats import Floats


class PoolingInput(NamedTuple):
    tokens: Sequence[int]
    second_text: int = 0  # where it begins, in a pair
    skipped: int = 0  # how many tokens at the start are left out of the pooling


def pooled_span(modes: Sequence[str], given: PoolingInput) -> range:
    length = len(given.tokens)
    first = min(given.skipped, length - 1)
    if set(modes) == {"lasttoken"}:
        return range(length - 1, length)
    return range(first, first + 1 if set(modes) == {"cls"} else length)


@dataclass(eq=False, kw_only=True)
class PoolingRequest(Request):
    """States come one at a time, or from an encoder all at once, so chunking changes no bit."""

    modes: Sequence[str]  # sentence-transformers', or "all"
    span: range  # the positions that are pooled
    is_whole: bool  # whether its states come at once
    seen: int = 0
    totals: dict[str, NDArray[np.floating]] = field(default_factory=dict)
    rows: list[Floats] = field(default_factory=list)

    @property
    def first_wanted(self) -> int:
        return self.span.start + self.seen

    def logits_requests(self, end: int, first_row: int) -> list[LogitsRequest]:
        if self.is_whole:
            return [LogitsRequest(first_row + self.span.start, hidden=True, rows=len(self.span))]
        positions = range(max(self.first_wanted, self.computed), end)
        return [LogitsRequest(first_row + at - self.computed, hidden=True) for at in positions]

    def accept(self, position: int, sample: Sample) -> Output | None:
        states = np.atleast_2d(np.asarray(sample.hidden))
        for mode in set(self.modes):
            self._gather(mode, states)
        self.seen += len(states)
        if self.seen < len(self.span):
            return None
        is_sound = all(np.isfinite(each).all() for each in (*self.totals.values(), *self.rows))
        self.finish_reason = "stop" if is_sound else "error"
        return self.output(None)

    def pooled(self) -> Floats:
        if self.rows:
            return np.concatenate(self.rows)
        divisors = {
            "mean": self.seen,
            "mean_sqrt_len_tokens": self.seen**0.5,
            "weightedmean": self.seen * (self.span.start + self.span.stop + 1) / 2,
        }
        parts = [self.totals[mode] / divisors.get(mode, 1) for mode in self.modes]
        return np.concatenate(parts, dtype=np.float32)

    def _gather(self, mode: str, states: Floats) -> None:
        totals = self.totals
        if mode == "all":
            self.rows.append(states)
        elif mode == "cls":
            totals.setdefault(mode, states[0].copy())
        elif mode == "lasttoken":
            totals[mode] = states[-1].copy()
        elif mode == "max":
            totals[mode] = np.maximum(states.max(axis=0), totals.get(mode, -np.inf))
        else:
            if mode == "weightedmean":
                states = states * (self.first_wanted + 1 + np.arange(len(states)))[:, None]
            totals[mode] = states.sum(axis=0, dtype=np.float64) + totals.get(mode, 0)
