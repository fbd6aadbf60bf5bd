"""The folder of a server's files and batches. Each has a JSON record, named by its id."""

import json
import logging
import time
import uuid
from pathlib import Path

from plancha.errors import ModelError, RequestError, brief
from plancha.files import write_atomically
from plancha.server.errors import Json, NotFoundError
from plancha.server.request_record import current
from plancha.weights.settings import parse_settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_RECORDS = 10_000  # of each kind


class Records:
    """Of one kind, in the order that they were made. Each is the object that the API shows."""

    def __init__(self, folder: Path, kind: str, prefix: str) -> None:
        self._folder, self._kind, self._prefix = folder, kind, prefix
        self.by_id: dict[str, Json] = {}
        self.owners: dict[str, str] = {}  # the name of the only key that can see each
        for path in sorted(folder.glob(f"{prefix}*.json")):
            try:
                stored = parse_settings(str(path), path.read_bytes())
                if stored.size("version") > FORMAT_VERSION:
                    raise ModelError(f"{path} is from a later release of Plancha")
                stored.section("record").expect("id", path.stem)
                self.owners[path.stem] = stored.text("owner", "")
                self.by_id[path.stem] = stored.get("record", dict)
            except ModelError as error:
                logger.warning("Passing over a %s: %s", kind, error)

    def new_id(self) -> str:
        """Ids sort by time."""
        return f"{self._prefix}{time.time_ns():016x}{uuid.uuid4().hex[:16]}"

    def check_room(self) -> None:
        if len(self.by_id) >= MAX_RECORDS:
            raise RequestError(f"there are {MAX_RECORDS} of these stored, which is the limit")

    def visible(self) -> list[Json]:
        name = current().account.key.name
        return [record for key, record in self.by_id.items() if self.owners[key] == name]

    def get(self, key: str) -> Json:
        if key not in self.by_id or self.owners[key] != current().account.key.name:
            raise NotFoundError(f"there is no {self._kind} {brief(key)}", f"{self._kind}_id")
        return self.by_id[key]

    def path(self, key: str, suffix: str) -> Path:
        return self._folder / f"{key}{suffix}"

    def save(self, record: Json, owner: str) -> None:
        stored = {"version": FORMAT_VERSION, "owner": owner, "record": record}
        write_atomically(self.path(record["id"], ".json"), json.dumps(stored, indent=2).encode())
        self.by_id[record["id"]], self.owners[record["id"]] = record, owner

    def delete(self, key: str, *suffixes: str) -> None:
        for suffix in (".json", *suffixes):
            self.path(key, suffix).unlink(missing_ok=True)
        del self.by_id[key], self.owners[key]
