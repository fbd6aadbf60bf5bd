"""Deciding which guesses are worth checking.

A guess is checked by sampling that position's token as plain decoding would, and comparing. So
guesses decide only how many tokens a step yields, and never which.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from plancha.backends.batch import Sample
from plancha.engine.request import Output, Request
from plancha.engine.speculation.acceptance import AcceptanceRates, DraftToken
from plancha.engine.speculation.costs import GuessCosts

logger = logging.getLogger(__name__)

# Costs and rates are estimates, so a guess must promise this many times what it costs.
_MARGIN = 1.2


@dataclass(frozen=True, slots=True)
class Offer:
    """What the engine would pay for one request's guesses."""

    most: int
    rates: AcceptanceRates
    row_price: float  # the chance of being right at which a guess pays for its row
    second_price: float  # the tokens that plain decoding yields in a second, with the margin


class Drafter(Protocol):
    def propose(
        self, offers: Mapping[Request, Offer]
    ) -> Mapping[Request, Sequence[DraftToken]]: ...

    def forget(self, request: Request) -> None:
        """The request has ended."""


@dataclass
class SpeculationStats:
    drafts: int = 0
    drafted: int = 0
    accepted_at: list[int] = field(default_factory=list)  # by position in the draft


def verify(request: Request, drafts: Sequence[int], samples: Sequence[Sample]) -> list[Output]:
    """Take the sample that follows each draft token, for as long as the drafts prove right."""
    outputs: list[Output] = []
    for token, sample in zip(drafts, samples, strict=True):
        if request.finish_reason or request.tokens[-1] != token:
            break
        outputs += filter(None, [request.accept(len(request.tokens), sample)])
    return outputs


class Speculator:
    def __init__(self, drafter: Drafter, most: int, *, shares_rates: bool = True) -> None:
        """Without shared rates, how fast a request goes tells nothing of another's text."""
        self.stats = SpeculationStats(accepted_at=[0] * most)
        self._drafter = drafter
        self._most = most
        self.costs = GuessCosts()
        self._general = AcceptanceRates(memory=0.99) if shares_rates else None
        self._rates: dict[Request, AcceptanceRates] = {}
        self._guesses: dict[Request, Sequence[DraftToken]] = {}  # of the steps under way
        self._undraftable: set[Request] = set()

    def draft(self, requests: Sequence[Request], spare_rows: int) -> dict[Request, list[int]]:
        """Guesses for a step in which all the requests are decoding."""
        for request in requests:
            if request not in self._rates:
                self._rates[request] = AcceptanceRates(self._general)
        count = len(requests)
        seconds = self.costs.step_seconds(count)
        if not seconds or (price := _MARGIN * count * self.costs.row_share(count)) >= 1:
            return {}
        offers = {}
        for request in requests:
            most = min(self._most, request.max_length - len(request.tokens) - 1, spare_rows)
            if most > 0 and request not in self._undraftable:
                offers[request] = Offer(
                    most, self._rates[request], price, _MARGIN * count / seconds
                )

        drafts = {}
        for request, guesses in self._propose(offers).items():
            offer, self._guesses[request] = offers[request], guesses
            worthy = sum(chance > offer.row_price for chance in offer.rates.running(guesses))
            if tokens := [guess.token for guess in guesses[: min(worthy, offer.most, spare_rows)]]:
                drafts[request] = tokens
                spare_rows -= len(tokens)
        return drafts

    def observe(self, step: Mapping[Request, tuple[int, Sequence[int]]], seconds: float) -> None:
        """Learn from a step, given each request's length before it and the drafts it checked."""
        for request, (start, drafts) in step.items():
            # The first guess that was not checked is judged too, so that rates can recover.
            guesses = self._guesses.pop(request, ())
            for guess, token in zip(guesses, request.tokens[start:], strict=False):
                self._rates[request].observe(guess.grade, guess.token == token)
            if drafts:
                self.stats.drafts += 1
                self.stats.drafted += len(drafts)
                for at in range(len(request.tokens) - start - 1):
                    self.stats.accepted_at[at] += 1
        self.costs.observe(len(step), sum(len(drafts) for _, drafts in step.values()), seconds)

    def forget(self, request: Request) -> None:
        self._undraftable.discard(request)
        self._guesses.pop(request, None)
        try:
            if self._rates.pop(request, None):
                self._drafter.forget(request)
        except Exception:
            logger.exception("The drafter failed on a request that has ended")

    def _propose(self, offers: Mapping[Request, Offer]) -> Mapping[Request, Sequence[DraftToken]]:
        """A request on which the drafter fails goes on without guesses, to the same answer."""
        try:
            return self._drafter.propose(offers)
        except Exception:
            if len(offers) <= 1:
                logger.exception("The drafter failed, so a request goes on without it")
                self._undraftable |= offers.keys()
                return {}
        guesses: dict[Request, Sequence[DraftToken]] = {}
        for request, offer in offers.items():
            guesses |= self._propose({request: offer})
        return guesses
