"""Running the app until a signal comes, and then letting its requests finish."""

import contextlib
import logging
import os
import signal
import socket
import time
from types import FrameType

import uvicorn

from plancha.server.models import Models

logger = logging.getLogger(__name__)


# Of uvicorn's, which come ten a second.
_WATCHDOG_TICKS = 10


def notify_systemd(state: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.sendto(state.encode(), "\0" + path[1:] if path.startswith("@") else path)


class DrainingServer(uvicorn.Server):
    """On SIGTERM it keeps listening, so that probes see it drain. Ctrl-C does not wait."""

    def __init__(self, config: uvicorn.Config, models: Models, drain_seconds: float) -> None:
        super().__init__(config)
        self._models = models
        self._drain_seconds = drain_seconds
        self._deadline: float | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            notify_systemd("READY=1")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        is_patient = sig == signal.SIGTERM and self._deadline is None
        self._deadline = time.monotonic() + self._drain_seconds * is_patient
        self._models.drain()
        notify_systemd("STOPPING=1")

    async def on_tick(self, counter: int) -> bool:
        if counter % _WATCHDOG_TICKS == 0 and not self._models.trouble:
            notify_systemd("WATCHDOG=1")
        if self._deadline is None or (self._models.admitted and time.monotonic() < self._deadline):
            return await super().on_tick(counter)
        if self._models.admitted:
            logger.warning("Shutting down with %d sequences unfinished", self._models.admitted)
        self._models.fail()
        return True
