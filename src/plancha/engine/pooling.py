"""A request for a prompt's embedding."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plancha.backends.batch import LogitsRequest, Sample
from plancha.engine.request import Output, Request


@dataclass(eq=False, kw_only=True)
class PoolingRequest(Request):
    """It sums the final hidden states from a position on, in order, so chunking changes no bit."""

    first_pooled: int
    pooled: int = 0
    total: NDArray[np.float64] | None = None

    @property
    def first_wanted(self) -> int:
        return self.first_pooled + self.pooled

    def logits_requests(self, end: int, first_row: int) -> list[LogitsRequest]:
        positions = range(max(self.first_wanted, self.computed), end)
        return [LogitsRequest(first_row + at - self.computed, hidden=True) for at in positions]

    def accept(self, position: int, sample: Sample) -> Output | None:
        state = np.asarray(sample.hidden, np.float64)
        self.total = state if self.total is None else self.total + state
        self.pooled += 1
        if self.first_wanted < len(self.tokens):
            return None
        self.finish_reason = "stop" if np.isfinite(self.total).all() else "error"
        return self.output(None)

    def embedding(
        self, dimensions: int | None = None, *, normalise: bool = True
    ) -> NDArray[np.float32]:
        vector = np.asarray(self.total)[:dimensions]
        divisor = (np.linalg.norm(vector) or 1) if normalise else self.pooled
        return np.asarray(vector / divisor, np.float32)
