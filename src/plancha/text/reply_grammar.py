"""A grammar for a whole reply: free reasoning, and then an answer or tool calls."""

import json
import re
from collections.abc import Callable
from itertools import groupby

from plancha.text.dialects import HARMONY, HARMONY_ANSWER, MARKER
from plancha.text.tools import ReplyForm


class ReplyGrammar:
    """Writes Lark that refers to the grammars @answer and @arguments_0, @arguments_1, and so on.

    `special_id` gives the id of a marker that no pattern of text can match, or else None.
    """

    def __init__(self, form: ReplyForm, special_id: Callable[[str], int | None]) -> None:
        self._form = form
        self._special_id = special_id
        self._rules = [r"TEXT: /(.|\n)*/"]

    def write(self, *, has_answer: bool) -> str:
        form, style = self._form, self._form.dialect.calls
        endings = []
        if not form.must_call:
            answer = "@answer" if has_answer else "TEXT"
            if style is HARMONY and form.start != "answer":
                answer = f"{self._literal(HARMONY_ANSWER)} {answer}"
            elif not (has_answer or style.trigger):
                answer = r"/[^{\[\s](.|\n)*/"
            endings.append(answer)
        if form.functions:
            may_talk = style.trigger and style is not HARMONY and not (form.must_call or has_answer)
            lead = self._text_through(style.trigger) if may_talk else self._literal(style.trigger)
            endings.append(f"{lead} {self._calls()}")
        start = f"start: {self._reasoning()} ({' | '.join(endings)})"
        return "\n".join(["%llguidance {}", start, *self._rules])

    def _reasoning(self) -> str:
        thinking, start = self._form.dialect.thinking, self._form.start
        if not thinking or start == "answer":
            return ""
        gap = "" if self._form.dialect.calls is HARMONY else r'("\n" | "\n\n")?'
        rest = f"{self._text_through(thinking.closing)} {gap}"
        return rest if start == "thinking" else f"({self._literal(thinking.opening)} {rest})?"

    def _calls(self) -> str:
        style = self._form.dialect.calls
        named = (
            f"{self._head(name)} @arguments_{index}"
            for index, name in enumerate(self._form.functions)
        )
        self._rules.append(f"call: ({' | '.join(named)}) {self._literal(style.tail)}")
        more = ""
        if self._form.parallel and style.separator is not None:
            more = f"({self._literal(style.separator)} call)*"
        return f"{self._literal(style.opening)} call {more} {self._literal(style.closing)}"

    def _head(self, name: str) -> str:
        style = self._form.dialect.calls
        if not style.trigger:
            # The longest word that fits is taken, so an answer in JSON is only possible beside a
            # call if both are cut into the same words.
            words = re.findall(r'"[^"]*"|[:,] |.', style.head.replace("NAME", name))
            return " ".join(map(json.dumps, words))
        # The quote or marker after a name is kept apart from it, as one name may start another.
        around = map(self._literal, style.head.replace("WORD", "0").split("NAME"))
        return f" {json.dumps(name)} ".join(around)

    def _text_through(self, marker: str) -> str:
        first = next(filter(None, MARKER.split(marker)))
        if self._special_id(first) is not None:
            return f"TEXT {self._literal(marker)}"
        name = f"through_{len(self._rules)}"
        self._rules.append(f"{name}[lazy]: TEXT {json.dumps(first)}")
        return f"{name} {self._literal(marker.removeprefix(first))}"

    def _literal(self, text: str) -> str:
        return literal(text, self._special_id)


def literal(text: str, special_id: Callable[[str], int | None]) -> str:
    """Lark for fixed text. A run between special tokens is one lexeme, as the longest wins."""
    words: list[str] = []
    pieces = filter(None, MARKER.split(text))
    for is_text, run in groupby(pieces, lambda each: special_id(each) is None):
        if is_text:
            words.append(json.dumps("".join(run)))
        else:
            words += [f"<[{special_id(each)}]>" for each in run]
    return " ".join(words)
