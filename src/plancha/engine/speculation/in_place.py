"""Drafters that work in their target's pages, and so have no cache and read no prompt.

They write only past the computed tokens, where the target's next step writes again.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from plancha.backends.batch import (
    Backend,
    Batch,
    Chunk,
    LogitsRequest,
    Media,
    Sample,
    Sampling,
    Span,
    State,
)
from plancha.backends.config import DRAFT_ROWS
from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import DraftToken, grade_of
from plancha.engine.speculation.costs import ModelCosts, StepCosts
from plancha.engine.speculation.source import Offer
from plancha.engine.speculation.stepwise import TRIAL_STEPS, StepwiseDrafter, worth_a_step
from plancha.kv.manager import KvCacheManager
from plancha.models.drafters.dflash import DFlash


def _run(
    drafter: ModelCosts, backend: Backend, chunks: list[Chunk], wanted: list[LogitsRequest]
) -> list[Sample]:
    if not chunks:
        return []
    started = time.perf_counter()
    samples = backend.run(Batch(chunks, wanted))
    rows, context = sum(len(x.tokens) for x in chunks), sum(x.start for x in chunks) // len(chunks)
    drafter.costs = drafter.costs.corrected(rows, context, time.perf_counter() - started)
    return samples


class TokenDrafter(StepwiseDrafter):
    """For the model's own copy, an MTP head, or EAGLE-3."""

    def __init__(
        self,
        backend: Backend,
        cache: KvCacheManager,
        vocab_size: int,
        context: int,
        *,
        is_copy: bool,
    ) -> None:
        super().__init__(StepCosts.measure(backend, DRAFT_ROWS, context), vocab_size)
        self._backend, self._cache, self._is_copy = backend, cache, is_copy

    def forget(self, request: Request) -> None:
        pass

    def _begin(self, offers: Mapping[Request, Offer]) -> dict[Request, Sample]:
        return self._go_on({request: [] for request in offers})

    def _go_on(self, drafts: Mapping[Request, list[DraftToken]]) -> dict[Request, Sample]:
        chunks, wanted, rows = {}, [], 0
        for request, draft in drafts.items():
            tokens, end = [each.token for each in draft], len(request.tokens) + len(draft)
            # A recurrent state stays where it was, so every draft token goes through it again.
            new = [request.tokens[-1], *tokens][0 if self._backend.state_pages else -1 :]
            if rows + len(new) <= DRAFT_ROWS and self._cache.allocate(request, end):
                chunks[request] = self._chunk(request, new, end - len(new))
                wanted.append(request.guess_request((rows := rows + len(new)) - 1, tokens))
        samples = _run(self, self._backend, list(chunks.values()), wanted)
        return dict(zip(chunks, samples, strict=True))

    def _chunk(self, request: Request, tokens: list[int], start: int) -> Chunk:
        tables = [table.pages for table in request.tables]
        if not self._is_copy:
            return Chunk(tokens, start, tables, retention=request.retention)
        adapter = request.adapter and request.adapter.prepared
        state = State(request.state, drafts=len(tokens)) if request.state else None
        media = request.media(start, start + len(tokens))
        return Chunk(tokens, start, tables, adapter, request.retention, state, media=media)


class BlockDrafter(ModelCosts):
    """For DFlash. One step guesses a whole block, of which only the likely start is checked."""

    def __init__(
        self, backend: Backend, cache: KvCacheManager, network: DFlash, context: int
    ) -> None:
        self.costs = StepCosts.measure(backend, DRAFT_ROWS, context)
        self._backend, self._cache, self._network = backend, cache, network
        # That a block has lately been right up to each place. It starts hopeful.
        self._chances = [0.9 ** (at + 1) for at in range(network.block_size)]
        self._calls = 0
        if network.selector:
            network.selector.load()

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, list[DraftToken]]:
        self._calls += 1
        network, size = self._network, self._network.block_size
        candidates = network.selector.candidates if network.selector else 0
        chunks, wanted, spans = dict[Request, Chunk](), list[LogitsRequest](), []
        for request in self._worthwhile(offers)[: DRAFT_ROWS // size]:
            if not self._cache.allocate(request, request.computed + size):
                continue
            first = len(chunks) * size + (not network.guesses_ahead)
            rows = range(first, (len(chunks) + 1) * size)[: offers[request].most]
            spans.append(slice(len(wanted), len(wanted) + len(rows)))
            wanted += (LogitsRequest(x, Sampling(), logprobs=candidates, hidden=True) for x in rows)
            chunks[request] = Chunk(
                [request.tokens[-1], *[network.mask_token] * (size - 1)],
                request.computed,
                [table.pages for table in request.tables],
                retention=request.retention,
                media=Media([Span(0, np.empty((size, 0), np.float32), is_two_way=True)]),
            )
        samples = _run(self, self._backend, list(chunks.values()), wanted)
        drafts = {}
        for request, span in zip(chunks, spans, strict=True):
            guesses = self._guesses(request.tokens[-1], samples[span])
            drafts[request] = [DraftToken(token, grade_of(chance)) for token, chance in guesses]
            for at, chance in enumerate(offers[request].rates.running(drafts[request])):
                self._chances[at] += 0.1 * (chance - self._chances[at])
        return drafts

    def forget(self, request: Request) -> None:
        pass

    def _guesses(self, anchor: int, samples: Sequence[Sample]) -> Iterator[tuple[int, float]]:
        if any(sample.token < 0 for sample in samples):  # its logits were not numbers
            return iter(())
        if selector := self._network.selector:
            return selector.walk(anchor, [(x.top, np.asarray(x.hidden)) for x in samples])
        return ((sample.token, math.exp(sample.logprob)) for sample in samples)

    def _worthwhile(self, offers: Mapping[Request, Offer]) -> list[Request]:
        gains = {
            request: sum(max(0, each - offer.row_price) for each in self._chances[: offer.most])
            for request, offer in offers.items()
        }
        paying = worth_a_step(gains, offers, self.costs, self._network.block_size)
        return paying or list(offers)[: self._calls % TRIAL_STEPS == 0]
