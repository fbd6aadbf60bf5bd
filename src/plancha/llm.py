"""Generating text in process, with the interface of vLLM's `LLM`."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

from plancha import machine, runtime
from plancha.backends.choice import release_memory
from plancha.config import Config
from plancha.engine.adapters import Adapter, LoRARequest
from plancha.engine.inputs import RequestSpec
from plancha.engine.params import SamplingParams
from plancha.engine.pooling import PoolingRequest
from plancha.errors import PlanchaError, RequestError, brief
from plancha.progress import progress
from plancha.text.choice import Choice, Delta
from plancha.text.generator import Generator
from plancha.text.messages import Message
from plancha.text.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
)

Prompt = str | Sequence[int] | Mapping[str, Any]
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
        self.generator: Generator | None = self._runtime.load(source, config)

    def end(self) -> None:
        if self.generator:
            self._runtime.unload(self.generator)
        self.generator = None
        machine.trim_heap()

    def end_when_dropped(self) -> None:
        # The collector can run on one of the model's own threads, which could not wait for itself.
        if threading.current_thread() is threading.main_thread():
            self.end()
        else:
            threading.Thread(target=self.end, name="unloading").start()


class LLM:
    """A model loaded from a Hub id, a folder or a GGUF file.

    The options are those of `plancha serve`, in snake case. Calls from several threads take turns.
    All that are open in a process share its compute threads and its memory.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        for name in options.keys() & _IDLE_OPTIONS:
            logger.warning("%s has no effect in Plancha", name)
            del options[name]
        self._lease = _Lease(os.fspath(model), Config.of(**options))
        self._on_drop = weakref.finalize(self, self._lease.end_when_dropped)
        self._on_drop.atexit = False
        self._request_ids = itertools.count()
        self._turn = threading.Lock()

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

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete the prompts as one batch, and return their outputs in the same order.

        A prompt is a string, a list of token ids, `{"prompt": ...}` or `{"prompt_token_ids": ...}`.
        """
        return self._run(
            self._tokenize_all(prompts), sampling_params, lora_request, use_tqdm, priority
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list of them."""
        generator = self._generator
        template = generator.template
        if chat_template is not None:
            template = template.changed(chat_template)
        is_batch = len(messages) and isinstance(messages[0], list | tuple)
        texts = [
            template.render(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            for conversation in cast(
                Sequence[Sequence[Message]], messages if is_batch else [messages]
            )
        ]
        prompts = [
            (text, generator.encode(text, add_special_tokens=False, must_fit=True))
            for text in texts
        ]
        return self._run(prompts, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """Each prompt's pooled final hidden state, scaled to length 1."""
        batch = self._tokenize_all(prompts)
        adapters = self._adapters(lora_request, len(batch))
        choices = [
            self._generator.prepare_pooling(tokens, adapter=adapter)
            for (_, tokens), adapter in zip(batch, adapters, strict=True)
        ]
        self._compute(choices, use_tqdm)
        return [
            EmbeddingRequestOutput(
                request_id=str(next(self._request_ids)),
                outputs=EmbeddingOutput(cast(PoolingRequest, choice.request).embedding().tolist()),
                prompt_token_ids=choice.prompt_token_ids,
            )
            for choice in choices
        ]

    def reset_prefix_cache(self) -> bool:
        with self._turn:
            return self._generator.engine.cache.pool.forget()

    def _adapters(self, wanted: Adapters, count: int) -> list[Adapter | None]:
        each = wanted if isinstance(wanted, Sequence) else [wanted] * count
        if len(each) != count:
            raise RequestError(f"there are {count} prompts but {len(each)} lora_request")
        return [self._generator.engine.adapters.get(one) if one else None for one in each]

    def _compute(self, choices: Sequence[Choice], show_progress: bool) -> dict[Choice, list[Delta]]:
        deltas: dict[Choice, list[Delta]] = {choice: [] for choice in choices}
        with self._turn, progress("Generating", len(deltas), show_progress) as advance:
            for delta in self._generator.run(choices):
                deltas[delta.choice].append(delta)
                if delta.finish_reason:
                    advance(1)
        return deltas

    def _tokenize_all(
        self, prompts: Prompt | Sequence[Prompt]
    ) -> list[tuple[str | None, Sequence[int]]]:
        is_one = isinstance(prompts, str | Mapping) or (len(prompts) and type(prompts[0]) is int)
        return list(map(self._tokenize, cast(Sequence[Prompt], [prompts] if is_one else prompts)))

    def _tokenize(self, prompt: Prompt) -> tuple[str | None, Sequence[int]]:
        match prompt:
            case {"prompt_token_ids": [*tokens]} | [*tokens]:
                return None, tokens
            case str(text) | {"prompt": str(text)}:
                return text, self._generator.encode(text, add_special_tokens=True, must_fit=True)
        raise RequestError(f"a prompt must be text or a list of token ids, not {brief(prompt)}")

    def _run(
        self,
        prompts: Sequence[tuple[str | None, Sequence[int]]],
        params: Params,
        lora_request: Adapters,
        show_progress: bool,
        priorities: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if params is None else params
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        priorities = [0] * len(prompts) if priorities is None else priorities
        for name, count in {"sampling_params": len(params), "priority": len(priorities)}.items():
            if count != len(prompts):
                raise RequestError(f"there are {len(prompts)} prompts but {count} {name}")
        adapters = self._adapters(lora_request, len(prompts))
        groups: list[list[Choice]] = []
        jobs = zip(prompts, zip(params, adapters, priorities, strict=True), strict=True)
        for (shared, adapter, priority), alike in itertools.groupby(jobs, lambda job: job[1]):
            tokens = [prompt[1] for prompt, _ in alike]
            groups += self._generator.prepare_all(
                tokens, RequestSpec(shared.clone(), adapter, priority=priority)
            )
        deltas = self._compute([choice for group in groups for choice in group], show_progress)
        return [
            RequestOutput(
                request_id=str(next(self._request_ids)),
                prompt=text,
                prompt_token_ids=group[0].prompt_token_ids,
                prompt_logprobs=group[0].prompt_logprobs(),
                outputs=[_join(index, deltas[choice]) for index, choice in enumerate(group)],
                finished=True,
                num_cached_tokens=group[0].cached_tokens,
            )
            for (text, _), group in zip(prompts, groups, strict=True)
        ]


def _join(index: int, deltas: list[Delta]) -> CompletionOutput:
    tokens = [delta.token for delta in deltas if delta.token is not None]
    logprobs = cumulative = None
    if deltas[0].choice.params.reported_logprobs is not None:
        logprobs = [delta.logprobs for delta in deltas if delta.logprobs]
        cumulative = sum(each[token].logprob for each, token in zip(logprobs, tokens, strict=True))
    return CompletionOutput(
        index=index,
        text="".join(delta.text for delta in deltas),
        token_ids=tokens,
        cumulative_logprob=cumulative,
        logprobs=logprobs,
        finish_reason=deltas[-1].finish_reason,
        stop_reason=deltas[-1].stop_reason,
    )
