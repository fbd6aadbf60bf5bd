"""Finished responses, kept in memory for `previous_response_id` and references to items."""

import json
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from plancha.errors import brief
from plancha.server.errors import Json, NotFoundError
from plancha.server.request_record import current

MAX_BYTES = 64 << 20


class Entry(NamedTuple):
    owner: str  # the name of the only key that can read it
    kind: str
    id: str
    content: str


class ResponseStore:
    """When it is full, the least recently used of the key that has the most go."""

    def __init__(self) -> None:
        self._entries: dict[str, OrderedDict[tuple[str, str], str]] = defaultdict(OrderedDict)
        self._bytes = Counter[str]()
        self._follower: Callable[[Entry], object] | None = None
        self._lock = threading.Lock()

    def put(self, response: Json, inputs: list[Json]) -> None:
        owner = current().account.key.name
        for item in response["output"]:
            self.add(Entry(owner, "item", item["id"], json.dumps(item)))
        self.add(Entry(owner, "response", response["id"], json.dumps([response, inputs])))

    def get(self, key: str) -> tuple[Json, list[Json]]:
        """A response, and all the items that came before its output."""
        response, inputs = self._get("response", key, "response_id")
        return response, inputs

    def get_item(self, key: str) -> Json:
        return dict(self._get("item", key, "input"))

    def add(self, entry: Entry) -> None:
        with self._lock:
            own, key = self._entries[entry.owner], (entry.kind, entry.id)
            self._bytes[entry.owner] += len(entry.content) - len(own.pop(key, ""))
            own[key] = entry.content
            while self._bytes.total() > MAX_BYTES:
                [(largest, _)] = self._bytes.most_common(1)
                self._bytes[largest] -= len(self._entries[largest].popitem(last=False)[1])
            if self._follower:
                self._follower(entry)

    def follow(self, follower: Callable[[Entry], object] | None) -> list[Entry]:
        """Returns all the entries so far. The follower hears of later ones, on any thread."""
        with self._lock:
            self._follower = follower
            return [
                Entry(owner, *key, content)
                for owner, own in self._entries.items()
                for key, content in own.items()
            ]

    def _get(self, kind: str, key: str, param: str) -> Any:
        with self._lock:
            if (kind, key) not in (own := self._entries[current().account.key.name]):
                raise NotFoundError(f"there is no stored {kind} {brief(key)}", param)
            own.move_to_end((kind, key))
            return json.loads(own[kind, key])
