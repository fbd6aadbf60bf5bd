"""`LLMEngine`, whose caller runs each step."""

import os
from collections.abc import Iterable
from typing import Any

from plancha.engine.adapters import LoRARequest
from plancha.engine.params import SamplingParams
from plancha.engine.request import Request
from plancha.errors import RequestError, brief
from plancha.llm.base import Model
from plancha.llm.prompts import Prompt
from plancha.llm.results import Generation
from plancha.text.choice import Choice
from plancha.text.outputs import RequestOutput


class LLMEngine(Model):
    """It takes `LLM`'s arguments, and belongs to one thread at a time."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._running: dict[str, Generation] = {}
        self._owners: dict[Request, tuple[Generation, Choice]] = {}

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> None:
        if request_id in self._running:
            raise RequestError(
                f"a request with the id {brief(request_id)} is running", "request_id"
            )
        [generation] = self._prepare([prompt], params, lora_request, [priority])
        generation.request_id, self._running[request_id] = request_id, generation
        for choice in generation.choices:
            self._owners[choice.request] = generation, choice
            self._generator.engine.add(choice.request)

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        for name in [request_ids] if isinstance(request_ids, str) else request_ids:
            if generation := self._running.pop(name, None):
                for choice in generation.choices:
                    self._release(choice)

    def has_unfinished_requests(self) -> bool:
        return bool(self._running)

    def get_num_unfinished_requests(self) -> int:
        return len(self._running)

    def step(self) -> list[RequestOutput]:
        """An output for each new token. A request that fails ends with the reason "error"."""
        results = []
        for output in self._generator.engine.step():
            if owners := self._owners.get(output.request):  # or it ran on past a stop string
                generation, choice = owners
                results.append(generation.streamed(delta := choice.advance(output)))
                if delta.finish_reason:
                    self._release(choice)
                if generation.finished:
                    del self._running[generation.request_id]
        return [each for each in results if each]

    def _release(self, choice: Choice) -> None:
        if self._owners.pop(choice.request, None):
            self._generator.engine.abort(choice.request)
