"""The engine's client on the event loop, which hands each request its deltas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager

from plancha.engine.thread import Step
from plancha.errors import PlanchaError, first_line
from plancha.server.config import ServerConfig
from plancha.server.errors import UnavailableError
from plancha.server.metrics import Metrics
from plancha.text.choice import Choice, Delta
from plancha.text.generator import Generator
from plancha.text.output_processor import OutputProcessor

logger = logging.getLogger(__name__)

# A stalled step must not keep the process from exiting.
_STOP_SECONDS = 10
_BACKLOG_TURN = 64


class Runner:
    """The engine never waits for a reader: each request's deltas pile up in its own queue."""

    def __init__(self, generator: Generator, options: ServerConfig) -> None:
        self.is_draining = False
        self.admitted = 0  # sequences, from their arrival until their last byte is sent
        self._generator = generator
        self._options = options
        self._failure: str | None = None
        self._readers: dict[Choice, asyncio.Queue[Delta | None]] = {}  # of unfinished choices
        self.metrics = Metrics(generator.engine, options, self._readers)

    @property
    def unfinished(self) -> int:
        return len(self._readers)

    @property
    def trouble(self) -> str | None:
        """Why no new request should come here, if there is a reason."""
        started = self._outputs.thread.step_started
        if started is not None and time.monotonic() - started > self._options.stall_timeout:
            return "the engine has stalled"
        failure = self._failure or self._generator.engine.failure()
        return failure or ("the server is shutting down" if self.is_draining else None)

    def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._outputs = OutputProcessor(
            self._generator.engine, lambda step: loop.call_soon_threadsafe(self._receive, step)
        )

    def stop(self) -> None:
        self._outputs.thread.stop(_STOP_SECONDS)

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

    def abort(self, choices: Sequence[Choice]) -> None:
        """End the choices that are unfinished, and tell their reader."""
        if queues := {each: queue for each in choices if (queue := self._readers.pop(each, None))}:
            for choice in self._outputs.abort(queues):
                self.metrics.observe_end(choice, "abort")
        for choice, queue in queues.items():
            queue.put_nowait(Delta(choice, "", None, 0, None, "abort", None))

    async def reset_prefix_cache(self) -> bool:
        """Returns False, having done nothing, while any sequence holds pages."""
        if self._failure:
            raise UnavailableError(self._failure)
        forget = self._generator.engine.cache.pool.forget
        return await asyncio.wrap_future(self._outputs.thread.call(forget))

    def fail(self, reason: str) -> None:
        """End every request, present and future, with an error."""
        self._failure = reason
        for queue in self._readers.values():
            queue.put_nowait(None)

    async def stream(self, choices: Sequence[Choice]) -> AsyncGenerator[Delta, None]:
        """Generate the choices. Closing or cancelling this aborts those that are unfinished."""
        if self._failure:
            raise PlanchaError(self._failure)
        queue: asyncio.Queue[Delta | None] = asyncio.Queue()
        self._readers |= dict.fromkeys(choices, queue)
        self._outputs.add(choices)
        unread = len(choices)
        try:
            while unread:
                if (delta := await queue.get()) is None:
                    raise PlanchaError(self._failure)
                delta.raise_if_failed()
                unread -= delta.finish_reason is not None
                yield delta
                # Nothing else awaits while a backlog is worked off, so others must be let in.
                if queue.qsize() % _BACKLOG_TURN == _BACKLOG_TURN - 1:
                    await asyncio.sleep(0)
        finally:
            self.abort(choices)

    def _receive(self, step: Step | Exception) -> None:
        if isinstance(step, Exception):
            logger.error("The engine has stopped", exc_info=step)
            self.fail(f"the engine has stopped: {first_line(step)}")
            return
        deltas = self._outputs.process(step)
        self.metrics.observe_step(step, deltas)
        for delta in deltas:
            if queue := self._readers.get(delta.choice):
                queue.put_nowait(delta)
                if delta.finish_reason:
                    del self._readers[delta.choice]
