"""Drafting with a smaller model."""

import time
from collections import abc
from collections.abc import Mapping
from dataclasses import replace

from plancha.backends.batch import Backend, Batch, Chunk, LogitsRequest, Sample
from plancha.engine.config import SchedulerConfig
from plancha.engine.pacer import Pacer
from plancha.engine.request import Request
from plancha.engine.scheduler import Scheduler
from plancha.engine.speculation.acceptance import DraftToken
from plancha.engine.speculation.costs import StepCosts
from plancha.engine.speculation.source import Offer
from plancha.engine.speculation.stepwise import StepwiseDrafter
from plancha.engine.states import plan_state
from plancha.kv.hybrid import manager_for
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence


class ModelDrafter(StepwiseDrafter):
    """The small model follows each request in a sequence of its own, which shares its tokens.

    That sequence sits out until a draft is wanted, and then reads only the tokens that are new.
    It samples with the request's own seed, which makes the two models agree far more often.
    """

    def __init__(
        self, backend: Backend, config: SchedulerConfig, *, vocab_size: int, max_model_len: int
    ) -> None:
        """`vocab_size` counts the tokens that both models have."""
        super().__init__(StepCosts.measure(backend, config.step_tokens, max_model_len), vocab_size)
        self._backend = backend
        self._step_tokens = config.step_tokens
        self._max_model_len = max_model_len
        pool = PagePool(backend.pages, backend.page_tokens)
        self._cache = manager_for(backend.state_pages, pool, backend.windows)
        self._scheduler: Scheduler[Sequence] = Scheduler(self._cache, config.max_num_seqs)
        self._pacer = Pacer(config.step_tokens)
        self._followers: dict[Request, Sequence] = {}
        self._readable: dict[Request, int] = {}  # how many of its tokens the small model knows

    def forget(self, request: Request) -> None:
        self._readable.pop(request, None)
        if follower := self._followers.pop(request, None):
            self._scheduler.remove(follower)

    def _begin(self, offers: Mapping[Request, Offer]) -> dict[Request, Sample]:
        """One step, so a long prompt is read over several calls, and streams do not pause."""
        scheduler, owners = self._scheduler, {}
        for request in (each for each in offers if self._can_read(each, offers[each])):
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
            wanted.append(LogitsRequest((rows := rows + len(tokens)) - 1, sampling, logprobs=2))
        samples = self._backend.run(Batch(chunks, wanted, page_copies)) if chunks else []
        return dict(zip(pieces, samples, strict=True))

    def _can_read(self, request: Request, offer: Offer) -> bool:
        tokens, known = request.tokens, self._readable.get(request, 0)
        while known < len(tokens) and tokens[known] < self._vocab_size:
            known += 1
        self._readable[request] = known
        return known == len(tokens) <= self._max_model_len - offer.most
