"""Rendering a conversation with a model's Jinja template, as transformers does."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plancha.errors import RequestError, first_line
from plancha.text import messages as shapes
from plancha.text.dialects import HARMONY_THINKING, Dialect
from plancha.text.messages import Message, Normal

# Follows the final message's text, to show where the template's closing tokens begin.
_CONTINUE_HERE = "\ue000continue\ue001"


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        special_tokens: Mapping[str, str],
        dialect: Dialect | None = None,
        *,
        tool_source: str | None = None,
    ) -> None:
        self.source = source
        self.dialect = dialect or Dialect.choose(source or "")
        self._special_tokens = special_tokens
        self._tool_source = tool_source

    def changed(
        self, source: str | None, calls: str | None = None, reasoning: str | None = None
    ) -> "ChatTemplate":
        """With another source, or with named parsers."""
        tool_source, source = None if source else self._tool_source, source or self.source
        dialect = Dialect.choose(source or "", calls, reasoning)
        return ChatTemplate(source, self._special_tokens, dialect, tool_source=tool_source)

    def suited_to(self, tools: object) -> "ChatTemplate":
        """The model's `tool_use` template, if there are tools and it has one."""
        return self.changed(self._tool_source) if tools and self._tool_source else self

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        if not messages:
            raise RequestError("messages must not be empty", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        tools = list(map(shapes.complete_tool, tools or ()))
        conversation = self._adapt(list(map(shapes.normalise, messages)), tools)
        if continue_final_message:
            conversation[-1]["content"] += _CONTINUE_HERE
        variables = {
            **self._special_tokens,
            **(chat_template_kwargs or {}),
            "messages": conversation,
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            text = self._template.render(variables)
        except RequestError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            raise _failure(error) from error
        if not continue_final_message:
            return text
        if _CONTINUE_HERE not in text:
            raise RequestError("the chat template left out the message to continue", "messages")
        return text.rpartition(_CONTINUE_HERE)[0]

    def where_reply_starts(
        self, prompt: str, continued: Message | None
    ) -> Literal["before", "thinking", "answer"]:
        """Whether a rendered prompt leaves off before the model's reasoning, in it, or after."""
        if not (thinking := self.dialect.thinking):
            return "answer"
        if continued is not None and (text := shapes.normalise(continued)["content"]):
            is_open = text.rfind(thinking.opening) > text.rfind(thinking.closing)
            return "thinking" if is_open else "answer"
        if thinking is HARMONY_THINKING:  # its closing also ends the user's turn
            return "before"
        if prompt.rstrip().endswith(thinking.opening):
            return "thinking"
        return "answer" if prompt.rstrip().endswith(thinking.closing) else "before"

    def check_uses(self, variable: str) -> None:
        if variable not in self._variables:
            raise RequestError(f"this model's chat template has no place for {variable}", variable)

    def _adapt(
        self, conversation: list[Normal], tools: Sequence[Mapping[str, Any]]
    ) -> list[Normal]:
        source, style = self.source or "", self.dialect.calls
        if "developer" not in source:
            for message in conversation:
                if message["role"] == "developer":
                    message["role"] = "system"
        if tools and "tools" not in self._variables:
            shapes.describe_tools(conversation, tools, style)
        if "tool_calls" not in source:
            shapes.spell_out_calls(conversation, style)
        if style.trigger == "[TOOL_CALLS]":
            shapes.shorten_call_ids(conversation)
        has_tool_role = re.search(r"""["']tool["']""", source)
        return conversation if has_tool_role else shapes.results_as_user(conversation)

    @cached_property
    def _variables(self) -> set[str]:
        try:
            tree = self._template.environment.parse(self.source or "")
        except jinja2.TemplateError as error:
            raise _failure(error) from error
        return {node.name for node in tree.find_all(nodes.Name)}

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.source is None:
            raise RequestError(
                "this model has no chat template: give one with --chat-template, or send a prompt",
                "messages",
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self.source)


class _GenerationTag(Extension):
    """Templates mark the assistant's words with it, for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _failure(error: Exception) -> RequestError:
    return RequestError(f"the chat template failed: {first_line(error)}", "messages")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
