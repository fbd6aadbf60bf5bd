"""Giving cached pages to other servers, without waiting for this one's steps."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable

from plancha.address import Address
from plancha.errors import ModelError, first_line
from plancha.kv.page_table import page_hash
from plancha.kv.peer_protocol import (
    GREETING,
    NO_MORE,
    NONCE_BYTES,
    OTHER_IDENTITY,
    Channel,
    Query,
)
from plancha.kv.pool import PagePool

_MAX_CONNECTIONS = 32
_PATIENCE_SECONDS = 5


def listen(address: Address) -> socket.socket:
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot serve peers at {address}: {first_line(error)}") from error


class PeerServer:
    def __init__(
        self,
        listener: socket.socket,
        key: str,
        identity: bytes,
        pool: PagePool,
        memory: Callable[[int], memoryview],
    ) -> None:
        self.address = Address(*listener.getsockname()[:2])
        self._listener = listener
        self._key = key
        self._identity = identity
        self._pool = pool
        self._memory = memory
        self._seats = threading.Semaphore(_MAX_CONNECTIONS)
        self._is_closed = False
        self._thread = threading.Thread(target=self._accept, name="kv-peers", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Transfers that are under way end at their next page."""
        self._is_closed = True
        with contextlib.suppress(OSError):  # Linux needs this to wake `accept`, and macOS refuses
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self._thread.join()

    def _accept(self) -> None:
        while not self._is_closed and self._seats.acquire():
            try:
                link, _ = self._listener.accept()
            except OSError:  # out of descriptors, say
                self._seats.release()
                time.sleep(0 if self._is_closed else 0.1)
            else:
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        try:
            with link, contextlib.suppress(OSError, ValueError, struct.error):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                channel = Channel(link, time.monotonic() + _PATIENCE_SECONDS)
                link.sendall(GREETING + (challenge := os.urandom(NONCE_BYTES)))
                channel.authenticate(self._key, challenge, bytes(channel.read(NONCE_BYTES)))
                channel.receive(0)  # so that a stranger cannot make this side allocate
                channel.send(b"")
                query = Query.unpack(channel.receive(Query.size(1 << 24)))
                if query.identity == self._identity:
                    self._send_pages(channel, query)
                channel.send(NO_MORE if query.identity == self._identity else OTHER_IDENTITY)
        finally:
            self._seats.release()

    def _send_pages(self, channel: Channel, query: Query) -> None:
        parent, size = query.parent, self._pool.page_tokens
        for start in range(0, len(query.tokens), size):
            tokens = tuple(query.tokens[start : start + size])
            if self._is_closed or not (content := self._pool.lend(parent, tokens, self._memory)):
                return
            channel.deadline = time.monotonic() + _PATIENCE_SECONDS
            channel.send(content)
            parent = page_hash(parent, tokens)
