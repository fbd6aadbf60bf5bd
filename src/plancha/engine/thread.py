"""Stepping an engine on a thread of its own.

Its client turns one step's outputs into text while the kernels run the next.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from plancha.engine.engine import Engine
from plancha.engine.request import Output

T = TypeVar("T")

# The engine rests when its client is this many steps behind, so that outputs do not pile up.
_MAX_LEAD = 16


class Step(NamedTuple):
    outputs: list[Output]
    tokens: int  # that it computed
    ended: float  # by time.monotonic
    is_last: bool  # whether the engine then had nothing to do


class EngineThread:
    """`report` is called on that thread, with each step, or with the error that has stopped it."""

    def __init__(self, engine: Engine, report: Callable[[Step | Exception], object]) -> None:
        self.engine = engine
        self.step_started: float | None = None
        self._report = report
        self._lead = 0
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], T]) -> Future[T]:
        """Run it between two steps."""
        result = Future[T]()
        result.set_running_or_notify_cancel()
        self._commands.put(lambda: result.set_result(function()))
        return result

    def acknowledge(self) -> None:
        """The client has dealt with a step."""
        self._commands.put(self._catch_up)

    def stop(self, seconds: float | None = None) -> None:
        """Wait for the calls that were made, and for the step that is under way."""
        self._commands.put(None)
        self._thread.join(seconds)

    def _catch_up(self) -> None:
        self._lead -= 1

    def _run(self) -> None:
        try:
            while True:
                if self.engine.has_work and self._lead < _MAX_LEAD and self._commands.empty():
                    self._step()
                elif command := self._commands.get():
                    command()
                else:
                    return
        except Exception as error:
            self._report(error)

    def _step(self) -> None:
        engine, self.step_started = self.engine, time.monotonic()
        try:
            outputs = engine.step()
        finally:
            self.step_started = None
        self._lead += 1
        self._report(Step(outputs, engine.step_tokens, time.monotonic(), not engine.has_work))
