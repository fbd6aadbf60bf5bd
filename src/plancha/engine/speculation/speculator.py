"""Deciding which guesses are worth checking.

A guess is checked by sampling that position's token as plain decoding would, and comparing. So
guesses decide only how many tokens a step yields, and never which.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from plancha.backends.batch import Sample
from plancha.engine.request import Output, Request
from plancha.engine.speculation.costs import GuessCosts, ModelCosts
from plancha.engine.speculation.source import Draft, Offer, Source

# Costs and rates are estimates, so a guess must promise this many times what it costs.
_MARGIN = 1.2
# Beside a model that drafts, time is dearer, as it would have yielded more than the plain rate.
_LARGEST_MARGIN = 1.6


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
    """In each step, a request gets the draft of whichever source promises the most."""

    def __init__(self, *sources: Source) -> None:
        """The cheapest come first."""
        self.sources = sources
        self.stats = SpeculationStats(accepted_at=[0] * max(each.most for each in sources))
        self.costs = GuessCosts()

    def draft(self, requests: Sequence[Request], spare_rows: int) -> dict[Request, list[int]]:
        """Guesses for a step in which all the requests are decoding."""
        for source in self.sources:
            for request in requests:
                source.meet(request)
        count = len(requests)
        seconds = self.costs.step_seconds(count)
        if not seconds:
            return {}
        row_share = self.costs.row_share(count)
        margin = self._margin(seconds, count * row_share)
        if (price := margin * count * row_share) >= 1:
            return {}
        room = {each: min(each.max_length - len(each.tokens) - 1, spare_rows) for each in requests}
        best = {request: Draft() for request in requests if room[request] > 0}
        for source in self.sources:
            offers = {
                each: Offer(
                    min(source.most, room[each]),
                    source.rates(each),
                    price,
                    margin * count / seconds,
                )
                for each, draft in best.items()
                if source.could_beat(each, draft)
            }
            for request, draft in source.draft(offers).items():
                best[request] = max(best[request], draft, key=lambda each: each.gain)

        drafts = {}
        for request, draft in best.items():
            if tokens := list(draft.tokens[:spare_rows]):
                drafts[request] = tokens
                spare_rows -= len(tokens)
        return drafts

    def observe(self, step: Mapping[Request, tuple[int, Sequence[int]]], seconds: float) -> None:
        """Learn from a step, given each request's length before it and the drafts it checked."""
        for request, (start, drafts) in step.items():
            for source in self.sources:
                source.observe(request, start)
            if drafts:
                self.stats.drafts += 1
                self.stats.drafted += len(drafts)
                for at in range(len(request.tokens) - start - 1):
                    self.stats.accepted_at[at] += 1
        self.costs.observe(len(step), sum(len(drafts) for _, drafts in step.values()), seconds)

    def _margin(self, step_seconds: float, rows_share: float) -> float:
        """A good drafter's speed-up is about the inverse root of what a guess costs."""
        if not isinstance(drafter := self.sources[-1].drafter, ModelCosts):
            return _MARGIN
        share = drafter.costs.first_row / step_seconds + rows_share
        return max(_MARGIN, 1 / math.sqrt(max(share, _LARGEST_MARGIN**-2)))

    def forget(self, request: Request) -> None:
        for source in self.sources:
            source.forget(request)
