"""Checking prompts and their parameters, and making the engine's requests from them."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from numbers import Integral
from typing import Any

from plancha.backends.batch import Sample, Sampling, pack_biases, pack_tokens
from plancha.cooperation import checkpoint
from plancha.engine.adapters import Adapter
from plancha.engine.config import SchedulerConfig
from plancha.engine.images import ImagePrompt, ImageRequest
from plancha.engine.params import SamplingParams
from plancha.engine.penalties import TokenCounts
from plancha.engine.pooling import PoolingInput, PoolingRequest, pooled_span
from plancha.engine.request import Request
from plancha.engine.scheduler import BACKGROUND
from plancha.errors import PromptTooLongError, RequestError, brief
from plancha.kv.manager import KvCacheManager
from plancha.kv.page_table import ROOT, PageHash

# As in vLLM. Much below it, dividing logits by the temperature overflows.
MIN_TEMPERATURE = 0.01
# A request's own, or with its key's name before it, which no request's text can equal.
Salt = str | tuple[str, str]


@dataclass(frozen=True)
class RequestSpec:
    """All that is asked for a prompt."""

    params: SamplingParams
    adapter: Adapter | None = None
    salt: Salt = ""  # only requests with the same one share cached prefixes
    priority: int = 0


class InputProcessor:
    def __init__(
        self,
        cache: KvCacheManager,
        config: SchedulerConfig,
        vocab_size: int,
        max_model_len: int,
        end_tokens: Iterable[int],
        is_encoder: bool,
    ) -> None:
        self.is_encoder = is_encoder
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.max_logprobs = vocab_size if config.max_logprobs == -1 else config.max_logprobs
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
        self._cache = cache
        self._has_priorities = config.scheduling_policy == "priority"
        self._seeds = random.Random(config.seed)

    def prepare(
        self, prompts: Iterable[Sequence[int]], spec: RequestSpec
    ) -> Iterator[list[Request]]:
        """For each prompt, a request for each choice. They share all that comes of the spec."""
        self._check_priority(spec.priority)
        params = spec.params.for_model(self.vocab_size, self.max_logprobs)
        sampling, root = self._sampling(params), self._root(spec)
        stop_tokens = frozenset(self.checked_ids(params.stop_token_ids or (), "stop_token_ids"))
        stop_tokens = stop_tokens if params.ignore_eos else stop_tokens | self.end_tokens
        self.checked_ids(params.logprob_token_ids or (), "logprob_token_ids")
        room = self.max_model_len if params.max_tokens is None else params.max_tokens
        for prompt in prompts:
            checkpoint()
            self._check_lengths(len(prompt), params)
            tokens = self.checked_ids(prompt, "prompt")
            penalised = pack_tokens(set(tokens)) if params.repetition_penalty != 1 else b""
            seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
            prompt_scores: list[Sample] = []
            first_turn = self._first_turn(tokens) if self._cache.state_pages else 0
            kind, salts = _kind_of(prompt, self._cache.pool.page_tokens)
            yield [
                kind(
                    tokens.copy(),
                    tables=tables,
                    root=root,
                    retention=self._cache.retention_for(len(tokens)),
                    priority=spec.priority,
                    first_turn=first_turn,
                    params=params,
                    sampling=replace(sampling, seed=(int(seed) + choice) % 2**64),
                    prompt_length=len(tokens),
                    max_length=min(len(tokens) + room, self.max_model_len),
                    stop_tokens=stop_tokens,
                    prompt_scores=prompt_scores,
                    penalised_prompt=penalised,
                    output_counts=TokenCounts() if params.penalises else None,
                    adapter=spec.adapter,
                )
                for choice, tables in enumerate(
                    self._cache.new_tables(tokens, root, params.n, salts)
                )
            ]

    def prepare_pooling(
        self, inputs: Iterable[PoolingInput], modes: Sequence[str], **spec: Any
    ) -> Iterator[PoolingRequest]:
        """Further keywords are those of `RequestSpec`."""
        given, kept = tee(inputs)
        whole = RequestSpec(SamplingParams(max_tokens=0, seed=0), **spec)
        groups = self.prepare((each.tokens for each in given), whole)
        for [request], each in zip(groups, kept, strict=True):
            request.second_text, span = each.second_text, pooled_span(modes, each)
            yield PoolingRequest(**vars(request), modes=modes, span=span, is_whole=self.is_encoder)

    def _first_turn(self, tokens: list[int]) -> int:
        """A message ends with the token that would end a reply. Some templates open with one."""
        ends = (at for at, token in enumerate(tokens) if token in self.end_tokens)
        return next((at for at in ends if at >= self._cache.pool.page_tokens), 0)

    def _root(self, spec: RequestSpec) -> PageHash:
        adapter = spec.adapter
        if not (adapter or spec.salt):
            return ROOT
        root = hashlib.sha256(ascii((adapter and adapter.digest, spec.salt)).encode()).digest()
        if self._cache.events and adapter and not spec.salt:
            self._cache.events.adapters[root] = adapter.name
        return root

    def _check_priority(self, priority: int) -> None:
        if not isinstance(priority, Integral):
            raise RequestError(
                f"priority must be a whole number, not {brief(priority)}", "priority"
            )
        if priority and not (self._has_priorities or priority == BACKGROUND):
            raise RequestError("priority needs --scheduling-policy priority", "priority")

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
            more = f" and the output needs at least {int(least_output)} more" * bool(least_output)
            raise PromptTooLongError(
                f"{limit}, but the prompt has {prompt_length}{more}",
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


def _kind_of(
    prompt: Sequence[int], page_tokens: int
) -> tuple[Callable[..., Request], dict[int, bytes]]:
    """What makes its requests, and its pages' salts."""
    if not isinstance(prompt, ImagePrompt):
        return Request, {}
    return partial(ImageRequest, prompt=prompt, shifts=prompt.shifts()), prompt.salts(page_tokens)
