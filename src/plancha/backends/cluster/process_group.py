"""Sockets between the ranks of one stage. A step has too many exchanges to go through Ray."""

import contextlib
import hmac
import select
import socket
from collections.abc import Sequence

import numpy as np

from plancha.address import Address
from plancha.weights.formats import Floats

TOKEN_BYTES = 32
_JOIN_SECONDS = 60
_HELLO_SECONDS = 5


class ProcessGroup:
    def __init__(self, host: str, rank: int) -> None:
        self._rank = rank
        self._links: dict[int, socket.socket] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.address = Address(host, self._listener.getsockname()[1])

    def join(self, addresses: Sequence[Address], token: bytes) -> None:
        """Each rank calls the lower ones. The token keeps out anyone else who finds the port."""
        with self._listener as listener:
            for rank, address in enumerate(addresses[: self._rank]):
                self._links[rank] = socket.create_connection(address, _JOIN_SECONDS)
                self._links[rank].sendall(token + bytes([self._rank]))
            listener.settimeout(_JOIN_SECONDS)
            while len(self._links) < len(addresses) - 1:
                link, hello = listener.accept()[0], b""
                link.settimeout(_HELLO_SECONDS)
                with contextlib.suppress(OSError):
                    hello = link.recv(TOKEN_BYTES + 1, socket.MSG_WAITALL)
                if hmac.compare_digest(hello[:-1], token):
                    self._links[hello[-1]] = link
                else:
                    link.close()
        for link in self._links.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.setblocking(False)

    def broadcast(self, *buffers: Floats) -> None:
        """Fill the last buffer with the first rank's first."""
        width = buffers[-1].shape[1]
        shares = [range(width)] + [range(0)] * len(self._links)
        self.all_gather(shares, buffers[0][:, : len(shares[self._rank])], buffers[-1])

    def all_gather(self, shares: list[range], own: Floats, whole: Floats) -> None:
        parts = [np.empty((len(whole), len(columns)), np.float32) for columns in shares]
        parts[self._rank] = np.ascontiguousarray(own)
        views = [part.reshape(-1).view(np.uint8).data for part in parts]
        unsent = dict.fromkeys(self._links.values(), views[self._rank]) if own.size else {}
        unread = {link: views[rank] for rank, link in self._links.items() if views[rank]}
        # Sending and receiving take turns, as both sides could otherwise fill their buffers.
        writable, readable = list(unsent), list(unread)
        while unsent or unread:
            for link in writable:
                with contextlib.suppress(BlockingIOError):
                    _advance(unsent, link, link.send(unsent[link]))
            for link in readable:
                with contextlib.suppress(BlockingIOError):
                    _advance(unread, link, link.recv_into(unread[link]))
            if unsent or unread:
                readable, writable, _ = select.select(unread, unsent, [])
        for columns, part in zip(shares, parts, strict=True):
            whole[:, columns.start : columns.stop] = part


def _advance(pending: dict[socket.socket, memoryview], link: socket.socket, count: int) -> None:
    if not count:
        raise ConnectionError("another worker has hung up")
    pending[link] = pending[link][count:]
    if not pending[link]:
        del pending[link]
