"""Numbers as people and spreadsheets write them, with a point or a comma before the fraction."""

import re
from collections.abc import Iterable
from decimal import Decimal

from plancha.errors import PlanchaError, brief
from plancha.toolkit.tables import SemicolonCell

# The values that a text may have, by the decimal mark that each assumes.
Values = dict[str, Decimal]

MARKS = ".,"
# These can only ever part groups of digits.
SPACERS = (
    "'\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
)


def _form(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"\d{{1,3}}(?P<gap>[{other} {SPACERS}])\d{{3}}(?:(?P=gap)\d{{3}})*"
    if other == ",":
        grouped += r"|\d\d?(?:,\d\d)+,\d{3}"  # as in India
    return re.compile(
        rf"(?P<sign>[-+]?)(?=\.?\d)(?P<whole>\d*|(?!0|.*[eE])(?:{grouped}))"
        rf"(?:[{mark}](?P<fraction>\d+))?(?:[eE](?P<power>[-+]?\d{{1,3}}))?"
    )


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def possible_values(text: str) -> Values:
    """A text's values by decimal mark: `0,125` has one, `1,125` has two, and a word has none."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if text.isdecimal():
        return dict.fromkeys(MARKS, Decimal(text))
    values = {}
    for mark, form in _FORMS.items():
        if parts := form.fullmatch(text):
            whole, fraction = re.sub(r"\D", "", parts["whole"]), parts["fraction"] or ""
            values[mark] = Decimal(f"{parts['sign']}{whole}.{fraction}e{parts['power'] or 0}")
    return values


def possible_counts(cell: object) -> Values:
    """A cell's possible whole values: `1.200` has one, but `1.000` has two."""
    values = possible_values(str(cell)).items()
    return {mark: each for mark, each in values if 0 <= each < 10**12 and each == int(each)}


def shown_marks(column: Iterable[Values]) -> set[str]:
    """The decimal marks of those numbers that can be read in only one way."""
    return {mark for values in column if len(values) == 1 for mark in values}


def disambiguate(cell: object, values: Values, shown: set[str], usual: str | None = ".") -> Decimal:
    """Choose a cell's value by the decimal mark that its column shows, or else the `usual` one."""
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    if not isinstance(cell, str):  # a number in JSON
        return values["."]
    if len(shown) == 1:
        return values[min(shown)]
    if usual and not shown and not isinstance(cell, SemicolonCell):
        return values[usual]
    raise ambiguity(cell, values)


def ambiguity(cell: str, values: Values) -> PlanchaError:
    small, large = sorted(values.values())
    plain = f"{small.normalize():f}" if small == int(small) else f"{small:f}0"
    return PlanchaError(
        f"{brief(cell)} could be {small.normalize():f} or {large:f}; write {plain} or {large:f}"
    )


def read_count(name: str, cell: object, shown: set[str]) -> int:
    if not (values := possible_counts(cell)):
        raise PlanchaError(f"{name} must be a whole number, not {brief(cell)}")
    try:
        # 2,000 is how many write a count, while 150.000 is how programs print 150.
        return int(disambiguate(cell, values, shown, "." if "," in str(cell) else None))
    except PlanchaError as error:
        raise PlanchaError(f"{name} {error}") from error
