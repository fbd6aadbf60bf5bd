"""One model's streams as the server has them: with a limit on the queue, health and metrics."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager

from plancha.engine.engine import Engine
from plancha.engine.fairness import is_within_share
from plancha.engine.thread import Step
from plancha.kv.sequence import Client
from plancha.server.config import ServerConfig
from plancha.server.errors import UnavailableError
from plancha.server.metrics import Metrics
from plancha.server.request_record import current
from plancha.text.choice import Choice, Delta
from plancha.text.streams import Streams


class Runner(Streams):
    def __init__(self, engine: Engine, options: ServerConfig) -> None:
        super().__init__(engine)
        self.is_draining = False
        self.admitted = 0  # sequences, from their arrival until their last byte is sent
        self._places = Counter[Client]()  # the same, by client
        self._options = options
        self.metrics = Metrics(engine, options, self._readers)

    @property
    def trouble(self) -> str | None:
        """Why no new request should come here, if there is a reason."""
        started = self._outputs.thread.step_started
        if started is not None and time.monotonic() - started > self._options.stall_timeout:
            return "the engine has stalled"
        failure = self._failure or self._engine.failure()
        return failure or ("the server is shutting down" if self.is_draining else None)

    @contextmanager
    def room_for(self, sequences: int) -> Iterator[None]:
        """Hold places in the queue, or refuse. A key gets its share even if others fill it."""
        if trouble := self.trouble:
            raise UnavailableError(trouble)
        client, limit = current().account.client, self._options.max_num_queued_reqs
        if self.admitted + sequences > limit and not is_within_share(
            client, self._places[client] + sequences - 1, limit, +self._places
        ):
            self.metrics.observe_rejection()
            raise UnavailableError(
                f"the queue is full: it has {self.admitted} sequences, "
                f"this request has {sequences}, and the limit is {limit}"
            )
        self.admitted += sequences
        self._places[client] += sequences
        try:
            yield
        finally:
            self.admitted -= sequences
            self._places[client] -= sequences

    @contextmanager
    def admit(self, choices: Sequence[Choice], places: int) -> Iterator[None]:
        """Hold places for the current request's choices, charge its key, and note how they went."""
        record, queued = current(), time.monotonic()
        with self.room_for(places), record.account.charge(record.usage, choices):
            try:
                yield
            finally:
                record.phases = self.metrics.requests.phases(choices, queued)
                record.sequences = len(choices)
                record.preemptions = sum(each.request.preemptions for each in choices)
                record.ran_out = any(each.request.finish_reason == "length" for each in choices)

    def stream(self, choices: Sequence[Choice]) -> AsyncGenerator[Delta, None]:
        client = current().account.client
        for choice in choices:
            choice.request.client = client
        return super().stream(choices)

    async def reset_prefix_cache(self) -> bool:
        """Returns False, having done nothing, while any sequence holds pages."""
        if self._failure:
            raise UnavailableError(self._failure)
        forget = self._engine.cache.pool.forget
        return await asyncio.wrap_future(self._outputs.thread.call(forget))

    def on_step(self, step: Step, deltas: list[Delta]) -> None:
        self.metrics.observe_step(step, deltas)

    def on_abort(self, choice: Choice) -> None:
        self.metrics.observe_end(choice, "abort")
