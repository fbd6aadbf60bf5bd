"""Turning tokens into text as they arrive."""

import codecs
import re
from collections.abc import Callable, Sequence

from plancha.text.scanner import partial_match

# Decoding never gives a surrogate, so one can stand for a token that is not to be shown.
_FIRST_STAND_IN = 0xD800
_STAND_IN = re.compile("[\ud800-\udfff]")


class Detokenizer:
    """Incremental decoding. It holds back partial characters and possible starts of stop strings.

    The pieces it releases therefore join to the same text however the tokens were cut. `exempt`
    is given all the text, and divides it into what no stop string may end and what one may.
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        *,
        include_stop: bool = False,
        exempt: Callable[[str, bool], tuple[str, str]] | None = None,
    ) -> None:
        self.stopped_by: str | None = None
        self.length = 0  # of all the text so far, released or not
        self._stops = {stop: stop for stop in stops}  # by how each may be spelled here
        self._stand_ins: dict[str, str] = {}
        self._include_stop = include_stop
        self._exempt = exempt
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def feed(
        self, data: bytes, *, final: bool = False, may_stop: bool = True, is_hidden: bool = False
    ) -> str:
        """Take a token's bytes, and return the text that can now be shown.

        A hidden token is never shown by itself, but it may be a stop string or a part of one.
        """
        added = self._decoder.decode(b"" if is_hidden else data, final)
        self.length += len(added)
        if is_hidden:
            added += self._stand_in(data.decode(errors="replace"))
        free, added = self._exempt(added, final) if self._exempt else ("", added)
        text = free + self._release(added, final=final, may_stop=may_stop)
        return _STAND_IN.sub("", text) if self._stand_ins else text

    def _release(self, added: str, *, final: bool, may_stop: bool) -> str:
        text = self._held + added
        if may_stop and (found := self._first_stop(text, len(self._held))):
            end, spelling = found
            self.stopped_by = self._stops[spelling]
            return text[: end - len(spelling)] + self.stopped_by * self._include_stop
        safe = (
            len(text)
            if final
            else min((partial_match(text, s) for s in self._stops), default=len(text))
        )
        self._held = text[safe:]
        return text[:safe]

    def _stand_in(self, token: str) -> str:
        if token not in self._stand_ins and token and any(token in each for each in self._stops):
            self._stand_ins[token] = chr(_FIRST_STAND_IN + len(self._stand_ins))
            self._stops |= {self._hidden(stop): stop for stop in self._stops.values()}
        return self._stand_ins.get(token, "")

    def _hidden(self, stop: str) -> str:
        for token, sign in self._stand_ins.items():
            stop = stop.replace(token, sign)
        return stop

    def _first_stop(self, text: str, old: int) -> tuple[int, str] | None:
        """The stop string that is completed first by the new text, and where it ends."""
        starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        ends = [(start + len(stop), stop) for start, stop in starts if start >= 0]
        return min(ends, key=lambda found: found[0], default=None)
