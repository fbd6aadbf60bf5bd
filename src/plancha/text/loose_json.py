"""Reading JSON as models write it, and writing it out as it should be.

Python's literals, bare keys, trailing commas and raw control characters are all understood. No
library that mends JSON will do: they also finish a value that was cut off.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 64

_SPACE = re.compile(r"\s*+")
_WORD = re.compile(r"[\w.+$-]++")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?")
_WORDS = {
    **dict.fromkeys(["true", "True"], True),
    **dict.fromkeys(["false", "False"], False),
    **dict.fromkeys(["null", "None"]),
    **{word: word for word in ("NaN", "Infinity", "-Infinity")},  # JSON has no such numbers
}
_QUOTED = r"""[^\\"']++|\\.|(?!\1)["']"""
# Models forget to escape quotes. One that stands where no string can end starts a pair inside it.
_INNER_PAIR = rf"\1(?!\s*+(?:[,:)\]}}<]|\Z))(?:{_QUOTED})*+\1"
_STRING = re.compile(rf"""((?>"{{3}}|'{{3}}|["']))((?:{_QUOTED}|{_INNER_PAIR})*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})++|\\["\\/bfnrt']""")
_SURROGATE = re.compile("[\ud800-\udfff]")
_CLOSINGS = {"[": "]", "(": ")"}


class Malformed(ValueError):
    pass


@dataclass(frozen=True)
class Number:
    """A number as it was spelled: 1.10 may be meant as text, and a float would lose digits."""

    text: str

    def whole(self) -> "Number":
        return Number(re.sub(r"\.0+$", "", self.text))


class Cursor:
    """A parser's position in a text. After `Malformed`, it is where parsing failed."""

    def __init__(self, text: str, quote: str = "") -> None:
        self.text = text
        self.at = 0
        self._quote = quote  # another way to mark strings, with no escapes

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def take(self, sign: str) -> bool:
        """Read the sign if it comes next, with any white space before it. Otherwise stay put."""
        start = self.at
        self.match(_SPACE)
        is_there = self.text.startswith(sign, self.at)
        self.at = self.at + len(sign) if is_there else start
        return is_there

    def value(self, depth: int = 0) -> Any:
        self.match(_SPACE)
        if depth > MAX_DEPTH:
            raise Malformed
        if self.take("{"):
            return self.members("}", ":", depth)
        for opening, closing in _CLOSINGS.items():
            if self.take(opening):
                return self._items(closing, depth)
        if not (word := self.match(_WORD)):
            return self._string()
        if _NUMBER.fullmatch(word[0]):
            return Number(word[0])
        if word[0] not in _WORDS:
            raise Malformed
        return _WORDS[word[0]]

    def key(self, sign: str) -> str:
        self.match(_SPACE)
        key = word[0] if (word := self.match(_WORD)) else self._string()
        if not self.take(sign):
            raise Malformed
        return key

    def members(self, closing: str, sign: str, depth: int = 0) -> dict[str, Any]:
        """The rest of an object, or of a call with named arguments."""
        members = {}
        while not self.take(closing):
            key = self.key(sign)
            members[key] = self.value(depth + 1)
            if not self._goes_on(closing):
                break
        return members

    def _items(self, closing: str, depth: int) -> list[Any]:
        items = []
        while not self.take(closing):
            items.append(self.value(depth + 1))
            if not self._goes_on(closing):
                break
        return items

    def _goes_on(self, closing: str) -> bool:
        if self.take(closing):
            return False
        if not self.take(","):
            raise Malformed
        return True

    def _string(self) -> str:
        if self._quote and self.take(self._quote):
            start, end = self.at, self.text.find(self._quote, self.at)
            if end >= 0:
                self.at = end + len(self._quote)
                return self.text[start:end]
        elif found := self.match(_STRING):
            return _ESCAPE.sub(_unescaped, found[2])
        elif not self.text.startswith(('"', "'"), self.at):
            raise Malformed
        self.at = len(self.text)  # it never ends
        raise Malformed


def parse(text: str) -> Any:
    cursor = Cursor(text.strip())
    value = cursor.value()
    if cursor.at < len(cursor.text):
        raise Malformed
    return value


def write(value: Any) -> str:
    if isinstance(value, Number):
        return value.text
    if isinstance(value, list):
        return f"[{', '.join(map(write, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{write(key)}: {write(each)}" for key, each in value.items()) + "}"
    # Half of a surrogate pair cannot be sent as UTF-8, but its escape can.
    return json.dumps(value, ensure_ascii=isinstance(value, str) and bool(_SURROGATE.search(value)))


def _unescaped(escape: re.Match[str]) -> str:
    return "'" if escape[0] == r"\'" else str(json.loads(f'"{escape[0]}"'))
