"""Learning how often draft tokens are accepted."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

GRADES = 12


class DraftToken(NamedTuple):
    token: int
    grade: int  # the drafter's own confidence, below GRADES, on any scale that it keeps to


class AcceptanceRates:
    """The recent acceptance rate of each grade. A request's may start from that of all."""

    def __init__(self, general: "AcceptanceRates | None" = None, memory: float = 0.9) -> None:
        self._general = general
        self._memory = memory
        self._hits = [0.0] * GRADES
        self._tries = [0.0] * GRADES

    def chance(self, grade: int) -> float:
        prior = self._general.chance(grade) if self._general else (grade + 1) / (GRADES + 1)
        return (self._hits[grade] + 3 * prior) / (self._tries[grade] + 3)

    def running(self, guesses: Iterable[DraftToken]) -> Iterator[float]:
        """For each guess, the chance that it and all before it are right."""
        product = 1.0
        for guess in guesses:
            yield (product := product * self.chance(guess.grade))

    def observe(self, grade: int, hit: bool) -> None:
        self._hits[grade] = self._hits[grade] * self._memory + hit
        self._tries[grade] = self._tries[grade] * self._memory + 1
        if self._general:
            self._general.observe(grade, hit)
