"""What the routes for embeddings, classes and scores share."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import Response
from pydantic import AliasChoices, Field
from pydantic_core import to_json

from plancha.errors import PromptTooLongError, RequestError
from plancha.server.errors import Json
from plancha.server.protocols.prompts import list_prompts, render
from plancha.server.protocols.reply import Reply
from plancha.server.protocols.schemas import Conversation, PromptBody, Prompts
from plancha.server.protocols.truncation import TokenCount, prompt_room
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.text.images import count_images
from plancha.text.pooling import Input, PoolingJob, Task
from plancha.text.truncation import Truncation

MAX_INPUTS = 2048  # as at OpenAI
MAX_REPLY_NUMBERS = 16 << 20
# Only a few of a call's inputs are in the engine at once, so they count for less in the queue.
_INPUTS_PER_PLACE = 8


class PoolingBody(PromptBody):
    padding: Literal["do_not_pad"] = "do_not_pad"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    instruction: str | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize")
    )

    def truncation(self, room: int, by_default: bool) -> Truncation | None:
        asked = self.truncate_prompt_tokens
        asked = -1 if asked is None and by_default else asked
        return Truncation.of(asked, room, self.truncation_side or "right")

    def how_to_truncate(self) -> str:
        return "truncate_prompt_tokens of -1"


class TruncatingBody(PoolingBody):
    """For the APIs that have a switch."""

    truncate: bool | None = None

    def truncation(self, room: int, by_default: bool) -> Truncation | None:
        return super().truncation(room, by_default if self.truncate is None else self.truncate)

    def how_to_truncate(self) -> str:
        return "truncate set to true"


class InputBody(PoolingBody):
    input: Prompts = None
    messages: list[Any] | None = None  # a conversation, or a list of them
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def inputs(self, service: Service) -> list[Input]:
        if (self.input is None) == (self.messages is None):
            raise RequestError("give either input or messages", "input")
        if not (conversations := self._conversations()):
            return list_prompts(self.input, "input", most=MAX_INPUTS)
        self.add_special_tokens &= "add_special_tokens" in self.model_fields_set
        if any(count_images(message) for each in conversations for message in each.messages):
            raise RequestError("only text content is supported in what is pooled", "messages")
        return [render(service, each)[1] for each in conversations]

    def _conversations(self) -> list[Conversation]:
        """The conversations in `messages` or in `input`. Text and token ids have none."""
        match self.input if self.messages is None else self.messages:
            case [[dict(), *_], *_] as batch:
                given = list_prompts(batch, "messages", most=MAX_INPUTS)
            case [dict(), *_] as messages:
                given = [messages]
            case _ if self.messages is None:
                return []
            case _:
                raise RequestError("messages must be a list of messages, or of lists", "messages")
        options = self.model_dump(include=Conversation.model_fields.keys() - {"messages"})
        return [Conversation(messages=messages, **options) for messages in given]


class PoolingReply(Reply):
    def __init__(
        self, service: Service, body: PoolingBody, task: Task, inputs: Sequence[Input]
    ) -> None:
        if not 0 < len(inputs) <= MAX_INPUTS:
            raise RequestError(f"there are {len(inputs)} inputs; give 1 to {MAX_INPUTS}", "input")
        self.job = job = PoolingJob(
            service.generator,
            task,
            body.truncation(prompt_room(service, 0), service.options.auto_truncate),
            prompt_name=body.prompt_name,
            instruction=body.instruction,
            add_special_tokens=body.add_special_tokens,
            dimensions=body.dimensions,
            activates=body.use_activation,
            count=TokenCount(service).add,
        )
        adapters = [service.adapter(body.model)] * len(inputs)
        salt = current().account.salt(body.cache_salt)
        try:
            choices = job.prepare(inputs, adapters, salt=salt, priority=body.priority)
        except PromptTooLongError as error:
            error.args = (f"{error}; with {body.how_to_truncate()}, it would be cut to fit",)
            raise
        super().__init__(service, body, choices)
        self.tokens = sum(choice.request.prompt_length for choice in choices)
        if (
            task.startswith("token_")
            and self.tokens * service.generator.pooler.width > MAX_REPLY_NUMBERS
        ):
            raise RequestError(f"the reply would have over {MAX_REPLY_NUMBERS} numbers", "input")

    @property
    def places(self) -> int:
        return -(-len(self.choices) // _INPUTS_PER_PLACE)

    def heading(self, prefix: str) -> Json:
        """The fields that vLLM's replies have beside their data."""
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens, "completion_tokens": 0}
        return {
            "id": f"{prefix}-{self.id}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            "usage": usage | {"completion_tokens_details": None},
        }


def numbers_response(content: object) -> Response:
    """There may be millions of floats. This writes them fast, and takes generators for lists."""
    return Response(to_json(content), media_type="application/json")
