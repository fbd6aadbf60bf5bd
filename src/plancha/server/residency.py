"""Which models are in memory: loading them on demand, and unloading others to stay in a budget."""

import asyncio
import gc
import logging
import math
import time
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from plancha.backends.choice import release_memory
from plancha.backends.sizing import OVERHEAD_BYTES
from plancha.errors import ModelError, PlanchaError
from plancha.progress import format_bytes
from plancha.runtime import Runtime
from plancha.server.errors import UnavailableError
from plancha.server.offers import Offer
from plancha.server.service import Service
from plancha.text.generator import Generator

logger = logging.getLogger(__name__)

# Of the budget that a model found on disk leaves, the share that is offered for its KV cache.
_KV_SHARE = 0.25
_LINGERING_SECONDS = (0, 0.01, 0.1, 0.5)


@dataclass(eq=False)
class Slot:
    """An offer, and whether it is loaded."""

    offer: Offer
    is_pinned: bool  # so that it is unloaded only to make room
    service: Service | None = None
    kv_share: int | None = None
    size: int = 0  # in the budget, while it is loaded
    users: int = 0
    loads: int = 0
    last_used: float = 0.0
    keep_alive: float = math.inf
    is_leaving: bool = False  # so that new requests wait, and those that run can end
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    expiry: asyncio.TimerHandle | None = None

    @property
    def expires(self) -> float:
        """By time.time."""
        return (time.time() if self.users else self.last_used) + self.keep_alive


