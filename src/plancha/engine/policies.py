"""Scheduling policies: who goes first, and who gives way."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from plancha.engine.queue import Key
from plancha.engine.scheduler import BACKGROUND, Scheduler
from plancha.kv.sequence import Sequence

# SuperInfer's weights: how much a pause counts beside a wait, and the share of the first token's
# target for which a wait does not count.
_PAUSE_WEIGHT = 3
_GRACE = 0.5
# Within each of these kinds of sequence, the order by lag does not change as time passes.
_RUNNING, _CHOSEN, _PAUSED, _NEW = range(4)
_COHORT = 64


class ByPriority:
    """Lower numbers go first, and take the place of higher ones if there is no other."""

    def rank(self, sequence: Sequence) -> Key:
        """Arrival settles ties."""
        return (sequence.priority,)

    def arrange(self, scheduler: Scheduler[Any], now: float) -> None:
        """Called before each step. A client's priorities order only its own sequences."""
        for first in [lane.by_rank[0][1] for lane in scheduler.waiting.lanes.values()]:
            lesser = [
                each
                for each in scheduler.running
                if each.priority > first.priority
                and (each.client == first.client or each.priority == BACKGROUND)
            ]
            scheduler.make_room(first, lesser)


class ByPrefix(ByPriority):
    """SGLang's longest prefix first, so that what is cached is used before it is evicted.

    It orders only those that arrived in one cohort, so none is overtaken by more than that many.
    """

    def __init__(self) -> None:
        self._cached: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._seen = 0, 0, 0, 0

    def rank(self, sequence: Sequence) -> Key:
        return sequence.priority, sequence.order // _COHORT, -self._cached.get(sequence, 0)

    def arrange(self, scheduler: Scheduler[Any], now: float) -> None:
        # Matches change mostly as prompts are read, and as sequences come and go.
        reading = sum(each.remaining > 1 for each in scheduler.running)
        seen = self._seen
        self._seen = scheduler.arrivals, scheduler.count, len(scheduler.running), reading
        if seen != self._seen and len(scheduler.running) < scheduler.max_sequences:
            lanes = scheduler.waiting.lanes.values()
            for sequence in [each for lane in lanes for _, each in lane.by_rank[:_COHORT]]:
                self._cached[sequence] = scheduler.cached(sequence)
                scheduler.rerank(sequence)
        super().arrange(scheduler, now)


@dataclass
class _History:
    length: int
    preemptions: int = -1  # that it had when it last gained a token
    last_token: float | None = None
    run_began: float = 0.0  # with the first token since it was last admitted


class ByLag:
    """After SuperInfer: whoever is furthest behind its target takes the longest runner's place.

    One sequence is brought in a step, which bounds what must be read from disk at once.
    """

    def __init__(self, ttft_target: float, tbt_target: float) -> None:
        self._ttft_target = ttft_target
        self._tbt_target = tbt_target
        self._histories: WeakKeyDictionary[Sequence, _History] = WeakKeyDictionary()
        self._chosen: Sequence | None = None

    def rank(self, sequence: Sequence) -> Key:
        history = self._history(sequence)
        if sequence.computed:
            is_fresh = history.preemptions != sequence.preemptions
            return _RUNNING, -float("inf") if is_fresh else -history.run_began
        if sequence is self._chosen:
            return _CHOSEN, 0
        if history.last_token is None:
            return _NEW, sequence.arrived
        return _PAUSED, history.last_token

    def lag(self, sequence: Sequence, now: float) -> float:
        """Its virtual lag, as of the last `arrange`."""
        history = self._history(sequence)
        if sequence.computed:
            return history.run_began - now if history.preemptions == sequence.preemptions else 0
        if history.last_token is None:
            return max(0, now - sequence.arrived - _GRACE * self._ttft_target)
        return _PAUSE_WEIGHT * (now - history.last_token)

    def arrange(self, scheduler: Scheduler[Any], now: float) -> None:
        for sequence in scheduler.running:
            self._observe(sequence, now)
        # Replaced whole, as other threads read its length.
        scheduler.running = sorted(scheduler.running, key=scheduler.key)
        if scheduler.loading or not (first := self._choose(scheduler, now)):
            return
        if self.lag(first, now) > 0 and all(each.remaining <= 1 for each in scheduler.running):
            # Each runs for a while, or the steps would go on nothing but swapping.
            rested = [each for each in scheduler.running if self.lag(each, now) < -self._tbt_target]
            scheduler.make_room(first, rested)

    def _choose(self, scheduler: Scheduler[Any], now: float) -> Sequence | None:
        """Put the waiting sequence with the greatest lag at the front."""
        former, self._chosen = self._chosen, None
        scheduler.rerank(former)
        heads = filter(None, (scheduler.waiting.first_from((kind,)) for kind in (_PAUSED, _NEW)))
        self._chosen = max(heads, key=lambda each: (self.lag(each, now), -each.order), default=None)
        scheduler.rerank(self._chosen)
        return self._chosen

    def _history(self, sequence: Sequence) -> _History:
        if not (history := self._histories.get(sequence)):
            history = self._histories[sequence] = _History(len(sequence.tokens))
        return history

    def _observe(self, sequence: Sequence, now: float) -> None:
        history = self._history(sequence)
        if len(sequence.tokens) > history.length:
            history.length, history.last_token = len(sequence.tokens), now
            if history.preemptions != sequence.preemptions:
                history.preemptions, history.run_began = sequence.preemptions, now
