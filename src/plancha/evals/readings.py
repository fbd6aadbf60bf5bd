"""Ways of scoring stored outputs. A reading is one choice on each of four axes."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from plancha.errors import PlanchaError, brief
from plancha.evals.evidence import Evidence, Observation
from plancha.evals.graders import GRADERS, words
from plancha.evals.number_answers import expected_number, has_answer, numbers
from plancha.toolkit.tables import read_unfenced

# For each axis, the choices that are admitted, each with the reason for admitting it.
Family = dict[str, dict[str, str]]


def _mean(values: Collection[Fraction]) -> Fraction:
    return sum(values, Fraction()) / (len(values) or 1)


_EXTRACTIONS: dict[str, Callable[[str, str], bool]] = {
    "last-number": GRADERS["number"],
    "first-number": lambda output, target: has_answer(numbers(output, target)[:1], target),
    "exact": GRADERS["exact"],
    "includes": lambda output, target: (
        f" {' '.join(words(target))} " in f" {' '.join(words(output))} "
    ),
}
REPEATS: dict[str, Callable[[Collection[Fraction]], Fraction]] = {
    "mean": _mean,
    "max": max,
    "min": min,
}
CHOICES = {
    "extraction": ("original", *_EXTRACTIONS),
    "errors": ("excluded", "wrong"),
    "averaging": ("micro", "macro"),
    "repeats": ("original", *REPEATS),
}
USUAL_FAMILIES: dict[str, Family] = {
    "primary": {
        "extraction": {"last-number": "the common way to mark a numeric answer"},
        "errors": {"wrong": "a user whose call fails has no answer"},
    },
    "review": {
        "extraction": {
            "first-number": "some models answer first and then explain",
            "exact": "a program that reads the output needs it bare",
            "includes": "a person who reads the output would find it",
        },
        "averaging": {"macro": "each group may matter equally"},
        "repeats": {"max": "a user can try again", "min": "a user may need it right every time"},
    },
}


class Reading(NamedTuple):
    """One way to score a log. The defaults are what the evaluation itself did."""

    extraction: str = "original"
    errors: str = "excluded"
    averaging: str = "micro"
    repeats: str = "original"

    def __str__(self) -> str:
        changes = [f"{k} {v}" for k, v in self._asdict().items() if v != self._field_defaults[k]]
        return ", ".join(changes) or "as reported"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuse a repeated key, of which PyYAML would keep only the last."""
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise ValueError(f"line {key.start_mark.line + 1} repeats {brief(name)}; join them")
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_families(path: Path) -> dict[str, Family]:
    try:
        found: Any = yaml.load(read_unfenced(path), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PlanchaError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    shape = f"{path} must map primary or review to axes, and each axis's choices to reasons"
    if not (isinstance(found, dict) and found and found.keys() <= USUAL_FAMILIES.keys()):
        raise PlanchaError(shape)
    for family in found.values():
        if not (
            isinstance(family, dict) and all(isinstance(each, dict) for each in family.values())
        ):
            raise PlanchaError(f"{shape}; it has {brief(family)}")
    return {name: found[name] for name in USUAL_FAMILIES if name in found}


def enumerate_readings(families: Iterable[Family]) -> list[Reading]:
    """Every combination of the families' choices. The original reading is always the first."""
    axes = {axis: [usual] for axis, usual in Reading._field_defaults.items()}
    for axis, choices in (item for family in families for item in family.items()):
        axes[axis] += [choice for choice in choices if choice not in axes[axis]]
    return list(itertools.starmap(Reading, itertools.product(*axes.values())))


class Scorer:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._marks: dict[str, list[Fraction | None]] = {}

    def score(self, reading: Reading) -> Fraction:
        observations = self._evidence.observations
        if reading.extraction not in self._marks:
            self._marks[reading.extraction] = [
                _mark(each, reading.extraction) for each in observations
            ]
        groups: dict[str, dict[str, list[Fraction]]] = defaultdict(lambda: defaultdict(list))
        for each, mark in zip(observations, self._marks[reading.extraction], strict=True):
            if mark is not None or reading.errors == "wrong":
                groups[each.group * (reading.averaging == "macro")][each.sample].append(
                    mark or Fraction()
                )
        combine = REPEATS[
            self._evidence.repeats if reading.repeats == "original" else reading.repeats
        ]
        return _mean([_mean(list(map(combine, samples.values()))) for samples in groups.values()])


def _mark(observation: Observation, extraction: str) -> Fraction | None:
    """A sample's score under an extraction, or its original one if that cannot apply."""
    targets: Sequence[str] = observation.targets
    if extraction.endswith("number"):
        targets = [target for target in targets if expected_number(target) is not None]
    if extraction == "original" or observation.output is None or not any(targets):
        return observation.score
    return Fraction(any(_EXTRACTIONS[extraction](observation.output, each) for each in targets))
