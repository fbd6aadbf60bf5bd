"""Reading records from JSON, JSON Lines, or a table as a spreadsheet saves it."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from plancha.errors import PlanchaError, brief, first_line
from plancha.progress import format_bytes
from plancha.weights.settings import read_text

logger = logging.getLogger(__name__)

Json = dict[str, Any]
# Where a record is, for messages, and the record.
Record = tuple[str, Json]

MAX_FILE_BYTES = 1 << 30
_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 20
_TOTALS = re.compile(r"((grand )?totals?|sum):? *\t[\d\W]+", re.IGNORECASE)


class SemicolonCell(str):
    """A cell of a semicolon-separated table, whose decimal mark is likely to be a comma."""


class _LongFloat(float):
    """A JSON number that keeps its text, because it has more digits than a float holds."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _float(text: str) -> float:
    return float(text) if len(text) < 16 or repr(float(text)) == text else _LongFloat(text)


_DECODER = json.JSONDecoder(parse_float=_float)


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Add a place in a file to any error that is raised within."""
    try:
        yield
    except PlanchaError as error:
        raise PlanchaError(f"{place}: {error}") from error


def warn_of_rows(remarks: Sequence[str]) -> None:
    """Log one warning for rows with the same fault: the first, and a count of the rest."""
    if remarks:
        more = f" (and {len(remarks) - 1} more like it)" * (len(remarks) > 1)
        logger.warning("%s%s", remarks[0], more)


def read_records(path: Path, known: Collection[str]) -> list[Record]:
    """A file's records, with snake-case keys. A table's header is the row with `known` names."""
    text = read_unfenced(path)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*[\[{\]])", text):
        return json_records(text, path)
    csv.field_size_limit(MAX_FILE_BYTES)
    headers = {each: _header(text, each, known) for each in _SEPARATORS}
    most = max(score for score, _ in headers.values())
    if not most:
        raise PlanchaError(f"{path} has no header with any of these: {', '.join(known)}")
    # A lone column has no separator to go by, so the one is taken that leaves its rows whole.
    faults = []
    for separator, (score, row) in headers.items():
        try:
            if score == most:
                return _without_total(list(_table(text, separator, row, path)))
        except PlanchaError as error:
            faults.append(error)
    raise faults[0]


def read_file(path: Path, most: int = MAX_FILE_BYTES) -> str:
    try:
        if path.stat().st_size > most:
            raise PlanchaError(f"{path} is over {format_bytes(most)}; give a part of it")
        return read_text(path)
    except OSError as error:
        raise PlanchaError(f"cannot read {path}: {first_line(error)}") from error


def read_unfenced(path: Path) -> str:
    """A file's text, without the Markdown fence that a chat model puts around it."""
    text = read_file(path)
    return text[text.find("\n") :].rstrip().removesuffix("```") if text.startswith("```") else text


def json_records(text: str, path: Path) -> list[Record]:
    if text.lstrip().startswith("["):
        found = [(f"{path}, item {n}", each) for n, each in enumerate(_parse(text, str(path)), 1)]
    else:
        lines = ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1))
        found = [(place, _parse(line, place)) for place, line in lines if line.strip()]
    return [(place, lowered(record, place)) for place, record in found]


def lowered(record: object, place: str) -> Json:
    if not isinstance(record, dict):
        raise PlanchaError(f"{place} should have a JSON object, not {brief(record)}")
    # pandas marks a gap with NaN, which is the one value that differs from itself.
    return {_name(key): each for key, each in record.items() if each is not None and each == each}


def _name(heading: str) -> str:
    return "_".join(heading.lower().replace("-", " ").split())


def _parse(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise PlanchaError(f"{place} is not valid JSON: {first_line(error)}") from error


def _header(text: str, separator: str, known: Collection[str]) -> tuple[int, int]:
    """How many known names the likeliest header has, and its index among the rows with text."""
    rows = (
        row for row in csv.reader(io.StringIO(text), delimiter=separator) if "".join(row).strip()
    )
    scores = [sum(_name(cell) in known for cell in row) for row in islice(rows, _MAX_TITLE_ROWS)]
    return max(scores, default=0), scores.index(max(scores)) if scores else 0


def _table(text: str, separator: str, header: int, path: Path) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    rows = islice((row for row in reader if "".join(row).strip()), header, None)
    kind = SemicolonCell if separator == ";" else str
    try:
        names = list(map(_name, next(rows)))
        if len(set(named := list(filter(None, names)))) < len(named):
            raise PlanchaError(f"{path} has two columns of the same name")
        for row in rows:
            place = f"{path}, line {reader.line_num}"
            if "".join(row[len(names) :]).strip():
                raise PlanchaError(f"{place} has more cells than the header; is a quote missing?")
            cells = {n: kind(cell) for n, cell in zip(names, row, strict=False) if cell.strip()}
            if separator == "," and (split := _split_number(names, row)):
                raise PlanchaError(
                    f"{place}: {brief(split)} runs into a column with no name; quote it"
                )
            if list(map(_name, row)) != names:  # files that were joined repeat their header
                yield place, cells
    except csv.Error as error:
        raise PlanchaError(f"{path}, line {reader.line_num} is badly quoted: {error}") from error


def _without_total(records: list[Record]) -> list[Record]:
    place, cells = records[-1] if len(records) > 1 else ("", {})
    if not _TOTALS.fullmatch("\t".join(cells.values()).strip()):
        return records
    logger.warning("%s is a row of totals, and is left out", place)
    return records[:-1]


def _split_number(names: list[str], row: list[str]) -> str | None:
    """A number such as 1,200 that its comma split over two cells, if the row has one."""
    for index in range(1, min(len(names), len(row))):
        if names[index - 1] and not names[index]:
            pair = f"{row[index - 1]},{row[index]}"
            if re.fullmatch(r"-?\d+,\d+(\.\d+)?", pair):
                return pair
    return None
