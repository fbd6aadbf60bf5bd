"""Taking all of a model's windows through its tower, in turn, and on to its decoder, together."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from plancha.backends.batch import Memory
from plancha.engine.hearing import Hearing
from plancha.weights.formats import Floats


class Listener:
    """It belongs to the event loop. Its one thread orders the writes to a memory that is reused."""

    def __init__(self, hearing: Hearing) -> None:
        self.hearing = hearing
        self._free = hearing.memories.copy()  # the last used is the next, so few take real memory
        self._seats = asyncio.Semaphore(len(self._free))
        self._thread = ThreadPoolExecutor(1, "tower")
        self._queued = 0
        self._wave: list[asyncio.Future[None]] = []

    @asynccontextmanager
    async def memory(self) -> AsyncIterator[Memory]:
        async with self._seats:
            memory = self._free.pop()
            try:
                yield memory
            finally:
                self._free.append(memory)

    async def hear(self, samples: Floats, memory: Memory) -> Floats:
        self._queued += 1
        try:
            return await asyncio.wrap_future(
                self._thread.submit(self.hearing.hear, samples, memory)
            )
        finally:
            self._queued -= 1
            asyncio.get_running_loop().call_soon(self._release_wave)

    async def gather(self) -> None:
        """While the tower has more to do, wait for others, as a step reads every weight."""
        self._wave.append(waiter := asyncio.get_running_loop().create_future())
        self._release_wave()
        await waiter

    def _release_wave(self) -> None:
        if not self._queued or 2 * len(self._wave) >= len(self.hearing.memories):
            while self._wave:
                if not (waiter := self._wave.pop(0)).done():
                    waiter.set_result(None)
