"""One model's streams as the server has them: with a limit on the queue, health and metrics."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from plancha.engine.engine import Engine
from plancha.engine.thread import Step
from plancha.server.config import ServerConfig
from plancha.server.errors import UnavailableError
from plancha.server.metrics import Metrics
from plancha.text.choice import Choice, Delta
from plancha.text.streams import Streams


class Runner(Streams):
    def __init__(self, engine: Engine, options: ServerConfig) -> None:
        super().__init__(engine)
        self.is_draining = False
        self.admitted = 0  # sequences, from their arrival until their last byte is sent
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
        """Hold places in the queue, or refuse."""
        if trouble := self.trouble:
            raise UnavailableError(trouble)
        if self.admitted + sequences > (limit := self._options.max_num_queued_reqs):
            self.metrics.observe_rejection()
            raise UnavailableError(
                f"the queue is full: it has {self.admitted} sequences, "
                f"this request has {sequences}, and the limit is {limit}"
            )
        self.admitted += sequences
        try:
            yield
        finally:
            self.admitted -= sequences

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