class Residency:
    """It belongs to the event loop. Models come and go one at a time, in the order asked for."""

    def __init__(
        self, runtime: Runtime, budget: int | None, serve: Callable[[Generator, Offer], Service]
    ) -> None:
        self.budget = budget
        self.overhead = OVERHEAD_BYTES  # and whatever else is never unloaded
        self.loaded: list[Slot] = []
        self.waiting = 0  # requests, for their models
        self.refusal: str | None = None
        self._runtime = runtime
        self._serve = serve
        self._changing = asyncio.Lock()
        self._released = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def used(self) -> int:
        return self.overhead + sum(slot.size for slot in self.loaded)

    def preload(self, slots: list[Slot]) -> None:
        """Before the loop runs. The KV caches share half of what all the weights leave."""
        if self.budget:
            surveys = [slot.offer.survey for slot in slots]
            spare = self.budget - self.overhead - sum(each.fixed_bytes for each in surveys)
            caches = sum(each.context_kv_bytes > 0 for each in surveys)
            for slot in slots:
                slot.kv_share = spare // max(1, 2 * caches)
        for slot in slots:
            if self._has_room(self._size(slot)[0]):
                self.admit(slot, self._load(slot))
            else:
                logger.warning(
                    "%s does not fit beside the others, so they take turns", slot.offer.name
                )

    def admit(self, slot: Slot, service: Service) -> None:
        slot.service, slot.size, slot.last_used = service, self._size(slot)[0], time.time()
        slot.loads += 1
        self.loaded.append(slot)

    async def hold(self, slot: Slot) -> Service:
        """It stays loaded until `release`."""
        if slot.service and not slot.is_leaving:
            slot.users += 1
            return slot.service
        if self.refusal:
            raise UnavailableError(self.refusal)
        if self.waiting >= (limit := slot.offer.options.max_num_queued_reqs):
            raise UnavailableError(f"the queue is full: {limit} requests are waiting for models")
        if not slot.waiters:
            self._spawn(self._bring(slot))
        slot.waiters.append(waiter := asyncio.get_running_loop().create_future())
        self.waiting += 1
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and not waiter.exception():  # it had just been let in
                self.release(slot)
            raise
        finally:
            self.waiting -= 1
        assert slot.service
        return slot.service

    def release(self, slot: Slot) -> None:
        slot.users, slot.last_used = slot.users - 1, time.time()
        if not slot.users:
            self._released.set()
            self.expire(slot)

    def expire(self, slot: Slot) -> None:
        """Unload it once it has been idle for its `keep_alive`."""
        if slot.expiry:
            slot.expiry.cancel()
        if slot.keep_alive < math.inf:
            slot.expiry = asyncio.get_running_loop().call_later(
                slot.keep_alive, lambda: self._spawn(self._unload_if_idle(slot, slot.last_used))
            )

    def start(self) -> None:
        for slot in self.loaded:
            assert slot.service
            slot.service.runner.start()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for slot in self.loaded:
            assert slot.service
            slot.service.runner.stop()

    async def _bring(self, slot: Slot) -> None:
        """All who wait are let in together, before any other model can take its place."""
        failure = None
        async with self._changing:
            try:
                if not slot.service and not all(each.done() for each in slot.waiters):
                    size, _ = await asyncio.to_thread(self._size, slot)
                    await self._make_room(size)
                    service = await asyncio.to_thread(self._load, slot)
                    service.runner.start()
                    service.runner.is_draining = bool(self.refusal)
                    self.admit(slot, service)
                    self.expire(slot)
            except Exception as error:
                is_expected = isinstance(error, PlanchaError)
                logger.error("Cannot load %s: %s", slot.offer.name, error, exc_info=not is_expected)
                # The client knows it by its name, and has no business with its path.
                failure = str(error).replace(slot.offer.source, slot.offer.name)
            waiters, slot.waiters = [each for each in slot.waiters if not each.done()], []
            for waiter in waiters:
                if failure is None:
                    slot.users += 1
                    waiter.set_result(None)
                else:
                    waiter.set_exception(PlanchaError(f"cannot load the model: {failure}"))

    async def _make_room(self, size: int) -> None:
        try:
            while not self._has_room(size):
                oldest = min(
                    self.loaded, key=lambda x: (x.users > 0, not x.is_leaving, x.last_used)
                )
                if oldest.users:
                    oldest.is_leaving = True
                    self._released.clear()
                    await self._released.wait()
                else:
                    await self._unload(oldest)
        finally:
            for slot in self.loaded:
                slot.is_leaving = False

    async def _unload_if_idle(self, slot: Slot, since: float) -> None:
        async with self._changing:
            if slot.service and not slot.users and slot.last_used == since:
                await self._unload(slot)

    async def _unload(self, slot: Slot) -> None:
        assert slot.service
        services, slot.service, slot.is_leaving = [slot.service], None, False
        self.loaded.remove(slot)

        def close() -> None:
            services[0].runner.stop()
            backend = weakref.ref(services[0].generator.engine.backend)
            self._runtime.unload(services.pop().generator)
            gc.unfreeze()  # or a model that was loaded at start-up would never be collected
            # A request that has just ended, or whose client has left, may hold it a little longer.
            for pause in _LINGERING_SECONDS:
                time.sleep(pause)
                release_memory()
                if not backend():
                    return
            logger.warning("%s is still held, so its memory is freed late", slot.offer.name)

        await asyncio.to_thread(close)
        logger.info("Unloaded %s", slot.offer.name)

    def _has_room(self, size: int) -> bool:
        return not self.budget or self.used + size <= self.budget

    def _size(self, slot: Slot) -> tuple[int, int | None]:
        """Its bytes and its KV cache's. They do not depend on what else is loaded, and so nor does
        its context's length.
        """
        if not self.budget:
            return 0, None
        found, room = slot.offer.survey, self.budget - self.overhead
        share = (
            int((room - found.fixed_bytes) * _KV_SHARE) if slot.kv_share is None else slot.kv_share
        )
        asked = found.context_kv_bytes and slot.offer.config.cache.kv_cache_memory_bytes
        kv_bytes = asked or found.kv_bytes(share)
        if (size := found.total_bytes(kv_bytes)) > room:
            raise ModelError(
                f"{slot.offer.name} needs {format_bytes(self.overhead + size)}, "
                f"and the memory budget is {format_bytes(self.budget)}"
            )
        return size, kv_bytes

    def _load(self, slot: Slot) -> Service:
        if self.budget:
            logger.info("Loading %s", slot.offer.name)
        generator = slot.offer.load(self._runtime, self._size(slot)[1])
        try:
            return self._serve(generator, slot.offer)
        except BaseException:
            self._runtime.unload(generator)
            raise

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
