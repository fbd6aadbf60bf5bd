"""A request of Responses, as a chat request."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from plancha.errors import PromptTooLongError, RequestError, brief
from plancha.server.errors import Json, NotFoundError
from plancha.server.protocols.block_request import BlockBody, count_prompt
from plancha.server.protocols.prompts import prepare_chat
from plancha.server.protocols.responses.items import History
from plancha.server.protocols.responses.tools import Tools, warn_not_enforced
from plancha.server.protocols.responses.truncation import truncate
from plancha.server.protocols.toolbox import warn_once
from plancha.server.response_store import ResponseStore
from plancha.server.service import Service
from plancha.text.choice import Choice

_UNFINISHED = ("in_progress", "incomplete")


class TextSetting(BaseModel):
    format: Json | None = {"type": "text"}
    verbosity: str | None = None


class ReasoningSetting(BaseModel):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # Only the values that ask for nothing are supported.
    mode: Literal["standard"] | None = None
    experimental: None = None


class CacheOptions(BaseModel):
    prewarm: Literal[False] | None = None


class ResponsesBody(BlockBody):
    refused = (
        "background",
        "context_management",
        "conversation",
        "enable_response_messages",
        "moderation",
        "previous_input_messages",
        "prompt",
        "top_logprobs",
    )

    input: str | list[Json] = []  # noqa: RUF012
    instructions: str | None = None
    max_output_tokens: int | None = None
    max_tool_calls: NonNegativeInt | None = None
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextSetting = TextSetting()
    reasoning: ReasoningSetting = ReasoningSetting()
    truncation: Literal["auto", "disabled"] = "disabled"
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] | None = None
    include: list[str] | None = None
    prompt_cache_options: CacheOptions = CacheOptions()


class Translation:
    """The body as a chat. `inputs` are all the items before the output, stored ones included."""

    def __init__(self, service: Service, body: ResponsesBody) -> None:
        if "message.output_text.logprobs" in (body.include or ()):
            raise RequestError("logprobs are given only by the completions routes", "include")
        self.inputs = all_inputs(service, body)
        self.tools = Tools(body.tools)
        history = History(self.inputs, self.tools)
        settings = body.model_dump(include={"text", "reasoning"}) | history.settings
        text = TextSetting.model_validate(settings["text"])
        reasoning = ReasoningSetting.model_validate(settings["reasoning"])
        if text.verbosity not in (None, "medium"):
            warn_once("text.verbosity is a hint for OpenAI's models, and has no effect here.")
        messages = history.finished(with_old_reasoning=reasoning.context != "current_turn")
        opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
        last = self.inputs[-1]
        is_continued = last.get("role") == "assistant" and last.get("status") in _UNFINISHED
        self.chat = body.as_chat(
            messages=opening + messages,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
            max_tokens=body.max_output_tokens,
            tool_choice=self.tools.choose(body.tool_choice),
            tools=self.tools.box.listed,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=(form := text.format)
            and {"type": form.get("type"), "json_schema": form},
            reasoning_effort=reasoning.effort,
        )
        if body.truncation == "auto":
            self.chat = truncate(service, self.chat)

    def prepare(self, service: Service) -> list[Choice]:
        if self.tools.patterns:
            try:
                return prepare_chat(service, self.chat, self.tools.offered(with_patterns=True))
            except PromptTooLongError:
                raise
            except RequestError:  # if the patterns were not the cause, it is raised again below
                choices = prepare_chat(service, self.chat, self.tools.offered(with_patterns=False))
                warn_not_enforced()
                return choices
        return prepare_chat(service, self.chat, self.tools.offered(with_patterns=False))


def count_tokens(service: Service, body: ResponsesBody) -> Json:
    count = count_prompt(service, Translation(service, body).chat)
    return {"object": "response.input_tokens", "input_tokens": count}


def required(store: ResponseStore | None) -> ResponseStore:
    if not store:
        raise NotFoundError("responses are kept only with --enable-responses-store", "response_id")
    return store


def all_inputs(service: Service, body: ResponsesBody) -> list[Json]:
    items: list[Json] = []
    if body.previous_response_id:
        previous, earlier = required(service.responses).get(body.previous_response_id)
        items = [*earlier, *previous["output"]]
    if isinstance(body.input, str):
        return [*items, {"role": "user", "content": body.input}]
    referenced = set()
    for item in body.input:
        is_reference = item.get("type") in (None, "item_reference") and "role" not in item
        if is_reference and isinstance(key := item.get("id"), str):
            if key in referenced:  # or a small body could ask for any amount of memory
                raise RequestError(f"the item {brief(key)} is referred to twice", "input")
            referenced.add(key)
            item = required(service.responses).get_item(key)
        items.append(item)
    if not items:
        raise RequestError("input must not be empty", "input")
    return items
