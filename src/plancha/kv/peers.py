"""Fetching cached pages from other servers. Any fault means only that they are computed here."""

import logging
import math
import os
import random
import socket
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from plancha.address import Address
from plancha.errors import first_line
from plancha.kv.page_table import PageHash, page_hash
from plancha.kv.peer_protocol import (
    GREETING,
    NONCE_BYTES,
    Channel,
    PeerError,
    Query,
)

logger = logging.getLogger(__name__)

# The most that are asked, when a request does not say who has its pages.
_MAX_ASKED = 4
_GRACE_SECONDS = 1.0
_SHUNNED_SECONDS = 10
_LOOKUP_SECONDS = 5
_LOOKUP_PATIENCE_SECONDS = 0.1


class Peers:
    """A configured name may stand for many addresses, as a headless service's does."""

    def __init__(
        self, names: Sequence[Address], key: str, identity: bytes, page_tokens: int, page_bytes: int
    ) -> None:
        self._names = names
        self._key = key
        self._identity = identity
        self._page_tokens = page_tokens
        self._page_bytes = page_bytes
        self._addresses: set[Address] = set()
        self._next_lookup = math.inf
        self._resolver = ThreadPoolExecutor(1, "kv-resolver")  # as DNS can be slow
        self._lookup = self._resolver.submit(self._look_up)
        self._shunned: dict[Address, float] = {}

    def close(self) -> None:
        self._resolver.shutdown(cancel_futures=True)

    def fetch(
        self, hint: Address | None, parent: PageHash, tokens: Sequence[int], page_seconds: float
    ) -> Iterator[memoryview]:
        """The pages of these tokens, in order, for as far as any peer has them.

        A peer is given up once it falls behind `page_seconds` for each page.
        """
        size, deadline = self._page_tokens, time.monotonic() + _GRACE_SECONDS
        for peer in self._candidates(hint):
            if not tokens or time.monotonic() > deadline:
                break
            try:
                query = Query(self._identity, parent, tokens)
                for content in self._ask(peer, query, page_seconds):
                    parent, tokens = page_hash(parent, tokens[:size]), tokens[size:]
                    yield content
            except OSError as error:
                logger.warning("Passing over the peer %s for a while: %s", peer, first_line(error))
                self._shunned[peer] = time.monotonic() + _SHUNNED_SECONDS

    def _ask(self, peer: Address, query: Query, page_seconds: float) -> Iterator[memoryview]:
        with socket.create_connection(peer, _GRACE_SECONDS) as link:
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            channel = Channel(link, time.monotonic() + _GRACE_SECONDS)
            if channel.read(len(GREETING)) != GREETING:
                raise PeerError("it speaks another protocol")
            challenge = bytes(channel.read(NONCE_BYTES))
            link.sendall(nonce := os.urandom(NONCE_BYTES))
            channel.authenticate(self._key, challenge, nonce)
            channel.send(b"")
            try:
                channel.receive(0)
            except ConnectionError as error:
                raise PeerError("it has another key") from error
            channel.send(query.pack())
            for _ in range(0, len(query.tokens), self._page_tokens):
                if not (reply := channel.receive(self._page_bytes)):
                    return
                if len(reply) != self._page_bytes:
                    raise PeerError("it has another model, KV format, build or instruction set")
                yield reply
                channel.deadline += page_seconds

    def _candidates(self, hint: Address | None) -> list[Address]:
        """A hint comes from a client, so it only chooses among the configured peers."""
        now = time.monotonic()
        if now > self._next_lookup:
            self._next_lookup = math.inf
            self._shunned = {peer: end for peer, end in self._shunned.copy().items() if end > now}
            self._lookup = self._resolver.submit(self._look_up)
        wait([self._lookup], _LOOKUP_PATIENCE_SECONDS)
        addresses = self._addresses
        known = [hint] if hint and hint in addresses else list(addresses)
        usable = [peer for peer in known if self._shunned.get(peer, 0) <= now]
        return random.sample(usable, min(_MAX_ASKED, len(usable)))

    def _look_up(self) -> None:
        self._addresses = {address for name in self._names for address in _resolve(name)}
        self._next_lookup = time.monotonic() + _LOOKUP_SECONDS


def _resolve(name: Address) -> list[Address]:
    try:
        found = socket.getaddrinfo(*name, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):  # a headless service has no address until a pod is ready
        return []
    return [Address(str(place[0]), name.port) for *_, place in found]
