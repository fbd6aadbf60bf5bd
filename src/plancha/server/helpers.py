"""Running what may take a while, such as a tokenizer, without holding up streams and probes."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from plancha import machine
from plancha.cooperation import on_checkpoint
from plancha.server.request_record import current

T = TypeVar("T")

_MAX_JOBS = 64  # that have begun
_TURN_SECONDS = 0.01
# A job that gives way may hold a lock for which those with the turns are waiting. So after this
# long, it goes on without a turn.
_PATIENCE_SECONDS = 0.25


class Helpers:
    """Jobs take turns at their checkpoints, and end at the first after their caller has gone."""

    def __init__(self, is_engine_busy: Callable[[], bool]) -> None:
        self._is_engine_busy = is_engine_busy
        self._threads = ThreadPoolExecutor(_MAX_JOBS, "helper")
        # Sized by the CPU quota, as running over it would get the kernels throttled too.
        self._turns = threading.Semaphore(max(2, machine.usable_threads() // 2))

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        is_unwanted = threading.Event()
        try:
            async with current().account.helpers:
                job = self._threads.submit(
                    copy_context().run, self._job, is_unwanted, work, arguments
                )
                return await asyncio.wrap_future(job)
        finally:
            is_unwanted.set()

    def _job(self, is_unwanted: threading.Event, work: Callable[..., T], arguments: Any) -> T:
        has_turn, began = self._turns.acquire(), time.thread_time()

        def give_way() -> None:
            nonlocal has_turn, began
            if (seconds := time.thread_time() - began) > _TURN_SECONDS:
                if has_turn:
                    self._turns.release()
                # Resting for as long as it has worked leaves the streams most of their speed.
                is_unwanted.wait(seconds if self._is_engine_busy() else 0.001)
                has_turn = self._turns.acquire(timeout=_PATIENCE_SECONDS)
                began = time.thread_time()
            if is_unwanted.is_set():
                raise CancelledError

        on_checkpoint.set(give_way)
        try:
            give_way()
            return work(*arguments)
        finally:
            if has_turn:
                self._turns.release()
