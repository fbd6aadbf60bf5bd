"""When a trace's requests came: numbers in any unit of time, or dates."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from functools import lru_cache

from plancha.errors import PlanchaError, brief
from plancha.toolkit.numerals import disambiguate, possible_values, shown_marks
from plancha.toolkit.tables import Record, errors_at

logger = logging.getLogger(__name__)

# A place in the file, and the cell that is there.
Cell = tuple[str, object]

_SECONDS = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-9": "ns nanos nanoseconds",
        "1e-6": "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec micros microseconds",
        "1e-3": "ms msec millis milliseconds",
        "1": "s sec secs seconds",
        "60": "min minutes",
        "3600": "h hours",
        "86400": "days",
    }.items()
    for name in names.split()
}
# The names that the column may have, each with the unit that it states.
TIME_KEYS = {"timestamp": "", "timestamp_utc": "", "timestamp_(utc)": ""} | {
    f"timestamp{form.format(unit)}": unit
    for unit in _SECONDS
    for form in ("_{}", "{}", "_in_{}", "_({})", "({})", "_[{}]", "[{}]")
    if form.format(unit) != "s"
}
_UNIT_LETTERS = "".join(set("".join(_SECONDS)))
_NAME_THE_UNIT = "name the column timestamp_s, timestamp_ms, timestamp_us or timestamp_ns"
# From 2001 to 2096, in seconds. No time in one unit falls there in another.
_UNIX_TIMES = 10**9, 4 * 10**9
# From 2020 to 2050.
_SPREADSHEET_DAYS = range(43_831, 54_789)
# Traffic that seems thinner than a request a minute is more likely timed in a smaller unit.
_LONGEST_GAP = 60
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+(09|1\d)")
_DAY_FORMS = [
    *(form + year for form in ("%m/%d/", "%d/%m/", "%d.%m.", "%d-%b-") for year in ("%Y", "%y")),
    *("%Y/%m/%d", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
]
_CLOCK_FORMS = "%H:%M:%S", "%H:%M:%S.%f", "%H:%M", "%I:%M:%S %p", "%I:%M:%S.%f %p", "%I:%M %p"


def span_of(records: Sequence[Record]) -> float | None:
    """Seconds from the first request to the last, if they have times."""
    if not (keys := {key for _, fields in records for key in fields if key in TIME_KEYS}):
        return None
    key = max(sorted(keys), key=lambda each: bool(TIME_KEYS[each]))
    cells = [(place, fields.get(key, "")) for place, fields in records]
    if not possible_values(_split(cells[0][1])[0]):
        return _span_of_dates(cells)
    # Mooncake's traces count milliseconds from their start.
    is_mooncake = any("hash_ids" in fields for _, fields in records)
    return float(_span_of_numbers(cells, TIME_KEYS[key], is_mooncake))


def _split(cell: object) -> tuple[str, str]:
    """The number and its unit, if it has one."""
    text = str(cell).strip().lower()
    number = text.rstrip(_UNIT_LETTERS)
    return (number, unit) if (unit := text[len(number) :]) in _SECONDS else (text, "")


def _span_of_numbers(cells: Sequence[Cell], stated: str, is_mooncake: bool) -> Decimal:
    texts, units = zip(*(_split(cell) for _, cell in cells), strict=True)
    column = list(map(possible_values, texts))
    shown, times = shown_marks(column), []
    for (place, cell), values, unit in zip(cells, column, units, strict=True):
        with errors_at(place):
            if not values:
                raise PlanchaError(
                    f"timestamp must be a number, as the first is, not {brief(cell)}"
                )
            if _ROUNDED.fullmatch(str(cell).strip()):
                raise PlanchaError(
                    f"timestamp {brief(cell)} was rounded by a spreadsheet; save all its digits"
                )
            if not stated and bool(unit) != bool(units[0]):
                raise PlanchaError(f"timestamp {brief(cell)} differs; give all or none a unit")
            number = disambiguate(cell, values, shown, None if "," in str(cell) else ".")
        times.append(number * _SECONDS[unit or stated or "s"])
    span = max(times) - min(times)
    return span if stated or units[0] else span * _unit_of(cells, times, is_mooncake)


def _unit_of(cells: Sequence[Cell], times: Sequence[Decimal], is_mooncake: bool) -> Decimal:
    """The unit, in seconds, of timestamps that state none."""
    first, last = min(times), max(times)
    for unit in map(_SECONDS.__getitem__, ("s", "ms", "us", "ns")):
        if _UNIX_TIMES[0] <= first * unit and last * unit < _UNIX_TIMES[1]:
            return unit
    (early, earliest), (late, latest) = cells[times.index(first)], cells[times.index(last)]
    if last >= _UNIX_TIMES[0]:
        doubt = f"and {brief(earliest)} at {early} are not Unix times in one unit"
    elif is_mooncake:
        return _SECONDS["ms"]
    elif int(first) in _SPREADSHEET_DAYS and last - first < 366:
        doubt = "could be seconds or a spreadsheet's days (timestamp_days)"
    elif last - first > _LONGEST_GAP * (len(times) - 1):
        doubt = "could be seconds or a smaller unit"
    else:
        logger.info("The timestamps state no unit, so they are read as seconds")
        return _SECONDS["s"]
    raise PlanchaError(
        f"{late}: timestamp {brief(latest)} {doubt}; {_NAME_THE_UNIT}, or give --rate"
    )


def _span_of_dates(cells: Sequence[Cell]) -> float:
    """The seconds that the dates span. Every date format that fits all rows must agree on it."""
    by_form: dict[str, list[datetime]] = {form: [] for form in ("", *_DAY_FORMS)}
    for place, cell in cells:
        read = {form: date for form in by_form if (date := _date(str(cell).strip(), form))}
        if not read:
            raise PlanchaError(
                f"{place}: timestamp must be like 2025-01-31 12:00:00 in every row, "
                f"or a number in every row, not {brief(cell)}"
            )
        by_form = {form: by_form[form] for form in read}
        for form, dates in by_form.items():
            dates.append(read[form])
            if bool(dates[0].tzinfo) != bool(read[form].tzinfo):
                raise PlanchaError(
                    f"{place}: timestamp {brief(cell)} differs; give all or none a time zone"
                )
    spans = {(max(dates) - min(dates)).total_seconds() for dates in by_form.values()}
    if len(spans) > 1:
        raise PlanchaError(
            f"{place}: timestamp {brief(cell)} could have the day or the month first; "
            "write it like 2025-01-31 12:00:00, or give --rate"
        )
    return spans.pop()


def _date(text: str, day_form: str) -> datetime | None:
    """Parse a date whose day is written as `day_form`, or in ISO 8601 if there is none."""
    with suppress(ValueError):
        if not day_form:
            if text.isdecimal():  # which Python would take for a day
                return None
            return datetime.fromisoformat(re.sub(r" ?(UTC|GMT|z)$", "Z", text))
        day, clock = re.split(r",? (?=\d\d?:)", text)
        return datetime.combine(_day(day, day_form), _clock(clock))
    return None


@lru_cache
def _day(text: str, form: str) -> datetime:
    return datetime.strptime(text, form)


def _clock(text: str) -> time:
    for form in _CLOCK_FORMS:
        with suppress(ValueError):
            return datetime.strptime(text.replace(",", "."), form).time()
    raise ValueError(text)
