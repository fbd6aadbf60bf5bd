"""How a config declares a field once: for its flag, for `LLM`, for its check and for the manual."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from plancha.errors import ModelError, brief

T = TypeVar("T")


class Rule(NamedTuple):
    text: str  # it completes "x must be ..."
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Flag:
    help: str
    parse: Callable[[Any], Any] | None = None  # by default, the type of the field's default
    choices: Sequence[str] = ()
    rule: Rule | None = None
    metavar: str | None = None
    short: str | None = None
    variable: str | None = None  # of the environment
    default_text: str | None = None  # where the default is worked out at start-up
    page: str | None = None  # of the manual, which says more
    is_secret: bool = False


def flag(default: T, help: str, **details: Any) -> T:
    """A field of a config. The details are those of `Flag`."""
    about = Flag(help, **details)
    start: Any = {"default_factory": dict} if default == {} else {"default": default}
    declared: T = field(**start, repr=not about.is_secret, metadata={"flag": about})
    return declared


@dataclass(frozen=True)
class PartConfig:
    """The settings of one part. Each field is checked against its own choices and rule."""

    def __post_init__(self) -> None:
        for each in fields(self):
            about, value = each.metadata.get("flag"), getattr(self, each.name)
            if about is None or value is each.default:
                continue
            rule = one_of(about.choices) if about.choices else about.rule
            if rule and not rule.holds(value):
                raise ModelError(f"{each.name} must be {rule.text}, not {brief(value)}")


def one_of(choices: Sequence[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", choices.__contains__)


def whole(least: int, most: int | None = None) -> Rule:
    return Rule(
        f"a whole number from {least} {f'to {most}' if most else 'up'}",
        lambda value: type(value) is int and least <= value <= (most or value),
    )


def number(text: str, holds: Callable[[float], bool]) -> Rule:
    return Rule(text, lambda value: isinstance(value, int | float) and holds(value))


SECONDS = number("a positive number of seconds", lambda value: value > 0)


def size(text: str | int) -> int:
    """A number as vLLM reads it: 1k is 1000 and 1K is 1024, and so on for m and g."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])|\d+(?:_\d+)*", str(text))
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 8k or 2G")
    if not match[2]:
        return int(text)
    base: int = 1024 if match[2].isupper() else 1000
    return int(Decimal(match[1]) * base ** ("kmg".index(match[2].lower()) + 1))


def json_object(text: str | dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value := json.loads(text) if isinstance(text, str) else text, dict):
        raise ValueError("it must be a JSON object")
    return value
