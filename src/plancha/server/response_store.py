"""Finished responses, kept in memory for `previous_response_id` and references to items."""

import json
import threading
from collections import OrderedDict
from typing import Any

from plancha.errors import brief
from plancha.server.errors import Json, NotFoundError

MAX_BYTES = 64 << 20


class ResponseStore:
    """When it is full, the least recently used go."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], str] = OrderedDict()  # by kind and id
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: list[Json]) -> None:
        for item in response["output"]:
            self._put(("item", item["id"]), item)
        self._put(("response", response["id"]), [response, inputs])

    def get(self, key: str) -> tuple[Json, list[Json]]:
        """A response, and all the items that came before its output."""
        response, inputs = self._get("response", key, "response_id")
        return response, inputs

    def get_item(self, key: str) -> Json:
        return dict(self._get("item", key, "input"))

    def _put(self, key: tuple[str, str], value: object) -> None:
        entry = json.dumps(value)
        with self._lock:
            self._bytes += len(entry) - len(self._entries.pop(key, ""))
            self._entries[key] = entry
            while self._bytes > MAX_BYTES:
                self._bytes -= len(self._entries.popitem(last=False)[1])

    def _get(self, kind: str, key: str, param: str) -> Any:
        with self._lock:
            if (kind, key) not in self._entries:
                raise NotFoundError(f"there is no stored {kind} {brief(key)}", param)
            self._entries.move_to_end((kind, key))
            return json.loads(self._entries[kind, key])
