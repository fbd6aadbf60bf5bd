"""Drafting a token at a time, for as long as one more is expected to pay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping

from plancha.backends.batch import Sample
from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import DraftToken, grade_of
from plancha.engine.speculation.costs import ModelCosts, StepCosts
from plancha.engine.speculation.source import Offer

# One step in this many drafts whatever the acceptance rate, as only drafting can measure it.
TRIAL_STEPS = 64


def _grade(request: Request, sample: Sample) -> int:
    """A greedy guess is as safe as its lead over the runner-up, however flat the rest are."""
    if request.sampling.temperature or len(sample.top) < 2:
        return grade_of(math.exp(sample.logprob))
    (_, best), (_, second) = sample.top
    return grade_of(1 - math.exp(second - best))


def worth_a_step(
    gains: Mapping[Request, float], offers: Mapping[Request, Offer], costs: StepCosts, rows: int
) -> list[Request]:
    """Those whose gains pay for so many of a drafter's rows, if together they pay for its step."""
    profits = {}
    for request, gain in gains.items():
        seconds = rows * costs.row(len(request.tokens))
        if (profit := gain - offers[request].second_price * seconds) > 0:
            profits[request] = profit
    price = max((offers[request].second_price for request in profits), default=0)
    is_paid = sum(profits.values()) > price * (costs.first_row - costs.further_row)
    return list(profits) if is_paid else []


class StepwiseDrafter(ModelCosts, ABC):
    def __init__(self, costs: StepCosts, vocab_size: int) -> None:
        self.costs = costs
        self._vocab_size = vocab_size
        self._calls = 0

    @abstractmethod
    def _begin(self, offers: Mapping[Request, Offer]) -> dict[Request, Sample]:
        """The first guess, for those that can have one now."""

    @abstractmethod
    def _go_on(self, drafts: Mapping[Request, list[DraftToken]]) -> dict[Request, Sample]: ...

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, list[DraftToken]]:
        self._calls += 1
        wanted = self._worthwhile(offers, dict.fromkeys(offers, 1))
        if self._calls % TRIAL_STEPS == 0:
            wanted |= dict.fromkeys(list(offers)[:1])
        samples = self._begin({each: offers[each] for each in wanted})
        drafts: dict[Request, list[DraftToken]] = {request: [] for request in samples}
        while samples:
            chances = {}
            for request, sample in samples.items():
                if 0 <= sample.token < self._vocab_size:
                    drafts[request].append(DraftToken(sample.token, _grade(request, sample)))
                    if len(drafts[request]) < offers[request].most:
                        *_, chances[request] = offers[request].rates.running(drafts[request])
            samples = self._go_on(
                {each: drafts[each] for each in self._worthwhile(offers, chances)}
            )
        return drafts

    def _worthwhile(
        self, offers: Mapping[Request, Offer], chances: Mapping[Request, float]
    ) -> dict[Request, None]:
        """The requests for which one more step of the small model is expected to pay."""
        gains = {}
        for request, chance in chances.items():
            offer = offers[request]
            # Once its grade is known, a poor token is dropped and costs no row.
            gains[request] = sum(
                share * max(0, chance * rate - offer.row_price)
                for share, rate in offer.rates.outlook()
            )
        return dict.fromkeys(worth_a_step(gains, offers, self.costs, rows=1))
