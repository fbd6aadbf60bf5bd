import asyncio
import threading
import time

from plancha.cooperation import checkpoint
from plancha.server.helpers import Helpers


def test_a_job_that_gives_way_while_holding_a_lock_still_finishes():
    helpers, lock = Helpers(lambda: True), threading.Lock()

    def job():
        if is_held := lock.acquire(timeout=20):
            started = time.thread_time()
            while time.thread_time() < started + 0.02:
                pass
            checkpoint()
            lock.release()
        return is_held

    async def crowd():
        return await asyncio.gather(*(helpers.run(job) for _ in range(6)))

    assert asyncio.run(crowd()) == [True] * 6
