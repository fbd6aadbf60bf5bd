"""An engine's client on an event loop, which hands each request its deltas."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from plancha.engine.engine import Engine
from plancha.engine.pooling import PoolingRequest
from plancha.engine.thread import Step
from plancha.errors import PlanchaError, first_line
from plancha.text.choice import Choice, Delta
from plancha.text.output_processor import OutputProcessor

logger = logging.getLogger(__name__)

# A stalled step must not keep the process from exiting.
_STOP_SECONDS = 10
_BACKLOG_TURN = 64
# Of a call's inputs to pool, the engine has only enough for this many steps at a time. So a query
# does not wait for the thousands of texts that another call is indexing.
_POOLED_STEPS = 2


class Streams:
    """The engine never waits for a reader: each request's deltas pile up in its own queue."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._failure: str | None = None
        self._readers: dict[Choice, asyncio.Queue[Delta | None]] = {}  # of unfinished choices

    @property
    def unfinished(self) -> int:
        return len(self._readers)

    def start(self) -> None:
        loop = asyncio.get_running_loop()

        def report(step: Step | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed, so nobody is reading
                loop.call_soon_threadsafe(self._receive, step)

        self._outputs = OutputProcessor(self._engine, report)

    def stop(self) -> None:
        self._outputs.thread.stop(_STOP_SECONDS)

    def abort(self, choices: Sequence[Choice]) -> None:
        """End the choices that are unfinished, and tell their reader."""
        if queues := {each: queue for each in choices if (queue := self._readers.pop(each, None))}:
            for choice in self._outputs.abort(queues):
                self.on_abort(choice)
        for choice, queue in queues.items():
            queue.put_nowait(Delta(choice, "", None, 0, None, "abort", None))

    def fail(self, reason: str) -> None:
        """End every request, present and future, with an error."""
        self._failure = reason
        for queue in self._readers.values():
            queue.put_nowait(None)

    async def stream(self, choices: Sequence[Choice]) -> AsyncGenerator[Delta, None]:
        """Generate the choices. Closing or cancelling this aborts those that are unfinished."""
        queue: asyncio.Queue[Delta | None] = asyncio.Queue()
        unsent, unread, room = deque(choices), len(choices), float("inf")
        if choices and isinstance(choices[0].request, PoolingRequest):
            room = _POOLED_STEPS * self._engine.config.step_tokens
        try:
            while unread:
                if unsent and queue.empty():
                    room = self._send(unsent, room, queue)
                if (delta := await queue.get()) is None:
                    raise PlanchaError(self._failure)
                delta.raise_if_failed()
                if delta.finish_reason:
                    unread, room = unread - 1, room + delta.choice.request.prompt_length
                yield delta
                # Nothing else awaits while a backlog is worked off, so others must be let in.
                if queue.qsize() % _BACKLOG_TURN == _BACKLOG_TURN - 1:
                    await asyncio.sleep(0)
        finally:
            self.abort(choices)

    def on_step(self, step: Step, deltas: list[Delta]) -> None:
        pass

    def on_abort(self, choice: Choice) -> None:
        pass

    def _send(
        self, unsent: deque[Choice], room: float, queue: asyncio.Queue[Delta | None]
    ) -> float:
        """Returns the tokens that there is still room for."""
        if self._failure:
            raise PlanchaError(self._failure)
        sent = []
        while unsent and room > 0:
            sent.append(unsent.popleft())
            room -= sent[-1].request.prompt_length
        self._readers |= dict.fromkeys(sent, queue)
        self._outputs.add(sent)
        return room

    def _receive(self, step: Step | Exception) -> None:
        if isinstance(step, Exception):
            logger.error("The engine has stopped", exc_info=step)
            self.fail(f"the engine has stopped: {first_line(step)}")
            return
        deltas = self._outputs.process(step)
        self.on_step(step, deltas)
        for delta in deltas:
            if queue := self._readers.get(delta.choice):
                queue.put_nowait(delta)
                if delta.finish_reason:
                    del self._readers[delta.choice]
