"""The step loop: plan a batch, launch it, and hand out its results."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from plancha.backends.batch import (
    Backend,
    Batch,
    Chunk,
    LogitsRequest,
    Pipeline,
    RecurrentBackend,
    Sample,
    Tapped,
)
from plancha.engine.adapters import AdapterCache
from plancha.engine.config import SchedulerConfig
from plancha.engine.encoder_scheduler import EncoderScheduler
from plancha.engine.fair_scheduler import FairScheduler
from plancha.engine.images import ImageRequest
from plancha.engine.inputs import InputProcessor, RequestSpec
from plancha.engine.pacer import Pacer
from plancha.engine.params import SamplingParams
from plancha.engine.policies import ByLag, ByPrefix, ByPriority
from plancha.engine.request import Output, Request
from plancha.engine.scheduler import Plan, Scheduler
from plancha.engine.sight import Sight
from plancha.engine.speculation.speculator import Speculator, verify
from plancha.engine.states import plan_state
from plancha.engine.statistics import MAX_TOKENS, Statistics
from plancha.kv.manager import KvCacheManager

# The others wait for a mask for this share of a step. After that its request sits out.
_MASK_PATIENCE = 0.25
# With no others, this only bounds how long an abort or a new request waits.
_IDLE_SECONDS = 0.05


class _Scheduled(NamedTuple):
    request: Request
    end: int  # of its chunk, without the drafts
    samples: int  # that it asked for, likewise
    drafts: list[int]
    preemptions: int


@dataclass
class _Launch:
    started: float
    scheduled: list[_Scheduled] = field(default_factory=list)
    tokens: int = 0
    may_draft: bool = False
    results: Callable[[], list[Sample]] = list


class Engine:
    """Any thread may use `inputs`. The methods belong to one thread at a time.

    A pipeline has a batch in each stage at once. Batches keep their order, so a page counts as
    written once its batch is launched, and only a sequence that awaits its token has to sit out.
    """

    def __init__(
        self,
        backend: Backend,
        cache: KvCacheManager,
        config: SchedulerConfig,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int],
        is_encoder: bool = False,
    ) -> None:
        self.backend = backend
        self.cache = cache
        self.config = config
        self.inputs = InputProcessor(
            cache, config, vocab_size, max_model_len, end_tokens, is_encoder
        )
        # Under fcfs, no request may ask for a priority, but background work has one.
        self._policy: ByPriority | ByLag = ByPriority()
        if config.scheduling_policy == "lpm":
            self._policy = ByPrefix()
        if config.scheduling_policy == "slo":
            self._policy = ByLag(config.ttft_target, config.tbt_target)
        self.scheduler: Scheduler[Request] = (EncoderScheduler if is_encoder else FairScheduler)(
            cache, config.max_num_seqs, self._policy.rank
        )
        self.adapters = AdapterCache(backend, config.max_loras)
        self.speculator: Speculator | None = None
        self.sight: Sight | None = None
        self.statistics = Statistics() if cache.config.kv_statistics else None
        self.failure: Callable[[], str | None] = lambda: None  # of what can fail between steps
        self.step_tokens = 0  # that the last step computed
        self._pipeline = backend if isinstance(backend, Pipeline) else None
        self._launches: deque[_Launch] = deque()
        self._pacer = Pacer(config.step_tokens)
        self._step_seconds = 0.0
        self._deferred: dict[
            Request, Future[Any]
        ] = {}  # each with the mask or images that it needs
        self._failed: list[Output] = []
        self._new_masks: list[Future[bytes]] = []

    @property
    def vocab_size(self) -> int:
        return self.inputs.vocab_size

    @property
    def max_model_len(self) -> int:
        return self.inputs.max_model_len

    @property
    def has_work(self) -> bool:
        return bool(self._launches or self.scheduler.count)

    def prepare(self, prompt: Sequence[int], params: SamplingParams, **spec: Any) -> list[Request]:
        """A request for each choice of one prompt. Keywords are those of `RequestSpec`."""
        return next(self.inputs.prepare([prompt], RequestSpec(params, **spec)))

    def add(self, request: Request) -> None:
        request.arrived = time.monotonic()
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """Also how a request that has finished is let go."""
        request.finish_reason = request.finish_reason or "abort"
        self.scheduler.remove(request)
        self._deferred.pop(request, None)
        if request.constraint:
            request.constraint.close()
        if self.speculator:
            self.speculator.forget(request)

    def step(self) -> list[Output]:
        depth = self._pipeline.depth if self._pipeline else 1
        while len(self._launches) < depth and (plan := self._plan(depth)).ends:
            self._launches.append(self._launch(plan))
        if self._failed:
            failed, self._failed, self.step_tokens = self._failed, [], 0
            return failed
        if self._launches:
            return self._finish(self._launches.popleft())
        self.step_tokens = 0
        loads: list[Future[Any]] = [load.future for load in self.scheduler.loading.values()]
        wait([*loads, *self._deferred.values()], _IDLE_SECONDS, FIRST_COMPLETED)
        return []

    def _plan(self, depth: int) -> Plan[Request]:
        scheduler = self.scheduler
        if self._deferred:
            self._end_deferrals()
        self._policy.arrange(scheduler, time.monotonic())
        scheduler.token_seconds = self._pacer.token_seconds
        budget = self._pacer.budget(sum(each.is_decoding for each in scheduler.running))
        # The sequences are shared out among a pipeline's batches, so that no stage is idle.
        plan = scheduler.schedule(
            budget, -(-min(scheduler.count, scheduler.max_sequences) // depth)
        )
        for request, start in plan.unready.items():
            assert self.sight and isinstance(request, ImageRequest)
            request.is_deferred = True
            self._deferred[request] = self.sight.prepare(request, start)
        return plan

    def _end_deferrals(self) -> None:
        wait(self._new_masks, _MASK_PATIENCE * self._step_seconds)
        self._new_masks = []
        for request in [each for each, job in self._deferred.items() if job.done()]:
            request.is_deferred = False
            del self._deferred[request]
            if request.failure:
                request.finish_reason = "error"
                self._failed.append(request.output(None))
                self.abort(request)

    def _launch(self, plan: Plan[Request]) -> _Launch:
        # Beside a prompt, a step is bound by arithmetic, and a draft costs as much as a token.
        # A drafter may work in the pages, so none of those may be waiting for a copy.
        is_steady = not plan.page_copies and all(each.is_decoding for each in plan.ends)
        may_draft = bool(self.speculator) and is_steady
        proposals = {}
        if self.speculator and may_draft:
            self.speculator.costs.token_seconds = self._pacer.token_seconds
            proposals = self.speculator.draft(list(plan.ends), plan.budget)
        launch = _Launch(time.monotonic(), may_draft=may_draft)
        batch = self._assemble(plan, proposals, launch)
        if self._pipeline:
            launch.results = self._pipeline.submit(batch)
        else:
            launch.results = self.backend.run(batch).copy
        if self.statistics and self.statistics.tokens < MAX_TOKENS:
            self.statistics.observe(*cast(Tapped, self.backend).tapped(launch.tokens))
        self.scheduler.commit(plan)
        return launch

    def _assemble(
        self, plan: Plan[Request], proposals: dict[Request, list[int]], launch: _Launch
    ) -> Batch:
        chunks: list[Chunk] = []
        wanted: list[LogitsRequest] = []
        is_alone = len(self.scheduler.running) == 1
        patience = max(_MASK_PATIENCE * self._step_seconds, is_alone * _IDLE_SECONDS)
        for request, end in plan.ends.items():
            request.started = request.started or launch.started
            own = request.logits_requests(end, launch.tokens)
            wanted += own
            if drafts := proposals.get(request, []):
                checks = request.draft_requests(drafts, own[-1].row, launch.started + patience)
                del drafts[self.scheduler.schedule_drafts(plan, request, len(checks)) :]
                wanted += checks[: len(drafts)]
            tokens = request.chunk_tokens(end) + drafts
            adapter = request.adapter and request.adapter.prepared
            tables = [table.pages for table in request.tables]
            state = plan_state(self.cache, request, end, len(drafts))
            media = request.media(request.computed, end + len(drafts))
            rest = adapter, request.retention, state, request.second_text, media
            chunks.append(Chunk(tokens, request.computed, tables, *rest))
            launch.scheduled.append(_Scheduled(request, end, len(own), drafts, request.preemptions))
            launch.tokens += len(tokens)
        return Batch(chunks, wanted, plan.page_copies)

    def _finish(self, launch: _Launch) -> list[Output]:
        samples, outputs, at = launch.results(), [], 0
        self.step_tokens, self._step_seconds = launch.tokens, time.monotonic() - launch.started
        self._pacer.observe(launch.tokens, self._step_seconds)
        drafted_ends: dict[Request, int] = {}
        for request, end, count, drafts, preemptions in launch.scheduled:
            first, at = at, at + count + len(drafts)
            if request.preemptions != preemptions:  # since it was launched
                continue
            for position, sample in enumerate(samples[first : first + count], end - count + 1):
                if not request.finish_reason and (output := request.accept(position, sample)):
                    outputs.append(output)
            if drafts and (accepted := verify(request, drafts, samples[first + count : at])):
                outputs += accepted
                drafted_ends[request] = end + len(accepted)
        if drafted_ends:
            self._commit_drafts(launch, drafted_ends)
        if self.speculator and launch.may_draft:
            drafted = {each.request: (each.end, each.drafts) for each in launch.scheduled}
            self.speculator.observe(drafted, self._step_seconds)
        for output in outputs:
            self._follow_up(output.request)
        self.cache.flush_events()
        return outputs

    def _commit_drafts(self, launch: _Launch, ends: dict[Request, int]) -> None:
        if self.backend.state_pages:
            chunks = []
            for request, start, *_ in launch.scheduled:
                end, tables = ends.get(request, start), [each.pages for each in request.tables]
                state = plan_state(self.cache, request, end)
                chunks.append(Chunk(request.tokens[start:end], start, tables, state=state))
            cast(RecurrentBackend, self.backend).accept_drafts(chunks)
        for request, end in ends.items():
            self.cache.commit(request, end)

    def _follow_up(self, request: Request) -> None:
        if request.finish_reason:
            self.abort(request)
        elif request.constraint:
            request.is_deferred = True
            self._deferred[request] = mask = request.constraint.prefetch()
            self._new_masks.append(mask)
