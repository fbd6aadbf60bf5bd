"""A back end whose work is done by Ray actors."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray

from plancha.backends.batch import Batch, LowRank, Sample
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.errors import ModelError, PlanchaError, first_line

_PING_SECONDS = 0.5


def collect(references: list[Any]) -> list[Any]:
    try:
        results: list[Any] = ray.get(references)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, ModelError):
            raise ModelError(str(cause)) from None
        raise PlanchaError(f"a worker was lost: {first_line(cause or error)}") from None
    return results


def dismiss(workers: list[Any]) -> None:
    if ray.is_initialized():  # or killing would start it again
        for worker in workers:
            ray.kill(worker)


class ClusterBackend:
    page_tokens = PAGE_TOKENS
    state_pages = 0

    def __init__(self, stages: list[list[Any]], pages: int, whole: CpuPlan) -> None:
        self.pages = pages
        self.windows = whole.kv.windows
        self.layers = whole.layers
        self.stages = stages
        self.depth = len(stages)
        self._failure: str | None = None
        self._pings, self._next_ping = self._ping(), 0.0

    def prepare_adapter(self, updates: Sequence[LowRank | None]) -> object:
        names = (layer.name for layer in self.layers)
        return ray.put({name: each for name, each in zip(names, updates, strict=True) if each})

    def run(self, batch: Batch) -> list[Sample]:
        return self.submit(batch)()

    def submit(self, batch: Batch) -> Callable[[], list[Sample]]:
        """A stage's activations go straight to the next, rank to rank."""
        outputs: list[Any] = [None] * len(self.stages[0])
        started: list[Any] = []
        for stage in self.stages:
            own = batch if stage is self.stages[-1] else replace(batch, logits_requests=())
            outputs = [each.run.remote(own, x) for each, x in zip(stage, outputs, strict=True)]
            started = outputs + started
        return partial(_first, started)

    def failure(self) -> str | None:
        """Whether a worker was lost, even while nothing ran. Ask often: it never waits."""
        if self._failure or time.monotonic() < self._next_ping:
            return self._failure
        self._next_ping = time.monotonic() + _PING_SECONDS
        answered, self._pings = ray.wait(self._pings, num_returns=len(self._pings), timeout=0)
        try:
            collect(answered)
        except PlanchaError as error:
            self._failure = str(error)
        self._pings = self._pings or self._ping()
        return self._failure

    def _ping(self) -> list[Any]:
        return [worker.ping.remote() for stage in self.stages for worker in stage]


def _first(references: list[Any]) -> Any:
    return collect(references)[0]
