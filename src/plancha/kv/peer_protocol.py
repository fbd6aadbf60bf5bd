"""How one server asks another for cached pages.

The server opens with a random challenge. Every message after that carries a MAC of the challenge,
the client's own nonce and its place in the exchange, so none can be forged, replayed or reordered.
Nothing is encrypted.
"""

import hmac
import socket
import struct
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from plancha.kv.page_table import PageHash

GREETING = b"Plancha KV 1"
NONCE_BYTES = 16

_SIZE = struct.Struct("<I")
_MAC_BYTES = 32
# The identity, the hash of the page before those wanted, and that hash's length. Tokens follow.
_QUERY = struct.Struct("<32s32sB")
# The replies are pages, in order, and then one of these.
NO_MORE = b""
OTHER_IDENTITY = b"?"


class PeerError(OSError):
    pass


class Query(NamedTuple):
    identity: bytes
    parent: PageHash
    tokens: Sequence[int]

    @staticmethod
    def size(tokens: int) -> int:
        return _QUERY.size + 4 * tokens

    def pack(self) -> bytes:
        head = _QUERY.pack(self.identity, self.parent, len(self.parent))
        return head + array("I", self.tokens).tobytes()

    @classmethod
    def unpack(cls, content: memoryview) -> "Query":
        identity, parent, length = _QUERY.unpack_from(content)
        tokens = array("I")  # as a tuple, they would take ten times the memory
        tokens.frombytes(content[_QUERY.size :])
        return cls(identity, parent[:length], tokens)


@dataclass
class Channel:
    link: socket.socket
    deadline: float  # by time.monotonic
    _secret: bytes = b""
    _messages: int = 0

    def authenticate(self, key: str, challenge: bytes, nonce: bytes) -> None:
        self._secret = hmac.digest(key.encode(), challenge + nonce, "sha256")

    def send(self, content: bytes) -> None:
        self._limit_wait()
        self.link.sendall(b"".join((_SIZE.pack(len(content)), content, self._mac(content))))

    def receive(self, most: int) -> memoryview:
        [size] = _SIZE.unpack(self.read(_SIZE.size))
        if size > most:
            raise PeerError("it sent too much")
        content = self.read(size)
        if not hmac.compare_digest(self.read(_MAC_BYTES), self._mac(content)):
            raise PeerError("a message was damaged, or signed with another key")
        return content

    def read(self, size: int) -> memoryview:
        content = rest = memoryview(bytearray(size))
        while rest:
            self._limit_wait()
            if not (count := self.link.recv_into(rest)):
                raise ConnectionError("it hung up")
            rest = rest[count:]
        return content

    def _limit_wait(self) -> None:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.link.settimeout(seconds)

    def _mac(self, content: bytes | memoryview) -> bytes:
        self._messages += 1
        mac = hmac.new(self._secret, _SIZE.pack(self._messages), "sha256")
        mac.update(content)
        return mac.digest()
