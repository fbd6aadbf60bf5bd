"""Searching for a faster schedule: propose, check, time, and remember what helped."""

import logging
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol, cast

from plancha.backends.cpu.backend import CpuBackend
from plancha.backends.cpu.schedule import Schedule
from plancha.engine.engine import Engine
from plancha.errors import ModelError
from plancha.tuning.cases import CASES, build_batch, time_step

logger = logging.getLogger(__name__)

BEAM = 3
MEMORY = 16
# Smaller changes than these are noise, and teach nothing.
_GAIN, _LOSS = 1.04, 1.15
# What the winner must show over the defaults when it is timed afresh.
_CONFIRMED_GAIN = 1.02


@dataclass(frozen=True)
class Trial:
    schedule: Schedule
    speedups: Mapping[str, float]  # over the defaults, by case

    @property
    def speedup(self) -> float:
        return statistics.geometric_mean(self.speedups.values())


@dataclass(frozen=True)
class Lesson:
    change: Mapping[str, int]
    speedup: float  # over the schedule that it was made to


class Timer(Protocol):
    def time(self, schedule: Schedule, turns: int, seed: int) -> Trial | None:
        """None if the schedule changes any bit of the logits."""


class Proposer(Protocol):
    def propose(
        self, parent: Trial, lessons: Sequence[Lesson], count: int
    ) -> Iterable[Mapping[str, Any]]:
        """Changes to the parent's schedule, as data that has yet to be checked."""


class BackendTimer:
    """Times a schedule in turns with the default one, because a machine's speed drifts."""

    def __init__(self, engine: Engine, cases: Sequence[str]) -> None:
        self._engine = engine
        self._backend = cast(CpuBackend, engine.backend)
        self._cases = cases

    def time(self, schedule: Schedule, turns: int, seed: int) -> Trial | None:
        speedups = {}
        for name in self._cases:
            batch, ratios = build_batch(self._engine, CASES[name], seed), []
            repeats = 1 if CASES[name].tokens > 1 else 3
            for turn in range(turns):
                seconds, logits = [0.0, 0.0], set()
                for side in (turn % 2, 1 - turn % 2):
                    self._backend.use(schedule if side else Schedule())
                    seconds[side] = min(time_step(self._backend, batch) for _ in range(repeats))
                    logits.add(self._backend.logits[: len(batch.logits_requests)].tobytes())
                if len(logits) > 1:
                    return None
                ratios.append(seconds[0] / seconds[1])
            speedups[name] = statistics.median(ratios)
        return Trial(schedule, speedups)


def tune(
    timer: Timer, proposer: Proposer, start: Schedule, rounds: int, proposals: int
) -> tuple[Trial, Trial | None]:
    """Beam search. It returns the best trial, and that again if it clearly beats the defaults."""
    if not (first := timer.time(start, 1, 0)):
        raise ModelError("the starting schedule changes the model's logits")
    beam, seen, lessons = [first], {start}, deque[Lesson](maxlen=MEMORY)
    logger.info("Start: %.2fx the defaults", first.speedup)
    for round_ in range(1, rounds + 1):
        children = []
        for parent in beam:
            for change in proposer.propose(parent, list(lessons), -(-proposals // len(beam))):
                if not (child := _try(timer, parent, change, seen, round_)):
                    continue
                children.append(child)
                if not 1 / _LOSS < (gain := child.speedup / parent.speedup) < _GAIN:
                    lessons.append(Lesson(_difference(parent.schedule, child.schedule), gain))
        beam = sorted(beam + children, key=lambda trial: -trial.speedup)[:BEAM]
        logger.info(
            "Round %d of %d: the best is %.2fx, with %s",
            round_,
            rounds,
            beam[0].speedup,
            _difference(Schedule(), beam[0].schedule) or "the defaults",
        )

    # The best of many noisy timings flatters itself.
    again = [trial for each in beam if (trial := timer.time(each.schedule, 3, rounds + 1))]
    best = max(again, key=lambda trial: trial.speedup, default=first)
    if not (final := timer.time(best.schedule, 7, rounds + 2)):
        raise ModelError("the best schedule changes the model's logits on other inputs")
    return (
        final,
        final if final.speedup >= _CONFIRMED_GAIN and final.schedule != Schedule() else None,
    )


def _try(
    timer: Timer, parent: Trial, change: Mapping[str, Any], seen: set[Schedule], seed: int
) -> Trial | None:
    try:
        schedule = parent.schedule.changed(change)
    except ModelError as error:
        logger.warning("Passing over a proposal: %s", error)
        return None
    if schedule in seen:
        return None
    seen.add(schedule)
    if not (trial := timer.time(schedule, 1, seed)):
        logger.warning("Rejecting %s, which changes the logits", schedule)
    return trial


def _difference(old: Schedule, new: Schedule) -> dict[str, int]:
    return {name: value for name, value in asdict(new).items() if value != getattr(old, name)}
