"""The step loop: schedule, run, and hand out the results."""

import hashlib
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, cast

from plancha.backends.batch import (
    Backend,
    Batch,
    Chunk,
    LogitsRequest,
    Sample,
    Sampling,
    Tapped,
    pack_biases,
    pack_tokens,
)
from plancha.cooperation import checkpoint
from plancha.engine.adapters import Adapter, AdapterCache
from plancha.engine.config import SchedulerConfig
from plancha.engine.ordering import ByLag, ByPriority, Ordering
from plancha.engine.pacer import TARGET_SECONDS, UNWATCHED_SECONDS, Pacer
from plancha.engine.params import SamplingParams
from plancha.engine.pooling import PoolingRequest
from plancha.engine.request import Event, Request
from plancha.engine.scheduler import Plan, Scheduler
from plancha.engine.speculation.speculator import Speculator
from plancha.engine.statistics import MAX_TOKENS, Statistics
from plancha.engine.tiers import Tiers
from plancha.errors import PromptTooLongError, RequestError, brief
from plancha.kv.config import CacheConfig
from plancha.kv.pool import PagePool
from plancha.kv.retention import retention_for

if TYPE_CHECKING:
    from plancha.kv.events import KvEvents

# As in vLLM. Much below it, dividing logits by the temperature overflows.
MIN_TEMPERATURE = 0.01
# The others wait for a mask for this share of a step. After that its request sits out.
_MASK_PATIENCE = 0.25
# With no others, this only bounds how long an abort or a new request waits.
_IDLE_MASK_SECONDS = 0.05

# Who wants a draw, the position that it decides, and the guess before it that it rests on.
Asker = tuple[Request, int, int | None]


