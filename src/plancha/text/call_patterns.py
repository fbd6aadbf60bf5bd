"""Regular expressions for a tool-call notation. They ignore white space between its pieces."""

import re
from collections.abc import Iterable
from functools import lru_cache

from plancha.text.dialects import COMMON_CLOSINGS, MARKER, PLACEHOLDER, CallStyle
from plancha.text.tools import NAME

_PIECE = re.compile(rf"{MARKER.pattern}|\w+|\S")
_WILDCARDS = {"NAME": NAME.pattern, "KEY": r'[^<>"\n]{1,128}?', "WORD": r"[\w-]{0,64}"}
SPACE = r"\s*+"


def pieces(markup: str) -> list[str]:
    """Split markup into placeholders, markers, words and signs, each with its leading space."""
    found: list[str] = []
    gap = ""
    for part in PLACEHOLDER.split(markup):
        at = 0
        for piece in _PIECE.finditer(part):
            found.append(gap + part[at : piece.end()])
            gap, at = "", piece.end()
        gap += part[at:]
    return found


def exactly(markup: str) -> str:
    """A pattern for all of the markup, with a group for each name or key."""
    stripped = (piece.strip() for piece in pieces(markup))
    return SPACE.join(
        f"({'?:' * (each == 'WORD')}{_WILDCARDS[each]})" if each in _WILDCARDS else re.escape(each)
        for each in stripped
    )


def some_of(*markups: str) -> re.Pattern[str]:
    """A pattern in which each piece of the markup is optional, as models leave some out."""
    optional = (f"(?:{SPACE}{exactly(piece)})?+" for each in markups for piece in pieces(each))
    return re.compile("".join(optional))


def any_of(markups: Iterable[str]) -> str:
    return "|".join(exactly(each) for each in markups if each.strip()) or "(?!)"


class CallPatterns:
    """The patterns that parse a call in `style`, in a reply whose calls are marked as in `own`."""

    def __init__(self, style: CallStyle, own: CallStyle) -> None:
        self.style = style
        self.head = re.compile(SPACE + exactly(style.head))
        self.tail = some_of(style.tail)
        self.starts_with_name = style.head.lstrip().startswith("NAME")
        if not (tags := style.tags):
            return
        first = pieces(style.tail)[:1]
        endings = [style.tail, *(each for each in first if each.strip().startswith("</"))]
        end = any_of([*endings, own.closing, *COMMON_CLOSINGS])
        trigger = any_of([own.trigger, *own.other_triggers])
        head = exactly(own.trigger * self.starts_with_name + style.head)
        key, value_end = exactly(tags.head), exactly(tags.tail)
        opening = rf"{head}{SPACE}(?={key}|{end}|\{{)|(?:{trigger}){SPACE}\{{"
        last = "" if style is own else f"{SPACE}(?:{any_of([own.closing, *COMMON_CLOSINGS])})"

        self.key = re.compile(SPACE + key)
        self.value_end = re.compile(value_end)
        self.call_end = re.compile(f"{SPACE}(?:{end})")
        self.proper_end = re.compile(value_end + SPACE + exactly(style.tail) + last)
        self.next_call = re.compile(rf"(?:{SPACE}(?:{end}))*+{SPACE}(?:{trigger}|{head}|\Z)")
        # What may be the end of a value.
        self.landmark = re.compile(
            f"(?P<opening>{opening})|(?P<key>{key})|(?P<end>(?:{value_end}{SPACE})?(?:{end})"
            f"(?:{SPACE}(?:{end}))*+)|(?P<value_end>{value_end})"
        )


call_patterns = lru_cache(maxsize=256)(CallPatterns)
