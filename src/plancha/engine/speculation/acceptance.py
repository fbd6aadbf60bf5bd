"""Learning how often draft tokens are accepted."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

GRADES = 12


class DraftToken(NamedTuple):
    token: int
    grade: int  # the drafter's own confidence, below GRADES, on any scale that it keeps to


def grade_of(probability: float) -> int:
    return min(int(probability * GRADES), GRADES - 1)


class AcceptanceRates:
    """The recent acceptance rate of each grade. A request's may start from that of all."""

    def __init__(
        self, general: "AcceptanceRates | None" = None, memory: float = 0.9, least_prior: float = 0
    ) -> None:
        self._least_prior = least_prior
        self._general = general
        self._memory = memory
        self._hits = [0.0] * GRADES
        self._tries = [0.0] * GRADES
        self._recent = [0.0] * GRADES  # how often each has come up lately

    def chance(self, grade: int) -> float:
        prior = self._least_prior + (1 - self._least_prior) * (grade + 1) / (GRADES + 1)
        prior = self._general.chance(grade) if self._general else prior
        return (self._hits[grade] + 3 * prior) / (self._tries[grade] + 3)

    def outlook(self) -> list[tuple[float, float]]:
        """For a guess that is yet to be made: each grade's likelihood, and its chance."""
        priors = [x for x, _ in self._general.outlook()] if self._general else [1 / GRADES] * GRADES
        total = sum(self._recent) + GRADES
        return [
            ((self._recent[grade] + GRADES * prior) / total, self.chance(grade))
            for grade, prior in enumerate(priors)
        ]

    def running(self, guesses: Iterable[DraftToken]) -> Iterator[float]:
        """For each guess, the chance that it and all before it are right."""
        product = 1.0
        for guess in guesses:
            yield (product := product * self.chance(guess.grade))

    def observe(self, grade: int, hit: bool) -> None:
        self._hits[grade] = self._hits[grade] * self._memory + hit
        self._tries[grade] = self._tries[grade] * self._memory + 1
        self._recent = [0.99 * count + (at == grade) for at, count in enumerate(self._recent)]
        if self._general:
            self._general.observe(grade, hit)
