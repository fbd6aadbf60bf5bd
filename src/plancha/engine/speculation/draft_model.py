"""Drafting with a smaller model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from plancha.engine.engine import Engine
from plancha.engine.params import SamplingParams
from plancha.engine.request import Request
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.odds import GRADES, Guess
from plancha.engine.speculation.speculator import Offer

_SCORED = SamplingParams(logprobs=0)
# One step in this many drafts whatever the odds, as they can be learned only by drafting.
_TRIAL_STEPS = 64


class ModelDrafter:
    """The small model has an engine of its own, to which each draft is a new request.

    Its prefix cache holds what it has read so far, so it does no work until a draft is wanted.
    It draws with the request's own seed, which makes sampled tokens agree far more often.
    """

    def __init__(self, engine: Engine, costs: StepCosts, vocab_size: int) -> None:
        self._engine = engine
        self._costs = costs
        self._vocab_size = min(vocab_size, engine.vocab_size)
        self._grades = [1.0] * GRADES  # how often each has come up lately
        self._calls = 0

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, Sequence[Guess]]:
        self._calls += 1
        is_trial = self._calls % _TRIAL_STEPS == 0
        wanted = dict(list(offers.items())[:1]) if is_trial else {}
        wanted |= {
            request: offers[request]
            for request in self._worthwhile(offers, dict.fromkeys(offers, 1))
        }
        shadows = {
            self._shadow(request, offer.most): request
            for request, offer in wanted.items()
            if self._can_read(request, offer)
        }
        try:
            return dict(self._run(shadows, offers))
        finally:
            for shadow in shadows:
                self._engine.abort(shadow)

    def forget(self, request: Request) -> None:
        pass

    def _run(
        self, shadows: Mapping[Request, Request], offers: Mapping[Request, Offer]
    ) -> dict[Request, list[Guess]]:
        guesses: dict[Request, list[Guess]] = {request: [] for request in shadows.values()}
        for shadow in shadows:
            self._engine.add(shadow)
        # A long prompt is read over several calls, so that streams do not pause for it.
        while self._engine.has_work and (events := self._engine.step(is_watched=True)):
            chances = {}
            for event in events:
                request = shadows[event.request]
                if event.sample and event.sample.token < self._vocab_size:
                    grade = min(int(math.exp(event.sample.logprob) * GRADES), GRADES - 1)
                    self._grades = [
                        0.99 * count + (at == grade) for at, count in enumerate(self._grades)
                    ]
                    guesses[request].append(Guess(event.sample.token, grade))
                    *_, chances[request] = offers[request].odds.running(guesses[request])
            going = self._worthwhile(offers, chances)
            for shadow, request in shadows.items():
                if request not in going:
                    self._engine.abort(shadow)
        return guesses

    def _worthwhile(
        self, offers: Mapping[Request, Offer], chances: Mapping[Request, float]
    ) -> set[Request]:
        """The requests for which one more step of the small model is expected to pay."""
        gains, total = {}, sum(self._grades)
        for request, chance in chances.items():
            offer = offers[request]
            # Once its grade is known, a poor guess is dropped and costs no row.
            gain = sum(
                count / total * max(0, chance * offer.odds.chance(grade) - offer.row_price)
                for grade, count in enumerate(self._grades)
            )
            if (gain := gain - offer.second_price * self._costs.row(len(request.tokens))) > 0:
                gains[request] = gain
        price = max((offers[request].second_price for request in gains), default=0)
        is_paid = sum(gains.values()) > price * (self._costs.first_row - self._costs.further_row)
        return set(gains) if is_paid else set()

    def _can_read(self, request: Request, offer: Offer) -> bool:
        fits = len(request.tokens) + offer.most <= self._engine.max_model_len
        return fits and max(request.tokens) < self._engine.vocab_size

    def _shadow(self, request: Request, most: int) -> Request:
        sampling = replace(request.sampling, logit_bias=b"", only=b"")
        return Request(
            request.tokens.copy(),
            root=request.root,
            params=_SCORED,
            sampling=sampling,
            prompt_length=len(request.tokens),
            max_length=len(request.tokens) + most,
            stop_tokens=request.stop_tokens,
            prompt_scores=[],
        )
