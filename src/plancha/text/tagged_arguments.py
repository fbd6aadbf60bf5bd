"""Reading arguments that stand between tags. Nothing is escaped there, so a value may hold tags."""

import re
from collections.abc import Collection

from plancha.text.call_patterns import CallPatterns
from plancha.text.loose_json import Cursor, Malformed
from plancha.text.tool_schemas import Unquoted


def read_tagged(
    cursor: Cursor, patterns: CallPatterns, declared: Collection[str], *, is_cut: bool
) -> dict[str, Unquoted]:
    """Parse a call's tagged arguments. `is_cut` says that the model had not finished."""
    tags = patterns.style.tags
    assert tags is not None
    arguments = {}
    unseen = set(declared)
    while key := cursor.match(patterns.key):
        unseen.discard(name := key[1].strip())
        start = cursor.at
        end, cursor.at = _value_end(cursor, patterns, unseen, is_cut=is_cut)
        value = cursor.text[start:end].removeprefix("\n" * tags.head.endswith("\n"))
        if tags.has_cdata and value.startswith("<![CDATA[") and value.endswith("]]>"):
            value = value.removeprefix("<![CDATA[").removesuffix("]]>")
        arguments[name] = Unquoted(value.removesuffix("\n" * tags.tail.startswith("\n")))
    return arguments


def _value_end(
    cursor: Cursor, patterns: CallPatterns, unseen: Collection[str], *, is_cut: bool
) -> tuple[int, int]:
    """Where the value ends, and where reading goes on.

    A closing tag counts at once if what follows is right for it. Failing that, the last one does.
    """
    text, depth = cursor.text, 0  # of calls that the value quotes
    last: re.Match[str] | None = None
    quotes_a_call = False
    for mark in patterns.landmark.finditer(text, cursor.at):
        if mark["opening"] and last and not depth:
            return _around(last, patterns)
        if mark["opening"]:
            depth, quotes_a_call = depth + 1, True
        elif depth:
            depth -= bool(mark["end"])
        elif mark["key"]:  # perhaps the one before was left open
            key = patterns.key.match(text, mark.start())
            if key and key[1].strip() in unseen and text[mark.start() - 1] == "\n":
                return mark.start(), mark.start()
        elif mark["value_end"] and patterns.key.match(text, mark.end()):
            return mark.span()
        elif patterns.next_call.match(text, mark.end()) and (
            not is_cut or patterns.proper_end.match(text, mark.start())
        ):
            return _around(mark, patterns)
        else:
            last = mark
    if last and (not is_cut or patterns.proper_end.match(text, last.start())):
        return _around(last, patterns)
    if is_cut or quotes_a_call:
        cursor.at = len(text)
        raise Malformed
    return len(text), len(text)


def _around(mark: re.Match[str], patterns: CallPatterns) -> tuple[int, int]:
    """The start and end of a value's closing tag. The call's own closing tags stay unread."""
    closed = patterns.value_end.match(mark.string, mark.start())
    return mark.start(), closed.end() if closed else mark.start()
