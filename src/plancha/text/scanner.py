"""A scanner for streamed text, whose methods suspend until enough of it has arrived."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A step of reading. It yields to wait for more text, so where the text was cut cannot matter.
Resumable = Generator[None, None, T]
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # that has arrived and is not yet read
        self.has_ended = False

    def ahead(self, count: int) -> Resumable[str]:
        """The next characters, which stay unread. There are fewer only at the end."""
        while len(self.text) < count and not self.has_ended:
            yield
        return self.text[:count]

    def take(self, marker: str) -> Resumable[bool]:
        """Read the marker, if it comes next."""
        while not self.text.startswith(marker):
            if self.has_ended or not marker.startswith(self.text):
                return False
            yield
        self.advance(len(marker))
        return True

    def spaces(self) -> Resumable[str]:
        pieces = []
        while True:
            pieces.append(self.advance(len(self.text) - len(self.text.lstrip())))
            if self.text or self.has_ended:
                return "".join(pieces)
            yield

    def before(self, sink: Sink, *markers: str) -> Resumable[str | None]:
        """Pass on the text before the first marker, and return that marker, or None at the end."""
        while True:
            safe = len(self.text)
            if not self.has_ended:
                safe = min((partial_match(self.text, each) for each in markers), default=safe)
            places = [(at, each) for each in markers if 0 <= (at := self.text.find(each)) < safe]
            at, marker = min(places, key=lambda p: (p[0], -len(p[1])), default=(safe, None))
            sink(self.advance(at))
            if marker or self.has_ended:
                return marker
            yield

    def until(self, sink: Sink, *markers: str) -> Resumable[str | None]:
        """As `before`, and read the marker too."""
        marker = yield from self.before(sink, *markers)
        self.advance(len(marker or ""))
        return marker

    def advance(self, count: int) -> str:
        read, self.text = self.text[:count], self.text[count:]
        return read


def partial_match(text: str, marker: str) -> int:
    """The start of the text's longest suffix that could still grow into the marker."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
