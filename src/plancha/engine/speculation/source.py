"""A drafter, with what has been learned of its guesses."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import AcceptanceRates, DraftToken

logger = logging.getLogger(__name__)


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


class Draft(NamedTuple):
    """The guesses that are worth their rows."""

    gain: float = 0  # the tokens that they are expected to yield, less the price of those rows
    tokens: Sequence[int] = ()


@dataclass
class _Record:
    rates: AcceptanceRates
    guesses: Sequence[DraftToken] = ()  # of the step under way
    usual_gain: float = 0  # less what drafting took
    has_failed: bool = False


class Source:
    def __init__(
        self, drafter: Drafter, most: int, *, shares_rates: bool = False, runs_model: bool = False
    ) -> None:
        """Without shared rates, how fast a request goes tells nothing of another's text."""
        self.drafter = drafter
        self.most = most
        self._runs_model = runs_model
        # Only drafting shows how good a model is, so it starts with the benefit of the doubt.
        self._new_rates = partial(AcceptanceRates, least_prior=0.6 * runs_model)
        self._general = self._new_rates(memory=0.99) if shares_rates else None
        self._records: dict[Request, _Record] = {}

    def rates(self, request: Request) -> AcceptanceRates:
        return self._records[request].rates

    def meet(self, request: Request) -> None:
        if request not in self._records:
            self._records[request] = _Record(self._new_rates(self._general))

    def could_beat(self, request: Request, draft: Draft) -> bool:
        """A model is not run if a cheaper drafter has already promised what it usually gains."""
        record = self._records[request]
        is_beaten = self._runs_model and draft.gain > max(0, record.usual_gain)
        return not (record.has_failed or is_beaten)

    def draft(self, offers: Mapping[Request, Offer]) -> dict[Request, Draft]:
        started = time.monotonic()
        proposals = self._propose(offers) if offers else {}
        seconds, drafts = (time.monotonic() - started) / max(1, len(proposals)), {}
        for request, guesses in proposals.items():
            if not guesses:
                continue
            offer, record = offers[request], self._records[request]
            chances = offer.rates.running(guesses[: offer.most])
            gains = [chance - offer.row_price for chance in chances if chance > offer.row_price]
            drafts[request] = Draft(sum(gains), [each.token for each in guesses[: len(gains)]])
            record.guesses = guesses
            record.usual_gain += 0.2 * (
                sum(gains) - seconds * offer.second_price - record.usual_gain
            )
        return drafts

    def observe(self, request: Request, start: int) -> None:
        """Guesses that were not checked are judged too, so that rates can recover."""
        if record := self._records.get(request):
            guesses, record.guesses = record.guesses, ()
            for guess, token in zip(guesses, request.tokens[start:], strict=False):
                record.rates.observe(guess.grade, guess.token == token)
                if guess.token != token:
                    break

    def forget(self, request: Request) -> None:
        try:
            if self._records.pop(request, None):
                self.drafter.forget(request)
        except Exception:
            logger.exception("The drafter failed on a request that has ended")

    def _propose(self, offers: Mapping[Request, Offer]) -> Mapping[Request, Sequence[DraftToken]]:
        """A request on which the drafter fails goes on without its guesses, to the same answer."""
        try:
            return self.drafter.propose(offers)
        except Exception:
            if len(offers) <= 1:
                logger.exception("The drafter failed, so a request goes on without it")
                for request in offers:
                    self._records[request].has_failed = True
                return {}
        guesses: dict[Request, Sequence[DraftToken]] = {}
        for request, offer in offers.items():
            guesses |= self._propose({request: offer})
        return guesses
