"""What the requests of Responses and of Anthropic's API share. Each becomes a chat request."""

from typing import Any, ClassVar, Literal, Self

from plancha.cooperation import checkpoint
from plancha.errors import PromptTooLongError, RequestError, brief
from plancha.server.errors import Json
from plancha.server.protocols.prompts import render
from plancha.server.protocols.schemas import ChatBody, PromptBody, SamplingFields
from plancha.server.service import Service


class BlockBody(PromptBody, SamplingFields):
    """The shared fields: vLLM's extensions, which mean here what they do in chat."""

    refused: ClassVar[tuple[str, ...]] = ()  # unless they ask for nothing

    n: Literal[1] = 1
    stream: bool = False
    include_reasoning: bool = True
    thinking_token_budget: int | None = None
    chat_template_kwargs: Json | None = None
    structured_outputs: Json | None = None
    kv_transfer_params: Json | None = None

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        for name in filter(values.get, cls.refused):
            raise RequestError(f"{name} is not supported (it was {brief(values[name])})", name)
        return super().parse(values)

    def as_chat(self, **fields: Any) -> ChatBody:
        shared = self.model_dump(include=set(BlockBody.model_fields), exclude_unset=True)
        return ChatBody.parse(shared | {k: v for k, v in fields.items() if v is not None})


def count_prompt(service: Service, chat: ChatBody, *, must_fit: bool = False) -> int:
    checkpoint()
    _, prompt = render(service, chat)
    special = chat.add_special_tokens
    return len(service.generator.encode(prompt, add_special_tokens=special, must_fit=must_fit))


def measure_prompt(service: Service, chat: ChatBody, messages: list[Json]) -> int:
    """The prompt's tokens with these messages. It is an estimate if they are far too long."""
    try:
        return count_prompt(service, chat.model_copy(update={"messages": messages}), must_fit=True)
    except PromptTooLongError as error:
        return error.length
