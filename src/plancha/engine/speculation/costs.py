"""What a step costs on this machine."""

import math
import time
from dataclasses import astuple, dataclass

from plancha.backends.batch import (
    Backend,
    Batch,
    Chunk,
    LogitsRequest,
    Sampling,
    state_of,
    tables_of,
)

_MEMORY = 0.99  # of each step, for what is known of guesses' rows
_PRIOR_ROWS = 8  # that the first estimate counts as
_FEW = 4  # requests, beside which rows still hide behind the reading of the weights
_FRESH_STEPS = 16  # for which a step without guesses is a fair comparison


class GuessCosts:
    """What checking a guess adds to a step. It is learned while serving, so start-up takes no time.

    `rows` is the number of requests in a step.
    """

    def __init__(self) -> None:
        self._plain: dict[int, float] = {}  # the seconds of a step without guesses
        self._last_plain = 0, 0  # its rows, and the steps since
        # For steps of about the same size: guesses, and the plain steps' worth that they took.
        self._seen: dict[int, tuple[float, float]] = {}
        self.token_seconds = math.inf  # of a prompt's token
        self.measured_row_seconds = math.inf  # in a step of a few rows

    def step_seconds(self, rows: int) -> float | None:
        return self._plain.get(rows)

    def row_share(self, rows: int) -> float:
        """Of a step without guesses. It starts as if reading the weights cost two rows."""
        seconds = min(self.token_seconds, self.measured_row_seconds if rows <= _FEW else math.inf)
        prior = min(1 / (rows + 2), seconds / self._plain[rows])
        guesses, excess = self._seen.get(rows.bit_length(), (0, 0))
        return max(0, excess + _PRIOR_ROWS * prior) / (guesses + _PRIOR_ROWS)

    def observe(self, rows: int, guesses: int, seconds: float) -> None:
        usual = self._plain.setdefault(rows, seconds)
        last_rows, age = self._last_plain if guesses else (rows, -1)
        self._last_plain = last_rows, age + 1
        seen, excess = self._seen.get(rows.bit_length(), (0, 0))
        # Each `min` is for a step that was held up.
        if guesses and last_rows == rows and age < _FRESH_STEPS:
            seen, excess = seen + guesses, excess + min(seconds / usual - 1, guesses / rows)
        else:
            seconds /= 1 + guesses * self.row_share(rows)
            self._plain[rows] = min(0.7 * usual + 0.3 * min(seconds, 1.5 * usual), 1.5 * seconds)
        self._seen[rows.bit_length()] = seen * _MEMORY, excess * _MEMORY


@dataclass(frozen=True)
class StepCosts:
    """A draft model's, in seconds."""

    first_row: float
    further_row: float
    row_per_key: float  # what each token of its context adds to a row

    def row(self, context: int) -> float:
        return self.further_row + self.row_per_key * context

    def corrected(self, rows: int, context: int, seconds: float) -> "StepCosts":
        """After a step that took so long. A machine's speed changes with its other work."""
        expected = self.first_row - self.further_row + rows * self.row(context)
        # The `min` is for a step that was held up.
        factor = 0.8 + 0.2 * min(seconds / expected, 1.5) if expected > 0 else 1
        return StepCosts(*(factor * each for each in astuple(self)))

    @classmethod
    def measure(cls, backend: Backend, max_tokens: int, context: int) -> "StepCosts":
        """It overwrites pages, so it must come before any request."""
        groups = len(backend.windows)

        def seconds(rows: int, start: int) -> float:
            tables = tables_of([0] * ((start + rows) // backend.page_tokens + 1), groups)
            batch = Batch(
                [Chunk([0] * rows, start, tables, state=state_of(backend))],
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
        one, many = seconds(1, 0), seconds(rows, 0)
        deep = seconds(rows, far) if far else many
        return cls(
            one,
            max(0, many - one) / max(1, rows - 1),
            max(0, deep - many) / rows / max(1, far),
        )


class ModelCosts:
    """The base of the drafters that run a model."""

    costs: StepCosts
