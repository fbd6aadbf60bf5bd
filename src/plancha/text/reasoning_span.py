"""Telling a reply's reasoning from its answer, ahead of the search for stop strings."""

from plancha.text.dialects import HARMONY_THINKING, ThinkTags
from plancha.text.scanner import Resumable, Scanner


class ReasoningSpan:
    """Finds a streamed reply's reasoning, with its markers and the white space around them."""

    def __init__(self, thinking: ThinkTags, *, is_open: bool, ends_before_closing: bool) -> None:
        self._scanner = Scanner()
        self._within: list[str] = []
        self._is_over = False
        self._reading = self._read(thinking, is_open, ends_before_closing)

    def divide(self, text: str, final: bool) -> tuple[str, str]:
        """The text within the span, and the text after it. Some may be held until that is known."""
        if self._is_over:
            return "", text
        scanner = self._scanner
        scanner.text += text
        scanner.has_ended = final
        self._is_over = next(self._reading, True) is True
        within = "".join(self._within)
        self._within.clear()
        return within, scanner.text if self._is_over else ""

    def _read(
        self, thinking: ThinkTags, is_open: bool, ends_before_closing: bool
    ) -> Resumable[None]:
        scanner, keep = self._scanner, self._within.append
        if not is_open:
            lead = yield from scanner.spaces()
            if not (yield from scanner.take(thinking.opening)):
                scanner.text = lead + scanner.text
                return
            keep(lead + thinking.opening)
        yield from scanner.before(keep, thinking.closing)
        if ends_before_closing:
            return
        keep(scanner.advance(len(thinking.closing)))
        if thinking is HARMONY_THINKING:  # the next message's header
            keep((yield from scanner.until(keep, "<|message|>")) or "")
        keep((yield from scanner.spaces()))
