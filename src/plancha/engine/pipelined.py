"""The step loop for a model in stages, which has a batch in each of them at once."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, cast

from plancha.backends.batch import Batch, Sample
from plancha.engine.engine import Asker, Engine
from plancha.engine.request import Event, Request


class Pipeline(Protocol):
    def submit(self, batch: Batch) -> Callable[[], list[Sample]]:
        """Start a batch, and return a way to wait for it. Every stage takes them in order."""


@dataclass
class _Flight:
    results: Callable[[], list[Sample]]
    askers: list[Asker]
    preemptions: dict[Request, int]
    tokens: int
    started: float


class PipelinedEngine(Engine):
    """As batches keep their order, a page counts as written once its batch is on its way.

    So a prompt's chunks follow each other through the stages, and pages can change hands at any
    time. Only a sequence that waits for its next token has to sit out.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._flights: deque[_Flight] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._flights) or super().has_work

    def step(self, *, is_watched: bool = False) -> list[Event]:
        scheduler, depth = self.scheduler, len(cast(Any, self.backend).stages)
        while len(self._flights) < depth and self._launch(depth, is_watched):
            pass
        if not self._flights:
            self.step_tokens = 0
            return []
        flight, events = self._flights.popleft(), []
        results = flight.results()
        self.step_tokens = flight.tokens
        self._timed(time.monotonic() - flight.started)
        running = set(scheduler.running)
        for (request, position, _), sample in zip(flight.askers, results, strict=True):
            is_wanted = request in running and request.preemptions == flight.preemptions[request]
            if (
                is_wanted
                and not request.finish_reason
                and (event := request.accept(position, sample))
            ):
                events.append(event)
        return self._finish(events)

    def _launch(self, depth: int, is_watched: bool) -> bool:
        scheduler = self.scheduler
        present = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_sequences)
        decoding = sum(each.generated > 0 for each in scheduler.running)
        plan = scheduler.schedule(self._begin(decoding or is_watched), most=-(-present // depth))
        if not plan.ends:
            return False
        batch, askers = self._assemble(plan, {}, started := time.monotonic())
        results = cast(Pipeline, self.backend).submit(batch)
        preemptions = {request: request.preemptions for request in plan.ends}
        self._flights.append(_Flight(results, askers, preemptions, self.step_tokens, started))
        scheduler.complete(plan)
        return True
