"""Typed access to the settings in a model's files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import webencodings

from plancha.errors import ModelError, brief, first_line

_KIND_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Settings:
    """A mapping whose getters name the file and the key when a value is missing or wrong.

    A null counts as missing. A getter without a default requires its key.
    """

    def __init__(self, origin: str, values: Mapping[str, Any]) -> None:
        self.origin = origin
        self._given = values
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise ModelError(f"{self.origin} has no {key}")
        if not (type(value) is kind or (kind is float and type(value) is int)):
            raise self.wrong(key, _KIND_NAMES[kind])
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value: int = self.get(key, int, default)
        if not 0 < value < 1 << 31:
            raise self.wrong(key, "a positive whole number below 2^31")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        if not (0 < value < 1e38 and math.isfinite(value)):
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.get(key, bool, default))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.get(key, str, default))

    def items(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        """A list of one kind of value. A lone value counts as a list of one."""
        if type(self.values.get(key)) is kind:
            return [self.values[key]]
        values: list[Any] = self.get(key, list, default)
        if not set(map(type, values)) <= ({kind, int} if kind is float else {kind}):
            raise self.wrong(key, f"a list in which each is {_KIND_NAMES[kind]}")
        return values

    def section(self, key: str) -> "Settings":
        return Settings(f"{self.origin}'s {key}", self.get(key, dict, {}))

    def sections(self, key: str) -> list["Settings"]:
        return [Settings(self.origin, each) for each in self.items(key, dict)]

    def under(self, prefix: str) -> "Settings":
        keys = [key for key in self.values if key.startswith(prefix)]
        return Settings(self.origin, {key.removeprefix(prefix): self.values[key] for key in keys})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """A copy with defaults for keys that are absent, but not for those set to null."""
        return Settings(self.origin, {**defaults, **self._given})

    def with_changes(self, changes: Mapping[str, Any]) -> "Settings":
        return Settings(self.origin, {**self._given, **changes})

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a setting that would change the maths in a way that is not implemented."""
        if key in self and self.values[key] not in supported:
            raise ModelError(
                f"{self.origin} sets {key} to {brief(self.values[key])}, which is not supported"
            )

    def wrong(self, key: str, expected: str) -> ModelError:
        found = brief(self.values.get(key))
        return ModelError(f"{self.origin}: {key} must be {expected}, not {found}")


def parse_settings(origin: str, content: bytes, key: str | None = None) -> Settings:
    """With a key, the whole file is that key's value."""
    try:
        # From bytes, it copes with a BOM and with UTF-16.
        values = json.loads(content, parse_float=_plain_number)
        # A lone surrogate would otherwise fail later, far from its cause.
        json.dumps(values, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not valid JSON: {first_line(error)}") from error
    values = {key: values} if key else values
    if not isinstance(values, dict):
        raise ModelError(f"{origin} must hold a JSON object")
    return Settings(origin, values)


def _plain_number(text: str) -> float:
    """Parse a number, with 64.0 as a whole one, since some tools write every number so."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1 << 53 else number


def read_text(path: Path) -> str:
    """A text file's content, in UTF-8 or as its BOM says, and with any line endings."""
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeError as error:
        raise ModelError(f"{path} is not UTF-8 text: {first_line(error)}") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")
