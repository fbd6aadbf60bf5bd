"""`AsyncLLM`, whose requests stream, share batches, and can be cancelled."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self

from plancha.engine.adapters import LoRARequest
from plancha.engine.params import SamplingParams
from plancha.errors import PlanchaError, RequestError, brief
from plancha.llm.base import Model
from plancha.llm.prompts import Chat, Prompt, pooling_inputs
from plancha.llm.results import Generation, PoolingCall
from plancha.text import outputs
from plancha.text.messages import Message
from plancha.text.outputs import RequestOutput
from plancha.text.pooling import Input, Task, pair_up
from plancha.text.streams import Streams


class AsyncLLM(Model):
    """It takes `LLM`'s arguments, and serves one event loop at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._streams: Streams | None = None
        self._running: dict[str, Generation] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def close(self) -> None:
        """Requests that are running end with an error."""
        streams, self._streams = self._streams, None
        if streams and self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(streams.fail, "this AsyncLLM has been closed")
        del streams
        super().close()

    shutdown = close

    async def generate(
        self,
        prompt: Prompt | Chat,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """An output for each token. Closing this, or cancelling its reader, aborts the request."""
        given = [prompt], sampling_params, lora_request, [priority], tokenization_kwargs
        [generation] = await asyncio.to_thread(self._prepare, *given)
        name = generation.request_id = request_id or f"plancha-{generation.request_id}"
        if self._running.setdefault(name, generation) is not generation:
            raise RequestError(f"a request with the id {brief(name)} is running", "request_id")
        try:
            async with aclosing(self._open().stream(generation.choices)) as deltas:
                async for delta in deltas:
                    if (output := generation.streamed(delta)) is None:
                        continue
                    if output.finished:  # a reader that stops here may use the id again at once
                        del self._running[name]
                    yield output
        finally:
            if self._running.get(name) is generation:
                del self._running[name]

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **template_options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        """The options are `tools`, `chat_template_kwargs` and the rest of `LLM.chat`'s."""
        template = self._generator.template
        if source := template_options.pop("chat_template", None):
            template = template.changed(source)
        chat = Chat(template, messages, template_options)
        return self.generate(chat, sampling_params, request_id, lora_request=lora_request)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each of them gives a last output, whose `finish_reason` is "abort"."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if generation := self._running.get(name):
                self._open().abort(generation.choices)

    async def embed(
        self, prompts: Prompt | Sequence[Prompt], **options: Any
    ) -> list[outputs.EmbeddingRequestOutput]:
        call = await self._pool("embed", pooling_inputs(prompts), options)
        return await asyncio.to_thread(call.embeddings)

    async def classify(
        self, prompts: Prompt | Sequence[Prompt], **options: Any
    ) -> list[outputs.ClassificationRequestOutput]:
        call = await self._pool("classify", pooling_inputs(prompts), options)
        return await asyncio.to_thread(call.classes)

    async def score(
        self, queries: str | Sequence[str], documents: str | Sequence[str], /, **options: Any
    ) -> list[outputs.ScoringRequestOutput]:
        call = await self._pool("score", pair_up(queries, documents), options)
        return await asyncio.to_thread(call.scores)

    async def _pool(
        self, task: Task, inputs: Sequence[Input], options: dict[str, Any]
    ) -> PoolingCall:
        call = await asyncio.to_thread(self._prepare_pooling, task, inputs, **options)
        async with aclosing(self._open().stream(call.job.choices)) as deltas:
            async for _ in deltas:
                pass
        return call

    def _open(self) -> Streams:
        engine, loop = self._generator.engine, asyncio.get_running_loop()
        if self._streams and self._loop and self._loop is not loop:
            if not self._loop.is_closed():
                raise PlanchaError("this AsyncLLM is in use on another event loop")
            self._streams.stop()
            self._streams = None
        if not self._streams:
            self._loop, self._streams = loop, Streams(engine)
            self._streams.start()
            self._lease.before_ending = self._streams.stop
        return self._streams
