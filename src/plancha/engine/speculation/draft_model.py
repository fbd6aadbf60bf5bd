"""Drafting with a smaller model."""

import math
import time
from collections import abc
from collections.abc import Mapping
from dataclasses import replace

from plancha.backends.batch import Backend, Batch, Chunk, LogitsRequest, Sample
from plancha.engine.config import SchedulerConfig
from plancha.engine.pacer import Pacer
from plancha.engine.request import Request
from plancha.engine.scheduler import Scheduler
from plancha.engine.speculation.acceptance import GRADES, DraftToken
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.speculator import Offer
from plancha.engine.states import plan_state
from plancha.kv.hybrid import manager_for
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence

# One step in this many drafts whatever the acceptance rate, as only drafting can measure it.
_TRIAL_STEPS = 64


class ModelDrafter:
    """The small model follows each request in a sequence of its own, which shares its tokens.

    That sequence sits out until a draft is wanted, and then reads only the tokens that are new.
    It samples with the request's own seed, which makes the two models agree far more often.
    """

    def __init__(
        self, backend: Backend, config: SchedulerConfig, *, vocab_size: int, max_model_len: int
    ) -> None:
        """`vocab_size` counts the tokens that both models have."""
        self._backend = backend
        self._costs = StepCosts.measure(backend, config.step_tokens, max_model_len)
        self._step_tokens = config.step_tokens
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        pool = PagePool(backend.pages, backend.page_tokens)
        self._cache = manager_for(backend.state_pages, pool, backend.windows)
        self._scheduler: Scheduler[Sequence] = Scheduler(self._cache, config.max_num_seqs)
        self._pacer = Pacer(config.step_tokens)
        self._followers: dict[Request, Sequence] = {}
        self._readable: dict[Request, int] = {}  # how many of its tokens the small model knows
        self._grades = [1.0] * GRADES  # how often each has come up lately
        self._calls = 0

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, list[DraftToken]]:
        self._calls += 1
        wanted = self._worthwhile(offers, dict.fromkeys(offers, 1))
        if self._calls % _TRIAL_STEPS == 0:
            wanted |= dict.fromkeys(list(offers)[:1])
        samples = self._catch_up([each for each in wanted if self._can_read(each, offers[each])])
        drafts: dict[Request, list[DraftToken]] = {request: [] for request in samples}
        while samples:
            chances = {}
            for request, sample in samples.items():
                if 0 <= sample.token < self._vocab_size:
                    drafts[request].append(DraftToken(sample.token, self._grade(sample)))
                    if len(drafts[request]) < offers[request].most:
                        *_, chances[request] = offers[request].rates.running(drafts[request])
            samples = self._go_on(
                {each: drafts[each] for each in self._worthwhile(offers, chances)}
            )
        return drafts

    def forget(self, request: Request) -> None:
        self._readable.pop(request, None)
        if follower := self._followers.pop(request, None):
            self._scheduler.remove(follower)

    def _catch_up(self, requests: abc.Sequence[Request]) -> dict[Request, Sample]:
        """One step, so a long prompt is read over several calls, and streams do not pause."""
        scheduler, owners = self._scheduler, {}
        for request in requests:
            if request not in self._followers:
                self._followers[request] = Sequence(request.tokens, root=request.root)
                scheduler.add(self._followers[request])
            owners[self._followers[request]] = request
        for follower in self._followers.values():
            follower.is_deferred = follower not in owners
        if first := next((each for each in owners if each in scheduler.waiting), None):
            scheduler.make_room(first, [each for each in scheduler.running if each.is_deferred])
        plan = scheduler.schedule(self._pacer.budget(len(owners)))
        pieces = {
            owners[each]: (each.tokens[each.computed : end], each.computed)
            for each, end in plan.ends.items()
        }
        started, samples = time.monotonic(), self._run(pieces, plan.page_copies)
        rows = sum(len(tokens) for tokens, _ in pieces.values())
        self._pacer.observe(rows, time.monotonic() - started)
        scheduler.commit(plan)
        return {each: samples[each] for each in samples if not self._followers[each].remaining}

    def _go_on(self, drafts: Mapping[Request, list[DraftToken]]) -> dict[Request, Sample]:
        """Drafts are computed but never committed, so the true tokens later write over them."""
        pieces, room = {}, self._step_tokens
        for request, draft in drafts.items():
            # A recurrent state stays where it was, so every draft token goes through it again.
            new = draft if self._backend.state_pages else draft[-1:]
            end = len(request.tokens) + len(draft)
            if len(new) <= room and self._cache.allocate(self._followers[request], end):
                pieces[request] = [each.token for each in new], end - len(new)
                room -= len(new)
        return self._run(pieces)

    def _run(
        self,
        pieces: Mapping[Request, tuple[list[int], int]],
        page_copies: abc.Sequence[tuple[int, int]] = (),
    ) -> dict[Request, Sample]:
        """Sample after each piece, which is some tokens and the position of the first."""
        chunks, wanted, rows = [], [], 0
        for request, (tokens, start) in pieces.items():
            follower = self._followers[request]
            end = min(start + len(tokens), len(request.tokens))
            state = plan_state(self._cache, follower, end, start + len(tokens) - end)
            chunks.append(
                Chunk(tokens, start, [each.pages for each in follower.tables], state=state)
            )
            sampling = replace(request.sampling, logit_bias=b"", only=b"")
            wanted.append(LogitsRequest((rows := rows + len(tokens)) - 1, sampling, logprobs=0))
        samples = self._backend.run(Batch(chunks, wanted, page_copies)) if chunks else []
        return dict(zip(pieces, samples, strict=True))

    def _grade(self, sample: Sample) -> int:
        grade = min(int(math.exp(sample.logprob) * GRADES), GRADES - 1)
        self._grades = [0.99 * count + (at == grade) for at, count in enumerate(self._grades)]
        return grade

    def _worthwhile(
        self, offers: Mapping[Request, Offer], chances: Mapping[Request, float]
    ) -> dict[Request, None]:
        """The requests for which one more step of the small model is expected to pay."""
        gains, total = {}, sum(self._grades)
        for request, chance in chances.items():
            offer = offers[request]
            # Once its grade is known, a poor token is dropped and costs no row.
            gain = sum(
                count / total * max(0, chance * offer.rates.chance(grade) - offer.row_price)
                for grade, count in enumerate(self._grades)
            )
            if (gain := gain - offer.second_price * self._costs.row(len(request.tokens))) > 0:
                gains[request] = gain
        price = max((offers[request].second_price for request in gains), default=0)
        is_paid = sum(gains.values()) > price * (self._costs.first_row - self._costs.further_row)
        return dict.fromkeys(gains if is_paid else ())

    def _can_read(self, request: Request, offer: Offer) -> bool:
        tokens, known = request.tokens, self._readable.get(request, 0)
        while known < len(tokens) and tokens[known] < self._vocab_size:
            known += 1
        self._readable[request] = known
        return known == len(tokens) <= self._max_model_len - offer.most
