"""Running the app: reloading on SIGHUP, handing over, and letting requests finish at the end."""

import asyncio
import contextlib
import logging
import math
import os
import signal
import socket
import time
from importlib import metadata
from types import FrameType

import uvicorn

from plancha.errors import PlanchaError
from plancha.server.certificate import Certificate
from plancha.server.handover import Handover
from plancha.server.hangups import Hangups
from plancha.server.logs import log_event
from plancha.server.models import Models

# Of uvicorn's, which come ten a second.
_WATCHDOG_TICKS = 10
# A connection that was accepted is not counted until its TLS handshake is over.
_HANDSHAKE_SECONDS = 1


def notify_systemd(state: str) -> None:
    if not (path := os.environ.get("NOTIFY_SOCKET")):
        return
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
        link.setblocking(False)
        link.sendto(state.encode(), "\0" + path[1:] if path.startswith("@") else path)


class DrainingServer(uvicorn.Server):
    """On SIGTERM it keeps listening, so that probes see it drain. Ctrl-C does not wait.

    But if another process holds its sockets, it retires: it leaves new connections to that one,
    answers those that it has, and closes each after its next reply.
    """

    def __init__(
        self,
        config: uvicorn.Config,
        models: Models,
        hangups: Hangups,
        certificate: Certificate | None,
        handover: Handover | None,
        *,
        is_activated: bool,
    ) -> None:
        super().__init__(config)
        self._models = models
        self._hangups = hangups
        self._certificate = certificate
        self._handover = handover
        self._is_activated = is_activated  # by systemd, which keeps the sockets for the next
        self._deadline = math.inf
        self._retired: float | None = None
        self._is_ending = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._certificate and self.config.ssl:
            self.config.ssl.sni_callback = self._certificate.choose
        if self._handover:
            await self._handover.inherit(self._models.responses)
        await super().startup(sockets)
        if self.started:
            if self._handover:
                self._handover.take_over(sockets or [], lambda: self._retire("handover"))
            notify_systemd("READY=1")
            log_event("start", pid=os.getpid(), version=metadata.version("plancha"))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self._handover:
            await self._handover.close()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        is_patient = sig == signal.SIGTERM and self._deadline == math.inf
        self._deadline = time.monotonic() + self._models.options.shutdown_timeout * is_patient
        if not (is_patient and (self._is_activated or self._retired)):
            self._models.drain()
        notify_systemd("STOPPING=1")

    async def on_tick(self, counter: int) -> bool:
        if counter % _WATCHDOG_TICKS == 0 and not self._models.trouble:
            notify_systemd("WATCHDOG=1")
        if self._hangups.is_pending:
            self._hangups.is_pending = False
            self._reload()
        if self._deadline < math.inf:
            (self._retire if self._is_activated else self._begin_to_end)("signal")
        if not self._is_ending or (self._is_busy and time.monotonic() < self._deadline):
            return await super().on_tick(counter)
        unfinished = self._models.admitted
        level = logging.WARNING if unfinished else logging.INFO
        log_event("stop", level, pid=os.getpid(), unfinished_sequences=unfinished)
        self._models.drain()
        self._models.fail()
        return True

    @property
    def _is_busy(self) -> bool:
        if not self._retired:
            return self._models.admitted > 0
        is_recent = time.monotonic() < self._retired + _HANDSHAKE_SECONDS
        return is_recent or bool(self.server_state.connections)

    def _reload(self) -> None:
        notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        accounts = self._models.accounts if self._models.options.keys_file else None
        for what, part in {"keys": accounts, "certificate": self._certificate}.items():
            try:
                if part:
                    part.reload()
                log_event("reload", what=what, outcome="ok" if part else "none")
            except PlanchaError as error:
                log_event("reload", logging.ERROR, what=what, outcome="kept", reason=str(error))
        notify_systemd("STOPPING=1" if self._is_ending else "READY=1")

    def _begin_to_end(self, cause: str) -> None:
        if not self._is_ending:
            self._is_ending = True
            log_event("drain", pid=os.getpid(), cause=cause, sequences=self._models.admitted)

    def _retire(self, cause: str) -> None:
        if self._retired:
            return
        self._retired, loop = time.monotonic(), asyncio.get_running_loop()
        for server in self.servers:
            for listener in server.sockets:
                loop.remove_reader(listener.fileno())
            # Closing it now would make asyncio drop the connections that it has just accepted.
            loop.call_later(_HANDSHAKE_SECONDS, server.close)
        for headers in self.config.encoded_headers, self.server_state.default_headers:
            headers.append((b"connection", b"close"))
        self._models.retired.set()
        self._begin_to_end(cause)