class Engine:
    """`prepare` may be called from any thread; the other methods from only one at a time."""

    def __init__(
        self,
        backend: Backend,
        config: SchedulerConfig,
        cache_config: CacheConfig,
        *,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int],
        events: "KvEvents | None" = None,
    ) -> None:
        self.backend = backend
        self.config = config
        self.cache_config = cache_config
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.max_logprobs = vocab_size if config.max_logprobs == -1 else config.max_logprobs
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
        pool = PagePool(
            backend.pages, backend.page_tokens, prefix_caching=cache_config.shares_pages
        )
        self.scheduler: Scheduler[Request] = Scheduler(pool, config.max_num_seqs)
        self.adapters = AdapterCache(backend, config.max_loras)
        self.speculator: Speculator | None = None
        self.tier: Tiers | None = None
        self.events = pool.watcher = events
        self.failure: Callable[[], str | None] = lambda: None  # of what can fail between steps
        self.statistics = Statistics() if cache_config.kv_statistics else None
        orderings: dict[str, Ordering] = {
            "priority": ByPriority(),
            "slo": ByLag(config.ttft_target, config.tbt_target),
        }
        self._ordering = orderings.get(config.scheduling_policy)
        self.max_step_tokens = config.step_tokens
        self.step_tokens = 0  # that the last step computed
        self._pacer = Pacer(config.step_tokens)
        self._seeds = random.Random(config.seed)
        self._step_seconds = 0.0
        self._deferred: dict[Request, Future[bytes]] = {}  # each with the mask that it needs
        self._new_masks: list[Future[bytes]] = []

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def prepare(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        adapter: Adapter | None = None,
        salt: str = "",
        priority: int = 0,
    ) -> list[Request]:
        """Check a prompt and its parameters, and make a request for each choice."""
        return next(self.prepare_all([prompt], params, adapter, salt, priority))

    def prepare_all(
        self,
        prompts: Iterable[Sequence[int]],
        params: SamplingParams,
        adapter: Adapter | None = None,
        salt: str = "",
        priority: int = 0,
    ) -> Iterator[list[Request]]:
        """The same for several prompts, whose requests share all that comes of the parameters."""
        if not isinstance(priority, Integral):
            raise RequestError(
                f"priority must be a whole number, not {brief(priority)}", "priority"
            )
        if priority and self.config.scheduling_policy != "priority":
            raise RequestError("priority needs --scheduling-policy priority", "priority")
        params = params.for_model(self.vocab_size, self.max_logprobs)
        sampling = self._sampling(params)
        stop_tokens = frozenset(self.checked_ids(params.stop_token_ids or (), "stop_token_ids"))
        stop_tokens = stop_tokens if params.ignore_eos else stop_tokens | self.end_tokens
        self.checked_ids(params.logprob_token_ids or (), "logprob_token_ids")
        root = b""
        if adapter or salt:
            root = hashlib.sha256(ascii((adapter and adapter.digest, salt)).encode()).digest()
        if self.events and adapter and not salt:
            self.events.adapters[root] = adapter.name
        room = self.max_model_len if params.max_tokens is None else params.max_tokens
        for prompt in prompts:
            checkpoint()
            self._check_lengths(len(prompt), params)
            retention = retention_for(
                self.cache_config.kv_policy, self.cache_config.kv_budget, len(prompt)
            )
            tokens = self.checked_ids(prompt, "prompt")
            seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
            prompt_scores: list[Sample] = []
            yield [
                Request(
                    tokens.copy(),
                    params=params,
                    sampling=replace(sampling, seed=(int(seed) + choice) % 2**64),
                    prompt_length=len(tokens),
                    max_length=min(len(tokens) + room, self.max_model_len),
                    stop_tokens=stop_tokens,
                    prompt_scores=prompt_scores,
                    adapter=adapter,
                    root=root,
                    retention=retention,
                    priority=priority,
                )
                for choice in range(params.n)
            ]

    def prepare_pooling(
        self,
        prompt: Sequence[int],
        adapter: Adapter | None,
        salt: str,
        priority: int = 0,
        *,
        mean: bool,
    ) -> PoolingRequest:
        """A request for the last token's hidden state, or for the mean of every token's."""
        [request] = self.prepare(
            prompt, SamplingParams(max_tokens=0, seed=0), adapter, salt, priority
        )
        return PoolingRequest(**vars(request), first_pooled=0 if mean else len(prompt) - 1)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.remove(request)
        self._deferred.pop(request, None)
        if request.constraint:
            request.constraint.close()
        if self.tier:
            self.tier.forget(request)
        if self.speculator:
            self.speculator.forget(request)

    def step(self, *, is_watched: bool = False) -> list[Event]:
        """A step that is watched is kept short even if nothing here is decoding."""
        decoding = sum(each.is_decoding for each in self.scheduler.running)
        budget = self._begin(decoding or is_watched)
        patience = TARGET_SECONDS / 2 if decoding else UNWATCHED_SECONDS
        ready = (
            self.tier.restore(budget, patience, self._pacer.token_seconds) if self.tier else None
        )
        plan = self.scheduler.schedule(budget, ready)
        if not plan.ends:
            self.step_tokens = 0
            return self._finish([])
        # Beside a prompt, a step is bound by arithmetic, and a guess costs as much as a token.
        speculator = self.speculator if all(each.is_decoding for each in plan.ends) else None
        starts = {each: len(each.tokens) for each in plan.ends} if speculator else {}
        drafts = speculator.draft(list(starts), budget - len(starts)) if speculator else {}

        started = time.monotonic()
        batch, askers = self._assemble(plan, drafts, started)
        results = self.backend.run(batch)
        self._timed(seconds := time.monotonic() - started)
        if self.statistics and self.statistics.tokens < MAX_TOKENS:
            self.statistics.observe(*cast(Tapped, self.backend).tapped(self.step_tokens))

        events = []
        for (request, position, premise), sample in zip(askers, results, strict=True):
            if request.finish_reason:
                continue
            if premise is not None:
                if plan.ends[request] != position - 1 or request.tokens[-1] != premise:
                    continue
                plan.ends[request] = position
            if event := request.accept(position, sample):
                events.append(event)
        self.scheduler.complete(plan)
        if self.tier:
            for request in plan.ends:
                self.tier.save(request)
        if speculator:
            speculator.observe(starts, drafts, seconds)
        return self._finish(events)

    def _begin(self, decoding: int) -> int:
        """Put the queues in order, and return the step's budget."""
        if self._deferred:
            self._collect_masks()
        if self._ordering:
            self._ordering.arrange(self.scheduler, time.monotonic())
        return self._pacer.budget(decoding)

    def _collect_masks(self) -> None:
        if self.step_tokens:
            wait(self._new_masks, _MASK_PATIENCE * self._step_seconds)
        else:
            wait(self._deferred.values(), _IDLE_MASK_SECONDS, FIRST_COMPLETED)
        self._new_masks = []
        for request in [each for each, mask in self._deferred.items() if mask.done()]:
            request.is_deferred = False
            del self._deferred[request]

    def _timed(self, seconds: float) -> None:
        self._step_seconds = seconds
        self._pacer.observe(self.step_tokens, seconds)

    def _finish(self, events: list[Event]) -> list[Event]:
        for request in (event.request for event in events):
            if request.finish_reason:
                self.abort(request)
            elif request.constraint:
                request.is_deferred = True
                self._deferred[request] = mask = request.constraint.prefetch()
                self._new_masks.append(mask)
        if self.events:
            self.events.flush()
        return events

    def _assemble(
        self, plan: Plan[Request], drafts: dict[Request, list[int]], now: float
    ) -> tuple[Batch, list[Asker]]:
        """Cuts the drafts down to the guesses that the batch checks."""
        chunks: list[Chunk] = []
        logits_requests: list[LogitsRequest] = []
        askers: list[Asker] = []
        rows = 0
        is_alone = len(self.scheduler.running) == 1
        deadline = now + max(_MASK_PATIENCE * self._step_seconds, is_alone * _IDLE_MASK_SECONDS)
        for request, end in plan.ends.items():
            start, request.started = request.computed, request.started or now
            tokens = request.tokens[start:end]
            for position, wanted in request.logits_requests(end, rows):
                logits_requests.append(wanted)
                askers.append((request, position, None))
            if guesses := drafts.pop(request, None):
                checks = request.check_draws(guesses, logits_requests[-1].row, deadline)
                if checks and self.scheduler.pool.extend(request.table, end + len(checks)):
                    drafts[request] = guesses = guesses[: len(checks)]
                    tokens += guesses
                    logits_requests += checks
                    askers += [(request, end + at, token) for at, token in enumerate(guesses, 1)]
            adapter = request.adapter and request.adapter.prepared
            chunks.append(Chunk(tokens, start, request.table.pages, adapter, request.retention))
            rows += len(tokens)
        self.step_tokens = rows
        return Batch(chunks, logits_requests, plan.page_copies), askers

    def _sampling(self, params: SamplingParams) -> Sampling:
        self.checked_ids(biases := params.logit_bias or {}, "logit_bias")
        only = self.checked_ids(params.allowed_token_ids or (), "allowed_token_ids")
        return Sampling(
            temperature=float(params.temperature and max(params.temperature, MIN_TEMPERATURE)),
            top_k=int(params.top_k) if 0 < params.top_k < self.vocab_size else 0,
            top_p=float(params.top_p),
            min_p=float(params.min_p),
            repetition_penalty=float(params.repetition_penalty),
            frequency_penalty=float(params.frequency_penalty),
            presence_penalty=float(params.presence_penalty),
            logit_bias=pack_biases(biases),
            only=pack_tokens(set(only)),
        )

    def _check_lengths(self, prompt_length: int, params: SamplingParams) -> None:
        if not prompt_length:
            raise RequestError("the prompt is empty", "prompt")
        limit = f"This model's maximum context length is {self.max_model_len} tokens"
        least_output = max(params.min_tokens, params.max_tokens != 0)
        if prompt_length + least_output > self.max_model_len:
            raise PromptTooLongError(
                f"{limit}, but the prompt has {prompt_length} "
                f"and the output needs at least {int(least_output)} more",
                prompt_length,
                self.max_model_len - least_output,
            )
        if (params.max_tokens or 0) > self.max_model_len:
            raise RequestError(f"{limit}, but max_tokens is {params.max_tokens}", "max_tokens")

    def checked_ids(self, ids: Iterable[int], param: str) -> list[int]:
        for token in ids:
            is_whole = type(token) is int or (
                isinstance(token, Integral) and type(token) is not bool
            )
            if not (is_whole and 0 <= token < self.vocab_size):
                raise RequestError(
                    f"{param} has the token id {brief(token)}, "
                    f"but this model's ids run from 0 to {self.vocab_size - 1}",
                    param,
                )
        return list(map(int, ids))
