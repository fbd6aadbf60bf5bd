"""Learning a model's notation for calls from how its chat template writes earlier ones."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from plancha.text.call_patterns import pieces
from plancha.text.dialects import HERMES, MARKER, CallStyle, Dialect, Tags
from plancha.text.messages import Turn
from plancha.text.probing import ANSWER, ASK, IDS, TOOLS, call, calling
from plancha.text.reply_parser import ReplyParser
from plancha.text.tools import ReplyForm, read_functions

# Renders messages, with the generation prompt or without.
Writer = Callable[[Sequence[Turn], bool], str]

_SIMPLE = {"zqkey": "zqvalue", "zqnumber": 735100}
_HARDER = {"zqkey": "12", "zqlist": ["a b"], "zqnumber": 3}
_ARGUMENTS = re.compile(r"zqkey(.*?)zqvalue(.*?)zqnumber(.*?)735100", re.DOTALL)
_ID = re.compile(rf"{'|'.join(IDS)}|(?<!\w)\d(?!\w)")


def learn_style(write: Writer, guess: Dialect, end_token: str) -> CallStyle:
    """The template's notation for calls, if it is not `guess` and can be parsed; else `guess`."""

    def reply(arguments: Turn, count: int) -> str:
        calls = [call("first", arguments, IDS[0]), call("second", arguments, IDS[1])][:count]
        return _reply(write, calling(*calls), guess, end_token)

    def reads(style: CallStyle) -> bool:
        text = reply(_HARDER, 1)
        form = ReplyForm(
            dialect=Dialect(None, style), start="answer", functions=read_functions(TOOLS)
        )
        parts = [text for _, text in ReplyParser(form).feed(text, final=True)]
        is_led = text.lstrip().startswith(style.trigger or "{")
        return is_led and parts == ["zqfirst", json.dumps(_HARDER)]

    if reads(guess.calls):
        return guess.calls
    learned = _style(reply(_SIMPLE, 1), reply(_SIMPLE, 2))
    return learned if learned and reads(learned) else guess.calls


def _reply(write: Writer, message: Turn, dialect: Dialect, end_token: str) -> str:
    """What a model would write for the message: after the prompt, and before the turn's end."""
    prompt, answer, whole = (
        write([ASK, *rest], not rest).partition(ASK["content"])[2]
        for rest in ([], [ANSWER], [message])
    )
    opening, _, ending = answer.partition(ANSWER["content"])
    short, long = sorted((_without_start(whole, each) for each in (prompt, opening)), key=len)
    # What an answer starts with is not a call's markup, unless a call has no other.
    whole = long if short.lstrip().startswith("zqfirst") else short
    if dialect.thinking:
        whole = whole.rpartition(dialect.thinking.closing)[2]
    rest, shared = _split_end(whole, ending)
    if end_token and end_token in rest:
        return rest.partition(end_token)[0]
    # A turn with calls may have an end token of its own.
    return rest if shared or not ending.strip() else "".join(pieces(whole)[:-1])


def _style(one: str, two: str) -> CallStyle | None:
    one, two = (_ID.sub("WORD", re.sub("zqfirst|zqsecond", "NAME", each)) for each in (one, two))
    if not (found := _ARGUMENTS.search(one)) or "NAME" not in one[: found.start()]:
        return None
    lead, between, ending = one[: found.start()], None, one[found.end() :]
    if len(around := _ARGUMENTS.split(two)[::4]) == 3:
        lead, between, ending = around
    tags, quote = None, ""
    if opening := re.search(r'\{\s*"?$', lead):
        mark = found[1].removeprefix('"').lstrip(": ")
        quote = "" if mark in ('"', "'") else mark
        lead, ending = lead[: opening.start()], ending.partition("}")[2]
        between = between and between.removesuffix(opening[0]).partition("}")[2]
    elif lead.endswith("("):
        ending = ending[ending.find(")") :]
        between = between and between[between.find(")") :]
    else:
        value_end, before_key = _split_end(found[2], lead)
        words = zip(pieces(found[1]), pieces(found[3]), strict=False)  # they may tell the type
        after_key = "".join(a if a == b else "WORD" for a, b in words)
        tags = Tags(f"{before_key}KEY{after_key}" + "\n" * found[1].endswith("\n"), value_end)
        lead, ending = _split_end(lead, before_key)[0], _without_start(ending, value_end)
        between = between and _split_end(_without_start(between, value_end), before_key)[0]

    start = lead.partition("NAME")[0].lstrip()
    marker = MARKER.search(start) or re.search(r"\w+=?", start)
    if not marker or (tags and not tags.tail.strip()):
        return None
    trigger, lead = start[: marker.end()], lead.lstrip()[marker.end() :]
    style = CallStyle(
        trigger, lead, ending, other_triggers=(HERMES.trigger,), tags=tags, quote=quote
    )
    if between is None:
        return style
    opening_text, head = _split_end(lead, between)
    between = _split_end(between, head)[0]
    closing = _without_start(ending, between)
    tail = ending[: len(ending) - len(closing)]
    separator = _without_start(between, tail)
    if "NAME" not in head:
        return style
    return replace(
        style, opening=opening_text, head=head, tail=tail, separator=separator, closing=closing
    )


def _shared(first: Sequence[str], second: Sequence[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [a for a, _ in takewhile(lambda pair: pair[0].strip() == pair[1].strip(), pairs)]


def _without_start(text: str, other: str) -> str:
    """The text, less the leading pieces that it shares with the other."""
    return text.removeprefix("".join(_shared(pieces(text), pieces(other))))


def _split_end(text: str, other: str) -> tuple[str, str]:
    """Split the text where the trailing pieces that it shares with the other begin."""
    own = pieces(text)
    rest = "".join(own[: len(own) - len(_shared(own[::-1], pieces(other)[::-1]))])
    return rest, text[len(rest) :] if len(rest) < len(text.rstrip()) else ""
