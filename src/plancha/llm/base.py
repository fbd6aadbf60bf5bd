"""What `LLM`, `AsyncLLM` and `LLMEngine` share: holding a model, and preparing its requests."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from plancha import machine, runtime
from plancha.backends.choice import release_memory
from plancha.config import Config
from plancha.engine.adapters import Adapter, LoRARequest
from plancha.engine.inputs import RequestSpec
from plancha.engine.params import PoolingParams, SamplingParams
from plancha.errors import PlanchaError, RequestError, naming_index
from plancha.llm.arguments import EngineArgs
from plancha.llm.prompts import Chat, Prompt, text_or_tokens, truncation_of
from plancha.llm.results import Generation, PoolingCall
from plancha.llm.tokenizer import TokenizerView
from plancha.text.generator import Generator
from plancha.text.images import ImageText
from plancha.text.pooling import Input, PoolingJob, Task
from plancha.text.truncation import encode_prompt

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None

logger = logging.getLogger(__name__)

# What scripts written for vLLM often pass.
_IDLE_OPTIONS = {
    "block_size",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_lora",
    "max_lora_rank",
    "swap_space",
    "trust_remote_code",
}


class _Lease:
    """An LLM's model in the shared runtime. It outlives an LLM that is dropped, to unload it."""

    def __init__(self, source: str, config: Config) -> None:
        self._runtime = runtime.SHARED
        self.before_ending: Callable[[], None] | None = None
        self.generator: Generator | None = self._runtime.load(source, config)

    def end(self) -> None:
        if self.before_ending:
            self.before_ending()
        if self.generator:
            self._runtime.unload(self.generator)
        self.generator = self.before_ending = None
        machine.trim_heap()

    def end_when_dropped(self) -> None:
        # The collector can run on one of the model's own threads, which could not wait for itself.
        if threading.current_thread() is threading.main_thread():
            self.end()
        else:
            threading.Thread(target=self.end, name="unloading").start()


class Model:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        for name in options.keys() & _IDLE_OPTIONS:
            logger.warning("%s has no effect in Plancha", name)
            del options[name]
        if kept := options.pop("max_cpu_loras", None):  # vLLM's max_loras is for one batch
            options["max_loras"] = kept
        self._lease = _Lease(os.fspath(model), Config.of(**options))
        self._on_drop = weakref.finalize(self, self._lease.end_when_dropped)
        self._on_drop.atexit = False
        self._request_ids = itertools.count()
        self._turn = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def close(self) -> None:
        """Give back the model's threads, processes and memory, once any running call has ended."""
        with self._turn:
            if self._on_drop.detach():
                self._lease.end()
                release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _generator(self) -> Generator:
        if (generator := self._lease.generator) is None:
            raise PlanchaError("this LLM has been closed; make a new one")
        return generator

    def get_default_sampling_params(self) -> SamplingParams:
        """What `sampling_params=None` stands for: the model's own settings."""
        return SamplingParams(**self._generator.defaults)

    def get_tokenizer(self) -> TokenizerView:
        return TokenizerView(self._generator.vocabulary, self._generator.template)

    def _prepare(
        self,
        prompts: Sequence[Prompt | Chat],
        params: Params,
        lora_request: Adapters,
        priorities: Sequence[int] | None = None,
        tokenization: Mapping[str, Any] | None = None,
    ) -> list[Generation]:
        generator = self._generator
        generator.check_generates()
        params = self.get_default_sampling_params() if params is None else params
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        priorities = [0] * len(prompts) if priorities is None else priorities
        for name, count in {"sampling_params": len(params), "priority": len(priorities)}.items():
            if count != len(prompts):
                raise RequestError(f"there are {len(prompts)} prompts but {count} {name}")
        settings = zip(params, self._adapters(lora_request, len(prompts)), priorities, strict=True)
        texts: list[str | None] = []

        def encode(prompt: Prompt | Chat, params: SamplingParams) -> list[int]:
            room = generator.engine.max_model_len - (
                1 if params.max_tokens is None else params.max_tokens
            )
            truncation = truncation_of(params.truncate_prompt_tokens, tokenization, room, "left")
            given = prompt.render(generator) if isinstance(prompt, Chat) else text_or_tokens(prompt)
            adds = (tokenization or {}).get("add_special_tokens", not isinstance(prompt, Chat))
            texts.append(
                given if isinstance(given, str) and not isinstance(given, ImageText) else None
            )
            return encode_prompt(generator, given, truncation, adds=adds).tokens

        groups = []
        with naming_index(len(prompts) > 1) as numbered:
            jobs = numbered(zip(prompts, settings, strict=True))
            for (shared, adapter, priority), alike in itertools.groupby(jobs, lambda job: job[1]):
                spec = RequestSpec(shared.clone(), adapter, priority=priority)
                groups += generator.prepare_all((encode(x, spec.params) for x, _ in alike), spec)
        return [
            Generation(str(next(self._request_ids)), text, group)
            for text, group in zip(texts, groups, strict=True)
        ]

    def _prepare_pooling(
        self,
        task: Task,
        inputs: Sequence[Input],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        lora_request: Adapters = None,
        chat_template: str | None = None,
    ) -> PoolingCall:
        generator, params = self._generator, pooling_params or PoolingParams()
        if truncate_prompt_tokens is not None:
            params = replace(params, truncate_prompt_tokens=truncate_prompt_tokens)
        room = generator.engine.max_model_len
        job = PoolingJob(
            generator,
            task,
            truncation_of(params.truncate_prompt_tokens, tokenization_kwargs, room, "right"),
            prompt_name=params.prompt_name,
            add_special_tokens=(tokenization_kwargs or {}).get("add_special_tokens", True),
            dimensions=params.dimensions,
            activates=params.use_activation,
            template=generator.template.changed(chat_template) if chat_template else None,
        )
        job.prepare(inputs, self._adapters(lora_request, len(inputs)))
        return PoolingCall(job, map(str, self._request_ids))

    def _adapters(self, wanted: Adapters, count: int) -> list[Adapter | None]:
        each = wanted if isinstance(wanted, Sequence) else [wanted] * count
        if len(each) != count:
            raise RequestError(f"there are {count} prompts but {len(each)} lora_request")
        return [self._generator.engine.adapters.get(one) if one else None for one in each]
