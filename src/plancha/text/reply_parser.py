"""Sorting a reply into reasoning, content and tool calls as it arrives."""

import re
from functools import partial
from typing import Literal, NamedTuple

from plancha.text.call_syntax import Call, CallReader
from plancha.text.dialects import HARMONY, ThinkTags
from plancha.text.scanner import Resumable, Scanner
from plancha.text.tools import ReplyForm

Kind = Literal["reasoning", "content", "call", "arguments"]

# How far past a marker to look, first for the start of a call and then for a tool's name.
_GLANCE, _LOOK = 40, 256


class Part(NamedTuple):
    """A piece of a parsed reply. A `call` has a name, and the `arguments` after it its JSON."""

    kind: Kind
    text: str


class ReplyParser:
    """A streaming parser, whose parts join to the same reply however the text was cut.

    Text is held back from where a call seems to begin, as only its end can show that it is whole
    and valid. What turns out to be no call stays as text. White space next to a marker is dropped.
    """

    def __init__(self, form: ReplyForm, *, expects_json: bool = False) -> None:
        self.calls = 0
        self._form = form
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._held: list[str] = []  # white space, until it is known whether a marker follows
        self._said = ""  # the end of the reasoning or the content so far
        self._is_trimming = False
        self._is_cut = False
        self._reader = CallReader(form, expects_json=expects_json)
        self._reading = self._read_channels() if form.dialect.calls is HARMONY else self._read()

    def feed(self, text: str, *, final: bool = False, is_cut: bool = False) -> list[Part]:
        """Parse more text. `is_cut` says that a limit or a stop string ended it."""
        self._is_cut = is_cut
        # Each step of the scanner copies what is left of its text, so that is kept short.
        for start in range(0, len(text) or 1, _LOOK):
            self._scanner.text += text[start : start + _LOOK]
            self._scanner.has_ended = final and start + _LOOK >= len(text)
            next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Resumable[None]:
        if self._form.dialect.thinking and self._form.start != "answer":
            yield from self._read_reasoning(self._form.dialect.thinking)
        yield from self._read_text("content")
        if not self.calls:
            self._emit("content", "".join(self._held))

    def _read_reasoning(self, thinking: ThinkTags) -> Resumable[None]:
        lead = yield from self._scanner.spaces()
        if not (yield from self._scanner.take(thinking.opening)) and self._form.start == "before":
            self._say("content", lead)
            return
        self._is_trimming = True
        yield from self._read_text("reasoning", thinking.closing)
        self._held, self._said, self._is_trimming = [], "", True

    def _read_text(self, kind: Kind, *closing: str) -> Resumable[None]:
        scanner, say = self._scanner, partial(self._say, kind)
        while found := (yield from scanner.before(say, *closing, *self._reader.starts)):
            if found in closing:
                scanner.advance(len(found))
                return
            if (yield from self._is_at_call()):
                pieces: list[str] = []
                is_closed = yield from scanner.until(pieces.append, *closing)
                # A call within reasoning is only a thought, unless the model ended its turn there.
                if is_closed or (closing and self._is_cut):
                    say("".join(pieces))
                else:
                    self._sort(kind, "".join(pieces))
                return
            say(scanner.advance(1))

    def _is_at_call(self) -> Resumable[bool]:
        if not self._reader.may_start((yield from self._scanner.ahead(_GLANCE)), self._said):
            return False
        return self._reader.may_name_a_tool((yield from self._scanner.ahead(_LOOK)))

    def _sort(self, kind: Kind, text: str) -> None:
        for piece in self._reader.read(text, self._said, is_cut=self._is_cut):
            if isinstance(piece, str):
                self._say(kind, piece)
            else:
                self._call(piece)
                self._held, self._is_trimming = [], kind == "reasoning" or not self._said
                if kind == "reasoning":
                    kind, self._said = "content", ""

    def _read_channels(self) -> Resumable[None]:
        """Parse gpt-oss's reply: a run of messages, each with a header that says what it is."""
        header = "<|channel|>final" if self._form.start == "answer" else None
        while (header := header or (yield from self._read_header())) is not None:
            kind: Kind = "reasoning" if "<|channel|>analysis" in header else "content"
            if recipient := re.search(r"to=(?:functions\.)?([\w.:/-]+)", header):
                yield from self._read_channel_call(kind, recipient)
            else:
                yield from self._scanner.until(partial(self._emit, kind), "<|end|>", "<|return|>")
            header = None

    def _read_header(self) -> Resumable[str | None]:
        pieces: list[str] = []
        has_message = yield from self._scanner.until(pieces.append, "<|message|>")
        header = "".join(pieces)
        if not has_message and "<|" not in header:  # no header at all
            self._emit("content", header)
        return header if has_message else None

    def _read_channel_call(self, kind: Kind, recipient: re.Match[str]) -> Resumable[None]:
        pieces: list[str] = []
        call = None
        # The arguments may quote a marker.
        while marker := (yield from self._scanner.until(pieces.append, "<|end|>", "<|call|>")):
            if (yield from self._scanner.ahead(2)) in ("", "<|"):
                break
            pieces.append(marker)
        text = "".join(pieces)
        if recipient[1] in self._form.functions:
            call = self._reader.call(recipient[1], text, is_cut=self._is_cut and not marker)
        if call:
            self._call(call)
        else:
            self._emit(kind, f"{recipient[0]} {text}")

    def _call(self, call: Call) -> None:
        if self._form.parallel or not self.calls:
            self.calls += 1
            self._parts += [Part("call", call.name), Part("arguments", call.arguments)]

    def _say(self, kind: Kind, text: str) -> None:
        text = text.lstrip() if self._is_trimming else text
        if words := text.rstrip():
            self._emit(kind, said := "".join([*self._held, words]))
            self._held, self._said, self._is_trimming = [], (self._said + said)[-2:], False
        self._held.append(text[len(words) :])

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))
