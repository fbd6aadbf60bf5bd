"""Anthropic's request, as a chat request."""

from typing import Literal

from pydantic import BaseModel

from plancha.server.errors import Json
from plancha.server.protocols.anthropic.edits import ContextManagement
from plancha.server.protocols.anthropic.tools import read_tools
from plancha.server.protocols.anthropic.turns import Content, Effort, Turn, read_turns
from plancha.server.protocols.block_request import BlockBody, count_prompt, measure_prompt
from plancha.server.protocols.schemas import ChatBody
from plancha.server.protocols.toolbox import warn_left_out, warn_once
from plancha.server.service import Service


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSetting(BaseModel):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None


class OutputConfig(Effort):
    format: Json | None = None
    task_budget: Json | None = None


class NoResumption(BaseModel):
    type: Literal["disabled"]


class CountBody(BlockBody):
    refused = ("compaction", "container", "thread")

    messages: list[Turn]
    system: Content = ""
    tools: list[Json] = []  # noqa: RUF012
    tool_choice: ToolChoice = ToolChoice()
    mcp_servers: list[Json] = []  # noqa: RUF012
    thinking: ThinkingSetting | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    context_management: ContextManagement | None = None
    stop_sequences: list[str] | None = None
    resumption: NoResumption | None = None


class MessagesBody(CountBody):
    max_tokens: int


class Translation:
    """The body as a chat: `unedited`, then `chat` after `context_management`, with its `edits`."""

    def __init__(self, service: Service, body: CountBody) -> None:
        if body.mcp_servers:
            warn_left_out("mcp_toolset")
        if body.output_config.task_budget:
            warn_once("task_budget is a hint for Anthropic's models, and has no effect here.")
        choice = body.tool_choice
        box = read_tools(body.tools, choice.name if choice.type == "tool" else None)
        messages = read_turns([Turn(role="system", content=body.system), *body.messages], box)
        self.offered = list(box.offered.values())
        self.chat = self.unedited = _as_chat(body, messages, box.listed)
        self.edits: list[Json] = []
        if body.context_management:
            messages, self.edits = body.context_management.apply(
                messages, lambda each: measure_prompt(service, self.unedited, each)
            )
            self.chat = self.unedited.model_copy(update={"messages": messages})


def count_tokens(service: Service, body: CountBody) -> Json:
    request = Translation(service, body)
    counts: Json = {"input_tokens": count_prompt(service, request.chat)}
    if body.context_management:
        original = count_prompt(service, request.unedited)
        counts["context_management"] = {"original_input_tokens": original}
    return counts


def fit_output(service: Service, chat: ChatBody) -> ChatBody:
    """Lower `max_tokens` to fit the context, as agents ask for what Anthropic's models allow."""
    assert chat.max_tokens is not None
    left, budget = service.generator.engine.max_model_len, chat.thinking_token_budget
    if budget:  # otherwise it is enough that the engine stops at the end of the context
        left = max(1, left - count_prompt(service, chat, must_fit=True))
    if chat.max_tokens <= left:
        return chat
    # A quarter of what is left is kept for the answer.
    budget = budget and min(budget, left * 3 // 4)
    limit = max(left, min(chat.min_tokens or 0, chat.max_tokens))
    return chat.model_copy(update={"max_tokens": limit, "thinking_token_budget": budget})


def _as_chat(body: CountBody, messages: list[Json], tools: list[Json]) -> ChatBody:
    is_prefilled = bool(messages) and messages[-1]["role"] == "assistant"
    choice, thinking = body.tool_choice, body.thinking
    choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
    form = body.output_config.format or body.output_format
    switches = {"enable_thinking": thinking.type in ("enabled", "adaptive")} if thinking else {}
    configs = [body.output_config, *(turn.output_config for turn in body.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    return body.as_chat(
        messages=messages,
        add_generation_prompt=not is_prefilled,
        continue_final_message=is_prefilled,
        tools=tools,
        tool_choice=choices.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and {"type": form.get("type"), "json_schema": form},
        reasoning_effort=efforts[-1] if efforts else None,
        thinking_token_budget=thinking and thinking.budget_tokens,
        chat_template_kwargs=switches | (body.chat_template_kwargs or {}),
        stop=body.stop_sequences,
    )
