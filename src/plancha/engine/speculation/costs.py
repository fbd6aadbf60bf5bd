"""What a step costs on this machine."""

import time
from dataclasses import dataclass

from plancha.backends.batch import Backend, Batch, Chunk, LogitsRequest, Sampling, tables_of

# In a step of so many, no arithmetic hides any longer behind the wait for the weights.
_CROWD = 8


@dataclass(frozen=True)
class StepCosts:
    """In seconds."""

    first_row: float
    further_row: float
    row_per_key: float  # what each token of its context adds to a row
    crowded_row: float = 0.0

    def row(self, context: int, rows: int = 1) -> float:
        """One more, in a step that already has `rows`."""
        own = max(self.further_row, self.crowded_row) if rows >= _CROWD else self.further_row
        return own + self.row_per_key * context

    @classmethod
    def measure(cls, backend: Backend, max_tokens: int, context: int) -> "StepCosts":
        """It overwrites pages, so it must come before any request."""
        groups = len(backend.windows)

        def seconds(rows: int, start: int) -> float:
            tables = tables_of([0] * ((start + rows) // backend.page_tokens + 1), groups)
            batch = Batch(
                [Chunk([0] * rows, start, tables)],
                [LogitsRequest(i, Sampling()) for i in range(rows)],
            )
            times = []
            for _ in range(3):
                started = time.perf_counter()
                backend.run(batch)
                times.append(time.perf_counter() - started)
            return min(times)

        rows = min(12, max_tokens, context)
        far = min(2048, context - rows)
        one, many, deep = seconds(1, 0), seconds(rows, 0), seconds(rows, far)
        crowd = min(3 * rows, max_tokens, context)
        return cls(
            one,
            max(0, many - one) / max(1, rows - 1),
            max(0, deep - many) / rows / max(1, far),
            (seconds(crowd, 0) - many) / max(1, crowd - rows),
        )
