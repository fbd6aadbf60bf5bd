"""Telling routers what is cached, over ZeroMQ, as vLLM does."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgpack
import zmq

from plancha.errors import ModelError, brief, first_line
from plancha.kv.page_table import ROOT, PageHash
from plancha.kv.prefix_index import Listing

_DEFAULTS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": "@tcp://127.0.0.1:5557",
    "replay_endpoint": "",
    "topic": "",
    "buffer_steps": 10_000,
    "hwm": 100_000,
    "max_queue_size": 100_000,
}
# Routers rank tiers by this name, and know none faster.
_MEDIUM = "GPU"
_END_OF_REPLAY = (-1).to_bytes(8, "big", signed=True)


class KvEvents:
    def __init__(self, config: Mapping[str, Any]) -> None:
        settings: dict[str, Any] = _DEFAULTS | {k: v for k, v in config.items() if v is not None}
        for key, value in settings.items():
            if key not in _DEFAULTS:
                raise ModelError(f"kv_events_config has {', '.join(_DEFAULTS)}; not {brief(key)}")
            is_bad_count = type(value) is int and not 0 <= value < 1 << 31
            if type(value) is not type(_DEFAULTS[key]) or is_bad_count:
                raise ModelError(f"kv_events_config's {key} cannot be {brief(value)}")
        if settings["publisher"] != "zmq":
            raise ModelError("kv_events_config's publisher can only be zmq")
        # The roots whose pages may be told of, with their adapters. A salted one is private,
        # and a router needs to hear of only the first layer group.
        self.adapters: dict[PageHash, str | None] = {ROOT: None}
        self._topic = settings["topic"].encode()
        self._events: list[dict[str, Any]] = []
        self._told: set[PageHash] = set()
        self._numbers = itertools.count()
        self._history: deque[tuple[bytes, bytes]] = deque(maxlen=0)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._socket = _open(self._context.socket(zmq.PUB), settings["endpoint"], settings["hwm"])
        if endpoint := settings["replay_endpoint"]:
            self._history = deque(maxlen=settings["buffer_steps"])
            router = _open(
                self._context.socket(zmq.ROUTER), "@" + endpoint.lstrip("@"), settings["hwm"]
            )
            threading.Thread(target=self._replay, args=[router], daemon=True).start()
        self.cleared()  # a router may remember an earlier process at this address

    def close(self) -> None:
        self._socket.close()
        self._context.term()  # which ends the replaying thread

    def stored(self, page: Listing, root: PageHash) -> None:
        if root not in self.adapters:
            return
        page_hash, parent, tokens = page
        self._told.add(page_hash)
        before = None if parent == root else _number(parent)
        last = self._events[-1] if self._events else {}
        if last.get("type") != "BlockStored" or last["block_hashes"][-1] != before:
            last = {
                "type": "BlockStored",
                "block_hashes": [],
                "parent_block_hash": before,
                "token_ids": [],
                "block_size": len(tokens),
                "lora_id": None,
                "medium": _MEDIUM,
                "lora_name": self.adapters[root],
            }
            self._events.append(last)
        last["block_hashes"].append(_number(page_hash))
        last["token_ids"] += tokens

    def removed(self, page_hash: PageHash) -> None:
        if page_hash in self._told:
            self._told.remove(page_hash)
            self._events.append(
                {"type": "BlockRemoved", "block_hashes": [_number(page_hash)], "medium": _MEDIUM}
            )

    def cleared(self) -> None:
        self._told.clear()
        self._events.append({"type": "AllBlocksCleared"})
        self.flush()

    def flush(self) -> None:
        """It never blocks: a subscriber that is too far behind misses batches, and can replay."""
        if self._events:
            batch = (
                next(self._numbers).to_bytes(8, "big"),
                msgpack.packb([time.time(), self._events, 0]),
            )
            self._events = []
            self._history.append(batch)
            self._socket.send_multipart([self._topic, *batch])

    def _replay(self, router: "zmq.Socket[bytes]") -> None:
        with router, suppress(zmq.ContextTerminated):
            while True:
                *envelope, first = router.recv_multipart()
                for number, payload in self._history.copy():
                    if number >= first:
                        router.send_multipart([*envelope, self._topic, number, payload])
                router.send_multipart([*envelope, b"", _END_OF_REPLAY, b""])


def _number(page_hash: PageHash) -> int:
    return int.from_bytes(page_hash[-8:], "big")


def _open(socket: "zmq.Socket[bytes]", endpoint: str, backlog: int) -> "zmq.Socket[bytes]":
    socket.sndhwm, socket.linger, socket.maxmsgsize = backlog, 0, 4096
    binds = endpoint.startswith(("@", "ipc://", "tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:"))
    try:
        socket.ipv6 = "[" in endpoint
        (socket.bind if binds else socket.connect)(endpoint.lstrip("@"))
    except (zmq.ZMQError, ValueError) as error:
        raise ModelError(
            f"cannot use {brief(endpoint)} for KV events: {first_line(error)}"
        ) from error
    return socket
