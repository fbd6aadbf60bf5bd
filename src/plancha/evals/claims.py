"""Which claims an evaluation's stored evidence supports, after the Inspect Evals census."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from plancha.evals.evidence import Evidence
from plancha.evals.intervals import wilson
from plancha.evals.readings import CHOICES, REPEATS, Family, Reading, Scorer, enumerate_readings
from plancha.toolkit.tables import Json

KINDS = ("score", "winner", "order", "pair")
Scores = Mapping[str, Fraction]


class Stop(NamedTuple):
    gate: str
    missing: str


@dataclass(frozen=True)
class Query:
    families: Mapping[str, Family]  # each also admits the choices of those before it
    kinds: Sequence[str] = ()  # by default, all that the number of models allows
    models: Sequence[str] = ()  # by default, all
    frozen: Mapping[str, str] = field(default_factory=dict)  # the hashes that files must have


def examine(logs: Sequence[Evidence], query: Query) -> Json:
    """Report which claims one task's logs support, or the first gate that they fail."""
    counts = Counter(log.model for log in logs)
    named = {
        log.model if counts[log.model] == 1 and log.model else str(log.path): log for log in logs
    }
    chosen = {name: log for name, log in named.items() if name in (query.models or named)}
    result: Json = {"task": logs[0].task, "sha256": {str(log.path): log.sha256 for log in logs}}
    if stop := next(_stops(named, chosen, query), None):
        return result | {"stop": stop._asdict()}

    scorers = {name: Scorer(log) for name, log in chosen.items()}
    result["models"] = {}
    for name, log in chosen.items():
        count = len({each.sample for each in log.observations if each.score is not None})
        score = float(scorers[name].score(Reading()))
        result["models"][name] = {
            "score": score,
            "samples": count,
            "interval": wilson(score * count, count),
        }
    result["families"] = {}
    for size, name in enumerate(query.families, 1):
        readings = enumerate_readings(list(query.families.values())[:size])
        table = {each: {who: scorers[who].score(each) for who in chosen} for each in readings}
        claims = [_verdict(claim, ask, table) for claim, ask in _claims(list(chosen), query.kinds)]
        result["families"][name] = {"readings": len(readings), "claims": claims}
    return result


def _stops(
    named: Mapping[str, Evidence], chosen: Mapping[str, Evidence], query: Query
) -> Iterator[Stop]:
    """The gates that the logs fail, in order. Each check may rely on those before it."""
    for log in named.values():
        if log.unreadable:
            yield Stop("source binding", f"a log in {log.path}: {log.unreadable}")
        if not log.source:
            yield Stop("source binding", f"the version of the code that made {log.path}")
        if query.frozen and query.frozen.get(str(log.path)) != log.sha256:
            yield Stop("source binding", f"{log.path} as it was frozen")
    if absent := set(query.models) - named.keys():
        yield Stop("claim selection", f"a log of {min(absent)}; there are {', '.join(named)}")
    if len(chosen) < 2 and set(query.kinds) - {"score"}:
        yield Stop("claim selection", "a second model's log")
    logs = list(chosen.values())
    for log in logs:
        if log.reported is None or not 0 <= log.reported <= 1:
            yield Stop("endpoint typing", f"an accuracy or a mean from 0 to 1 in {log.path}")
    for log in logs:
        if not log.observations:
            yield Stop("observation binding", f"each sample's output in {log.path}")
        for each in log.observations:
            if each.output is not None and each.score is None:
                yield Stop(
                    "observation binding", f"the verdict on sample {each.sample} in {log.path}"
                )
    samples = [{(each.sample, each.question) for each in log.observations} for log in logs]
    for log, own in zip(logs, samples, strict=True):
        if lacking := set().union(*samples) - own:
            yield Stop("observation binding", f"the others' sample {min(lacking)[0]} in {log.path}")
    for log in logs:
        if log.unreplayable or log.repeats not in REPEATS:
            fault = log.unreplayable or f"its repeats are combined by {log.repeats}"
            yield Stop("execution", f"a way to score {log.path} again: {fault}")
    axes = [item for family in query.families.values() for item in family.items()]
    for axis, choices in axes:
        for choice, reason in choices.items():
            if not (isinstance(reason, str) and reason.strip()):
                yield Stop("family admission", f"a reason for admitting {axis} {choice}")
    for axis, choices in axes:
        if axis not in CHOICES or choices.keys() - set(CHOICES[axis]):
            known = ", ".join(CHOICES.get(axis, CHOICES))
            yield Stop("enumeration", f"a listing of {axis} that keeps to {known}")
    for log in logs:
        if not math.isclose(score := Scorer(log).score(Reading()), log.reported or 0, abs_tol=1e-9):
            yield Stop(
                "verification",
                f"outputs in {log.path} that give its {log.reported}, not {float(score)}",
            )


def _claims(
    models: Sequence[str], kinds: Sequence[str]
) -> Iterator[tuple[str, Callable[[Scores], str]]]:
    def order(names: Sequence[str], places: int | None = None) -> Callable[[Scores], str]:
        def ask(scores: Scores) -> str:
            ranked = sorted(names, key=scores.__getitem__, reverse=True)
            ties = [" = ".join(tie) for _, tie in itertools.groupby(ranked, scores.__getitem__)]
            return " > ".join(ties[:places])

        return ask

    def score(name: str) -> Callable[[Scores], str]:
        return lambda scores: f"{float(scores[name]):.1%} ({scores[name]})"

    kinds = kinds or (KINDS if len(models) > 1 else ["score"])
    if "score" in kinds:
        yield from ((f"score of {name}", score(name)) for name in models)
    if "winner" in kinds:
        yield "winner", order(models, 1)
    if "order" in kinds:
        yield "order", order(models)
    if "pair" in kinds:
        yield from ((f"pair {a}, {b}", order([a, b])) for a, b in itertools.combinations(models, 2))


def _verdict(claim: str, ask: Callable[[Scores], str], table: Mapping[Reading, Scores]) -> Json:
    """Whether all readings agree on a claim. Each answer cites the reading nearest the original."""
    answers: dict[str, str] = {}
    for reading in sorted(table, key=lambda each: sum(map(str.__ne__, each, Reading()))):
        answers.setdefault(ask(table[reading]), str(reading))
    return {"claim": claim, "identified": len(answers) == 1, "answers": answers}
