"""A batch's results as they come, kept so that it can go on after its process was killed.

It is JSON Lines: a header, and then `{"line": N, "ok": BOOL, "result": ...}` in any order.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from plancha.errors import PlanchaError, first_line
from plancha.files import lock
from plancha.server.errors import Json

FORMAT = "plancha batch journal"
FORMAT_VERSION = 1


class _Place(NamedTuple):
    offset: int
    is_ok: bool


class Journal:
    def __init__(self, path: Path, identity: Json) -> None:
        """One that exists must have the same identity: that of its input and its settings."""
        self.path, self.failed = path, 0
        self._places: dict[int, _Place] = {}  # by line
        try:
            self._file = path.open("a+b")
        except OSError as error:
            raise PlanchaError(f"cannot write {path}: {first_line(error)}") from error
        try:
            lock(self._file, path)
            self._read({"format": FORMAT, "version": FORMAT_VERSION} | identity)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # a write that failed has been reported
            self._file.close()

    def __contains__(self, line: int) -> bool:
        return line in self._places

    def __len__(self) -> int:
        return len(self._places)

    def add(self, line: int, result: bytes, *, is_ok: bool) -> None:
        start = json.dumps({"line": line, "ok": is_ok, "result": 0}).removesuffix("0}")
        self._note(line, _Place(self._append(start.encode() + result + b"}\n"), is_ok))

    def results(self, *, is_ok: bool | None = None) -> Iterator[bytes]:
        """In the order of their lines: all, or those that went well, or badly."""
        for _, place in sorted(self._places.items()):
            if is_ok in (None, place.is_ok):
                self._file.seek(place.offset)
                yield self._file.readline().partition(b'"result": ')[2][:-2] + b"\n"

    def _note(self, line: int, place: _Place) -> None:
        self._places[line] = place
        self.failed += not place.is_ok

    def _append(self, content: bytes) -> int:
        try:
            offset = self._file.seek(0, 2)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise PlanchaError(f"cannot write {self.path}: {first_line(error)}") from error
        return offset

    def _read(self, header: Json) -> None:
        """Whatever follows the last whole entry was being written when the process ended."""
        self._file.seek(0)
        first, expected = self._file.readline(), json.dumps(header).encode() + b"\n"
        if first != expected and expected.startswith(first):
            self._file.truncate(0)
            self._append(expected)
            return
        if (stored := _parsed(first)).get("format") == FORMAT and stored.get(
            "version"
        ) != FORMAT_VERSION:
            raise PlanchaError(f"{self.path} is from a later release of Plancha")
        if differences := [key for key, value in header.items() if stored.get(key) != value]:
            raise PlanchaError(
                f"{self.path} is of a batch whose {differences[0]} differed; "
                "delete it to start afresh, or name another output"
            )
        offset = len(first)
        for row in self._file:
            match _parsed(row):
                case {"line": int(line), "ok": bool(is_ok), "result": dict()}:
                    self._note(line, _Place(offset, is_ok))
                    offset += len(row)
                case _:
                    break
        self._file.truncate(offset)


def _parsed(row: bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if row.endswith(b"\n") and isinstance(values := json.loads(row), dict):
            return values
    return {}
