"""Prompt sets that need no file. Recorded runs depend on them, so they must never change."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import TypeVar

from plancha.evals.prompts import Prompt

T = TypeVar("T")

# Prompts in each workload, and facts in a passage to recall from.
SETS = {"quick": (100, 30), "full": (400, 200)}

# fmt: off
_NAMES = ("Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jun", "Kofi",
          "Lena", "Mateo", "Nia", "Omar", "Priya")
_CITIES = ("Lima", "Oslo", "Cairo", "Perth", "Quito", "Turin", "Accra", "Hanoi", "Porto", "Kyoto",
           "Dakar", "Riga")
_THINGS = ("apples", "pencils", "stamps", "coins", "books", "shells", "marbles", "tickets",
           "buttons", "candles")
# fmt: on
_PROBLEMS: dict[str, Callable[[int, int, int], int]] = {
    "{who} has {a} {things}, buys {b} more and gives away {c}. How many are left?": (
        lambda a, b, c: a + b - c
    ),
    "{who} has {c} boxes of {b} {things}, and {a} loose ones. How many is that in all?": (
        lambda a, b, c: c * b + a
    ),
    "{who} has {a} {things}. A friend has {b} more than that. How many have they together?": (
        lambda a, b, c: 2 * a + b
    ),
    "{who} gets {a} {things} a day for {c} days, and then loses {b}. How many are left?": (
        lambda a, b, c: a * c - b
    ),
}
_QUESTIONS_ON_A_PASSAGE = 10


class _Rng:
    """Random choices built on `random()`, the one method that is stable across Python versions."""

    def __init__(self, seed: str) -> None:
        self._rng = random.Random(seed)

    def pick(self, among: Sequence[T]) -> T:
        return among[int(self._rng.random() * len(among))]


def built_in(name: str) -> list[Prompt]:
    size, facts = SETS[name]
    makers = (_arithmetic(_Rng("sums")), _extraction(_Rng("notes")), _json(_Rng("json")))
    return [
        prompt
        for maker in (*makers, _recall(_Rng("recall"), facts))
        for prompt in islice(_distinct(maker), size)
    ]


def word_problems(size: int, *, held_out: bool) -> list[Prompt]:
    """Generated word problems. The held-out ones share none with the others."""
    problems = islice(_distinct(_word_problems(_Rng("problems"))), int(held_out), None, 2)
    return list(islice(problems, size))


def _distinct(prompts: Iterator[Prompt]) -> Iterator[Prompt]:
    seen = set()
    for prompt in prompts:
        if prompt not in seen:
            seen.add(prompt)
            yield prompt


def _arithmetic(rng: _Rng) -> Iterator[Prompt]:
    while True:
        a, b = rng.pick(range(11, 400)), rng.pick(range(2, 60))
        sign, result = rng.pick([("+", a + b), ("-", a - b), ("*", a * b)])
        yield Prompt(
            f"What is {a} {sign} {b}? Give only the number.",
            str(result),
            "arithmetic",
            "number",
            32,
        )


def _extraction(rng: _Rng) -> Iterator[Prompt]:
    while True:
        who, start, end = rng.pick(_NAMES), rng.pick(_CITIES[:6]), rng.pick(_CITIES[6:])
        note = f"{who} sent {rng.pick(range(2, 90))} {rng.pick(_THINGS)} from {start} to {end}."
        question, answer = rng.pick([("sender", who), ("origin", start), ("destination", end)])
        text = f"{note}\nWhat is the {question}? Answer in one word."
        yield Prompt(text, answer, "extraction", "f1", 16)


def _json(rng: _Rng) -> Iterator[Prompt]:
    while True:
        facts = {
            "name": rng.pick(_NAMES),
            "age": rng.pick(range(18, 80)),
            "city": rng.pick(_CITIES),
        }
        schema = {
            "type": "object",
            "required": list(facts),
            "properties": {key: {"const": value} for key, value in facts.items()},
        }
        text = "{name} is {age} and lives in {city}.".format_map(facts)
        text += " Give this as JSON with the keys name, age and city, and nothing else."
        yield Prompt(text, json.dumps(schema), "json", "json", 48)


def _recall(rng: _Rng, facts: int) -> Iterator[Prompt]:
    for first in count(100, facts):
        codes = {locker: rng.pick(range(1000, 10_000)) for locker in range(first, first + facts)}
        passage = "\n".join(f"Locker {locker} opens with {code}." for locker, code in codes.items())
        for _ in range(_QUESTIONS_ON_A_PASSAGE):
            locker = rng.pick(list(codes))
            text = f"{passage}\n\nWhat does locker {locker} open with? Give only the code."
            yield Prompt(text, str(codes[locker]), "recall", "number", 24)


def _word_problems(rng: _Rng) -> Iterator[Prompt]:
    while True:
        text, solve = rng.pick(list(_PROBLEMS.items()))
        a, b, c = rng.pick(range(23, 99)), rng.pick(range(12, 40)), rng.pick(range(3, 10))
        problem = text.format(who=rng.pick(_NAMES), things=rng.pick(_THINGS), a=a, b=b, c=c)
        yield Prompt(problem, str(solve(a, b, c)), "word problems", "number", 256)
