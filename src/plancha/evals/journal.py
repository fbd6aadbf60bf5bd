"""An append-only JSON Lines file of results, so that interrupted work can resume."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from plancha.errors import PlanchaError, brief, first_line
from plancha.files import lock
from plancha.progress import progress
from plancha.toolkit.tables import Json, json_records, read_file

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

# So many failures in a row mean that the server is down, and not that a prompt is at fault.
_MAX_FAILURES = 5


@dataclass
class Journal:
    """A journal's header line, and its entries by `id`. A later entry replaces an earlier one."""

    header: Json
    entries: dict[str, Json]

    @classmethod
    def read(cls, path: Path, kind: str) -> "Journal":
        text = read_file(path)
        whole, _, last = text.rpartition("\n")
        records = (
            json_records(text if _is_json(last) else whole, path)
            if text.lstrip()[:1] == "{"
            else []
        )
        if not records or records[0][1].get("format") != kind:
            raise PlanchaError(f"{path} is not a {kind} file")
        if (version := records[0][1].get("version")) != FORMAT_VERSION:
            raise PlanchaError(
                f"{path} is from a later release, or damaged: its version is {brief(version)}"
            )
        for place, entry in records[1:]:
            if not isinstance(entry.get("id"), str):
                raise PlanchaError(f"{place} has no id")
        return cls(records[0][1], {entry["id"]: entry for _, entry in records[1:]})

    @property
    def errors(self) -> list[str]:
        return [str(entry["error"]) for entry in self.entries.values() if "error" in entry]


class Writer:
    def __init__(self, journal: Journal, file: BinaryIO, clients: int) -> None:
        self.journal = journal
        self._file = file
        self._clients = clients

    def fill(self, title: str, tasks: Mapping[str, Callable[[], Json]]) -> None:
        """Run the tasks that have no result yet. A PlanchaError is recorded as a failure."""
        entries, stopping = self.journal.entries, threading.Event()
        wanted = [key for key in tasks if key not in entries or "error" in entries[key]]
        if kept := len(tasks) - len(wanted):
            logger.warning(
                "Keeping %d results in %s; delete it to ask again", kept, self._file.name
            )

        def attempt(key: str) -> Json | None:
            try:
                return None if stopping.is_set() else {"id": key} | tasks[key]()
            except PlanchaError as error:
                return {
                    "id": key,
                    "error": str(error),
                    "may_pass": getattr(error, "may_pass", False),
                }

        pool, failures = ThreadPoolExecutor(self._clients), 0
        try:
            with progress(title, len(wanted)) as advance:
                for future in as_completed([pool.submit(attempt, key) for key in wanted]):
                    if entry := future.result():
                        failures = failures + 1 if entry.pop("may_pass", False) else 0
                        entries[entry["id"]] = entry
                        _append(self._file, entry)
                        advance(1)
                    if failures >= _MAX_FAILURES:
                        stopping.set()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def resume(path: Path, kind: str, same: Json, notes: Json, clients: int) -> Iterator[Writer]:
    """Open or start a journal. One that exists must have been made with the `same` settings."""
    try:
        with path.open("a+b") as file:
            lock(file, path)
            if not file.tell():
                _append(file, {"format": kind, "version": FORMAT_VERSION} | same | notes)
            journal = Journal.read(path, kind)
            for key, value in same.items():
                if (old := journal.header.get(key)) != value:
                    raise PlanchaError(
                        f"{path} was made with other settings, so name a new file: "
                        f"its {key} is {brief(old)}, and not {brief(value)}"
                    )
            _mend_last_line(file, path)
            yield Writer(journal, file, clients)
    except OSError as error:
        raise PlanchaError(f"cannot write {path}: {first_line(error)}") from error


def _mend_last_line(file: BinaryIO, path: Path) -> None:
    file.seek(0)
    content = file.read()
    try:
        content.decode()
    except UnicodeError as error:
        raise PlanchaError(f"{path} cannot be added to until it is saved as UTF-8") from error
    if _is_json(last := content.rpartition(b"\n")[2]):
        file.write(b"\n")
    else:  # it was cut off as it was written
        file.truncate(len(content) - len(last))


def _append(file: BinaryIO, entry: Json) -> None:
    file.write(json.dumps(entry).encode() + b"\n")
    file.flush()


def _is_json(line: str | bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
