"""Deciding which guesses are worth checking.

A guess is checked by drawing that position's token as plain decoding would, and comparing. So
guesses decide only how many tokens a step yields, and never which.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from plancha.engine.request import Request
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.odds import Guess, Odds

logger = logging.getLogger(__name__)

# Costs and odds are estimates, so a guess must promise this many times what it costs.
_MARGIN = 1.2


@dataclass(frozen=True, slots=True)
class Offer:
    """What the engine would pay for one request's guesses."""

    most: int
    odds: Odds
    row_price: float  # the chance of being right at which a guess pays for its row
    second_price: float  # the tokens that plain decoding yields in a second, with the margin


class Drafter(Protocol):
    def propose(self, offers: Mapping[Request, Offer]) -> Mapping[Request, Sequence[Guess]]: ...

    def forget(self, request: Request) -> None:
        """The request has ended."""


@dataclass
class Tally:
    drafts: int = 0
    drafted: int = 0
    accepted_at: list[int] = field(default_factory=list)  # by position in the draft


class Speculator:
    def __init__(self, drafter: Drafter, most: int, costs: StepCosts) -> None:
        self.tally = Tally(accepted_at=[0] * most)
        self._drafter = drafter
        self._most = most
        self._costs = costs
        self._general = Odds()
        self._odds: dict[Request, Odds] = {}
        self._guesses: Mapping[Request, Sequence[Guess]] = {}
        self._undraftable: set[Request] = set()
        self._plain_seconds: dict[int, float] = {}  # of a step without guesses, by its rows

    def draft(self, requests: Sequence[Request], spare_rows: int) -> dict[Request, list[int]]:
        """Guesses for a step in which all the requests are decoding."""
        costs, count = self._costs, len(requests)
        seconds = (
            self._plain_seconds.get(count) or costs.first_row + (count - 1) * costs.further_row
        )
        rate = _MARGIN * count / seconds
        offers = {}
        for request in requests:
            most = min(self._most, request.max_length - len(request.tokens) - 1, spare_rows)
            if request not in self._odds:
                self._odds[request] = Odds(self._general)
            price = rate * costs.row(len(request.tokens), count)
            if most > 0 and price < 1 and request not in self._undraftable:
                offers[request] = Offer(most, self._odds[request], price, rate)

        self._guesses = self._propose(offers)
        drafts = {}
        for request, guesses in self._guesses.items():
            offer = offers[request]
            worthy = sum(chance > offer.row_price for chance in offer.odds.running(guesses))
            if tokens := [guess.token for guess in guesses[: min(worthy, offer.most, spare_rows)]]:
                drafts[request] = tokens
                spare_rows -= len(tokens)
        return drafts

    def observe(
        self, starts: Mapping[Request, int], drafts: Mapping[Request, Sequence[int]], seconds: float
    ) -> None:
        """Learn from a step. `starts` has each request's length before it."""
        for request, guesses in self._guesses.items():
            # The first guess that was not checked is judged too, so that odds can recover.
            for guess, token in zip(guesses, request.tokens[starts[request] :], strict=False):
                self._odds[request].observe(guess.grade, guess.token == token)
        for request, tokens in drafts.items():
            self.tally.drafts += 1
            self.tally.drafted += len(tokens)
            for at in range(len(request.tokens) - starts[request] - 1):
                self.tally.accepted_at[at] += 1
            seconds -= len(tokens) * self._costs.row(starts[request], len(starts))
        # A step that was held up would otherwise make guesses look cheap for a while.
        seconds = max(seconds, self._costs.first_row)
        usual = self._plain_seconds.get(len(starts), seconds)
        self._plain_seconds[len(starts)] = 0.8 * usual + 0.2 * min(seconds, 1.5 * usual)

    def forget(self, request: Request) -> None:
        self._undraftable.discard(request)
        try:
            if self._odds.pop(request, None):
                self._drafter.forget(request)
        except Exception:
            logger.exception("The drafter failed on a request that has ended")

    def _propose(self, offers: Mapping[Request, Offer]) -> Mapping[Request, Sequence[Guess]]:
        """A request on which the drafter fails goes on without guesses, to the same answer."""
        try:
            return self._drafter.propose(offers)
        except Exception:
            if len(offers) <= 1:
                logger.exception("The drafter failed, so a request goes on without it")
                self._undraftable |= offers.keys()
                return {}
        guesses: dict[Request, Sequence[Guess]] = {}
        for request, offer in offers.items():
            guesses |= self._propose({request: offer})
        return guesses
