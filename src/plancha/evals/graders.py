"""Whether a reply gives the expected answer."""

import json
import re
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from plancha.errors import PlanchaError, brief, first_line
from plancha.evals.number_answers import expected_number, has_answer, numbers

JUDGE = "judge"
_LEAST_F1 = 0.5


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def f1(reply: str, answer: str) -> float:
    ours, theirs = (
        Counter(word for word in words(each) if word not in ("a", "an", "the"))
        for each in (reply, answer)
    )
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


def _fits_schema(reply: str, schema: str) -> bool:
    from jsonschema.validators import validator_for
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    _, fence, rest = reply.partition("```")
    try:
        value = json.loads(rest.partition("```")[0].removeprefix("json") if fence else reply)
        # With a registry of its own, it fetches no reference from the network.
        return bool(
            validator_for(rules := json.loads(schema))(rules, registry=Registry()).is_valid(value)
        )
    except (ValueError, RecursionError):
        return False
    except Unresolvable as error:
        raise PlanchaError(f"a schema refers outside itself: {first_line(error)}") from error


def _same_text(reply: str, answer: str) -> bool:
    """Equality that ignores letter case, spacing, and surrounding quotes or a full stop."""
    return reply.strip("\"'.*` \n").casefold().split() == answer.strip("\"'.*` ").casefold().split()


GRADERS: dict[str, Callable[[str, str], bool]] = {
    "number": lambda reply, answer: has_answer(numbers(reply, answer)[-1:], answer),
    "exact": _same_text,
    "f1": lambda reply, answer: f1(reply, answer) >= _LEAST_F1,
    "regex": lambda reply, answer: bool(re.search(answer, reply)),
    "json": _fits_schema,
}


def usual_grader(answer: str) -> str:
    return answer and ("exact" if expected_number(answer) is None else "number")


def check_grader(name: str, answer: str) -> None:
    if name in ("", JUDGE):
        return
    if name not in GRADERS:
        raise PlanchaError(f"a grader is {', '.join(GRADERS)} or {JUDGE}, not {brief(name)}")
    if not answer:
        raise PlanchaError(f"the grader {name} needs an answer")
    if name == "number" and expected_number(answer) is None:
        raise PlanchaError(f"the answer {brief(answer)} is not a number")
    try:
        if name == "regex":
            re.compile(answer)
        if name == "json":
            _check_schema(json.loads(answer))
    except (re.error, ValueError, RecursionError, OverflowError) as error:
        raise PlanchaError(f"the answer is not valid for {name}: {first_line(error)}") from error


def _check_schema(schema: Any) -> None:
    if not find_spec("jsonschema"):
        raise PlanchaError("the grader json needs an extra: pip install 'plancha[lab]'")
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    if not isinstance(schema, dict):
        raise ValueError("a schema is a JSON object")
    try:
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise ValueError(error.message) from error
