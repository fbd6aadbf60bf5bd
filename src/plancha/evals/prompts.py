"""Prompts, with what a good answer is."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from plancha.errors import PlanchaError, brief
from plancha.evals.graders import check_grader, usual_grader
from plancha.evals.number_answers import answer_text, answer_values
from plancha.toolkit.numerals import ambiguity, possible_counts, read_count, shown_marks
from plancha.toolkit.tables import SemicolonCell, errors_at, read_file, read_records, warn_of_rows

_COLUMNS = ("prompt", "question", "answer", "workload", "grader", "max_tokens")
# As Excel shows a number of 12 digits or more.
_ROUNDED = re.compile(r"-?\d[.,]\d{5}E\+(1[1-9]|[2-9]\d)")


@dataclass(frozen=True)
class Prompt:
    prompt: str
    answer: str = ""
    workload: str = "prompts"
    grader: str = ""  # with none, it has no label
    max_tokens: int = 512


def read_prompts(path: Path, grader: str | None = None, max_tokens: int = 512) -> list[Prompt]:
    """Read a table, or a .txt with a prompt a line. `grader` and `max_tokens` are defaults."""
    if path.suffix.lower() == ".txt":
        lines = enumerate(read_file(path).split("\n"), 1)
        records = [(f"{path}, line {n}", {"prompt": line}) for n, line in lines if line.strip()]
    else:
        records = read_records(path, _COLUMNS)
    if not records:
        raise PlanchaError(f"{path} has no prompts")
    answers = (str(fields.get("answer", "")) for _, fields in records)
    answer_marks = shown_marks(map(answer_values, answers))
    length_marks = shown_marks(possible_counts(each.get("max_tokens")) for _, each in records)
    prompts, padded = [], []
    for place, fields in records:
        text = fields.get("prompt", fields.get("question"))
        if not (isinstance(text, str) and text.strip()):
            raise PlanchaError(f"{place} has no prompt; it has {brief(list(fields))}")
        named = str(fields.get("grader") or grader or "").strip().lower()
        with errors_at(place):
            answer, name = _answer_and_grader(fields.get("answer", ""), named, answer_marks)
            length = read_count("max_tokens", fields.get("max_tokens", max_tokens), length_marks)
            if not length:
                raise PlanchaError("max_tokens must be a positive whole number, not 0")
        if not named and re.fullmatch(r"0\d+", answer):
            padded.append(
                f"{place}: the answer {brief(answer)} is graded as a number, without its "
                "leading zeros; if it is a code, use the grader exact"
            )
        workload = str(fields.get("workload", Prompt.workload)).strip()
        prompts.append(Prompt(text.strip(), answer, workload, name, length))
    warn_of_rows(padded)
    return prompts


def digest(prompts: Sequence[Prompt]) -> str:
    return hashlib.sha256(json.dumps(list(map(astuple, prompts))).encode()).hexdigest()


def _answer_and_grader(cell: object, named: str, shown: set[str]) -> tuple[str, str]:
    answer = str(cell).strip() if isinstance(cell, str | float) else json.dumps(cell)
    check_grader(grader := named or usual_grader(answer), answer)
    if grader == "number" and isinstance(cell, str):
        _check_number(cell, shown)
    return answer, grader


def _check_number(answer: str, shown: set[str]) -> None:
    """Refuse a rounded or ambiguous answer, since a run stores it as typed, without its file."""
    values = answer_values(answer)
    if _ROUNDED.fullmatch(answer.strip()):
        raise PlanchaError(
            f"the answer {brief(answer)} looks rounded by a spreadsheet; "
            "save all its digits, or write a small e if it is exact"
        )
    may_use_commas = "," in shown or (isinstance(answer, SemicolonCell) and not shown)
    if may_use_commas and len(set(values.values())) > 1:
        raise PlanchaError(f"the answer {ambiguity(answer_text(answer), values)}")
