"""The number that an answer expects, and those that a reply has."""

import re
from decimal import Decimal
from typing import NamedTuple

from plancha.toolkit.numerals import SPACERS, Values, possible_values

_CURRENCY = "[$€£¥₹]"
_PERCENT = r"\s?\\?%"
_ANSWER = re.compile(rf"([-+]?)(?:{_CURRENCY} ?)?(\S.*?) ?(?:{_CURRENCY}|({_PERCENT}))?")
_IN_TEXT = re.compile(
    rf"(?:(?<![\w)])(-)\\?{_CURRENCY}?)?"
    rf"((?:(?<![\w.)])\.)?\d+(?:[.,{SPACERS}]\d+)*(?:[eE][-+]?\d{{1,3}}(?!\w))?)({_PERCENT})?"
)
_TIMES_TEN = re.compile(
    r"(?<=\d) ?(?:[x*·\N{MULTIPLICATION SIGN}]|\\times|\\cdot) ?10"
    r"(?:(?:\^|\*\*)(?:[{(]([-+]?\d+)[})]|([-+]?\d+))|(⁻?[⁰¹²³⁴-⁹]+))"
)
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")


class Number(NamedTuple):
    value: Decimal
    is_percent: bool = False


def answer_text(answer: str) -> str:
    """An answer's digits and sign. GSM8K gives its working, and then the number after ####."""
    parts = _ANSWER.fullmatch(_plain(answer.rpartition("####")[2].strip()))
    return parts[1] + parts[2] if parts else ""


def answer_values(answer: str) -> Values:
    return possible_values(answer_text(answer))


def expected_number(answer: str) -> Decimal | None:
    """An answer's value. `1,200` is 1200: `read_prompts` refuses it where it might not be."""
    return next(iter(answer_values(answer).values()), None)


def numbers(reply: str, answer: str = "") -> list[Number]:
    """The numbers in a reply, which may use the answer's decimal comma or spaces, as in 1 200."""
    text = _plain(reply)
    if " " in answer_text(answer):
        text = re.sub(r"(?<=\d) (?=\d{3}(?!\d))", "\N{THIN SPACE}", text)
    prefers_comma = list(answer_values(answer)) == [","]
    found = []
    for sign, digits, percent in _IN_TEXT.findall(text):
        *others, last = _values(sign + digits, "," if prefers_comma and "," in digits else ".")
        found += [*map(Number, others), Number(last, bool(percent))]
    return found


def has_answer(found: list[Number], answer: str) -> bool:
    """Whether a number that was found meets the answer. For 50%, any of 50%, 50 and 0.5 does."""
    if (expected := expected_number(answer)) is None:
        return False
    share = Number(expected.scaleb(-2)) if answer.rstrip().endswith("%") else None
    return any(each.value == expected or each == share for each in found)


def _values(digits: str, mark: str) -> list[Decimal]:
    """The digits' value, or several if they are a list like 1.5,2.5 or a date like 1.2.2025."""
    if values := possible_values(digits):
        return [values[mark] if mark in values else next(iter(values.values()))]
    pieces = digits.split(",") if "," in digits else re.findall(r"-?\d+", digits)
    return [value for piece in pieces for value in _values(piece, mark)]


def _plain(text: str) -> str:
    """The text, with typeset and LaTeX signs, digit groups and powers written plainly."""
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\,", "\N{THIN SPACE}")
    return _TIMES_TEN.sub(
        lambda power: "e" + "".join(power.groups("")).translate(_SUPERSCRIPTS), text
    )
