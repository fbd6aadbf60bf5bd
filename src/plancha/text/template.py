"""Rendering a conversation with a model's Jinja template, as transformers does."""

import contextlib
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

import jinja2
from jinja2 import nodes

from plancha.cooperation import checkpoint
from plancha.errors import RequestError, brief, first_line
from plancha.text import call_repairs, probing, repairs, turn_repairs
from plancha.text.call_learning import learn_style
from plancha.text.conversation import Conversation, Repair
from plancha.text.dialects import HARMONY, HARMONY_THINKING, CallStyle, Dialect
from plancha.text.jinja import compile_template
from plancha.text.messages import IMAGE_MARK, Message, complete_tool, normalise

Tools = Sequence[Mapping[str, Any]]

DATE_VARIABLE = "chat_template_date"
# Follows the final message's text, to show where the template's closing tokens begin.
_CONTINUE_HERE = "\ue000continue\ue001"
# No probe can foresee every schema and value, so these are tried in turn until the template works.
_WITHOUT_TOOLS: set[Repair] = {call_repairs.describe_tools, call_repairs.give_variables}
_LAST_RESORTS: tuple[Set[Repair], ...] = (
    set(),
    {turn_repairs.break_markers},
    {call_repairs.plain_schemas},
    _WITHOUT_TOOLS,
    _WITHOUT_TOOLS | probing.AS_TEXT | {turn_repairs.merge_user_turns, turn_repairs.merge_answers},
)


@dataclass(frozen=True, eq=False)
class ChatTemplate:
    source: str | None
    special_tokens: Mapping[str, str]
    tool_source: str | None = None  # for conversations that offer tools
    call_parser: str | None = None
    reasoning_parser: str | None = None
    date: datetime | None = None  # in place of the clock
    image_text: str = ""  # that it writes for an image, if the model takes any
    _needs: dict[bool, set[Repair] | None] = field(default_factory=dict, init=False, repr=False)

    def changed(
        self, source: str | None, calls: str | None = None, reasoning: str | None = None
    ) -> "ChatTemplate":
        """A copy with another source, or with named parsers."""
        template = replace(self, source=source, tool_source=None) if source else self
        template = replace(template, call_parser=calls, reasoning_parser=reasoning)
        _ = template._guess  # a wrong name is refused now, not at the first request
        return template

    def suited_to(self, tools: Tools | None) -> "ChatTemplate":
        """The model's `tool_use` template if it has one, and there are tools or it has no other."""
        return self._for_tools if self.tool_source and (tools or not self.source) else self

    @cached_property
    def dialect(self) -> Dialect:
        guess = self._guess
        if self.call_parser or guess.calls is HARMONY:
            return guess
        needed = self._repairs(True)
        if needed is None or call_repairs.spell_out_calls in needed:
            return guess

        def write(messages: Sequence[Message], is_prompt: bool) -> str:
            variables = {"add_generation_prompt": is_prompt}
            return self._trial(
                messages, probing.TOOLS, needed - {call_repairs.one_call_a_turn}, variables
            )

        end_token = self.special_tokens.get("eos_token", "")
        style = learn_style(write, guess, end_token)
        if style.tags and "<![CDATA[" in (self.source or ""):
            style = replace(style, tags=replace(style.tags, has_cdata=True))
        return replace(guess, calls=style)

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        if not messages:
            raise RequestError("messages must not be empty", "messages")
        if add_generation_prompt and continue_final_message:
            raise RequestError(
                "continue_final_message needs add_generation_prompt to be false",
                "continue_final_message",
            )
        variables = {**(chat_template_kwargs or {}), "add_generation_prompt": add_generation_prompt}
        if continue_final_message:
            last = normalise(messages[-1])
            messages = [*messages[:-1], last | {"content": last["content"] + _CONTINUE_HERE}]
        text = self.suited_to(tools)._in_full(messages, tools or (), variables)
        if not continue_final_message:
            return text
        if _CONTINUE_HERE not in text:
            raise RequestError("the chat template left out the message to continue", "messages")
        return text.rpartition(_CONTINUE_HERE)[0]

    def render_verbatim(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """With no repairs, for a template that is not a chat's, such as a reranker's."""
        try:
            return self._run(messages, (), variables)
        except RequestError:
            raise
        except Exception as error:  # a template can raise whatever Python can
            checkpoint()
            raise _failure(error) from error

    def where_reply_starts(
        self, prompt: str, continued: Message | None
    ) -> Literal["before", "thinking", "answer"]:
        """Whether a rendered prompt leaves off before the model's reasoning, in it, or after."""
        if not (thinking := self._guess.thinking):
            return "answer"
        if continued is not None and (text := normalise(continued)["content"]):
            is_open = text.rfind(thinking.opening) > text.rfind(thinking.closing)
            return "thinking" if is_open else "answer"
        if thinking is HARMONY_THINKING:  # its closing also ends the user's turn
            return "before"
        if prompt.rstrip().endswith(thinking.opening):
            return "thinking"
        return "answer" if prompt.rstrip().endswith(thinking.closing) else "before"

    def check_uses(self, variable: str) -> None:
        tree = self._template.environment.parse(self.source or "")
        if not any(node.name == variable for node in tree.find_all(nodes.Name)):
            raise RequestError(f"this model's chat template has no place for {variable}", variable)

    def _in_full(self, messages: Sequence[Message], tools: Tools, variables: dict[str, Any]) -> str:
        needed = self._repairs(bool(tools))
        if needed is None:  # it may need the request's variables
            needed = self._probe(bool(tools), variables) or set()
        errors = []
        for more in _LAST_RESORTS:
            try:
                return self._fill(messages, tools, needed | more, variables, self.dialect.calls)
            except RequestError:
                raise
            except Exception as error:  # a template can raise whatever Python can
                errors.append(error)
        if self._repairs(bool(tools)) is None:
            # It may read fields of content parts that only its own clients know of.
            with contextlib.suppress(Exception):
                return self._run(messages, tools, variables)
        raise _failure(errors[0]) from errors[0]

    def _repairs(self, has_tools: bool) -> set[Repair] | None:
        if has_tools not in self._needs:
            self._needs[has_tools] = self._probe(has_tools, {})
        return self._needs[has_tools]

    def _probe(self, has_tools: bool, variables: Mapping[str, Any]) -> set[Repair] | None:
        tools, variables = probing.TOOLS * has_tools, {**variables, "add_generation_prompt": True}
        needed = probing.needed_repairs(
            lambda messages, tried: self._trial(messages, tools, tried, variables),
            has_tools=has_tools,
        )
        if needed is None and has_tools and (plain := self._probe(False, variables)) is not None:
            return plain | {call_repairs.describe_tools}  # it refuses tools
        return needed

    def _trial(
        self, messages: Sequence[Message], tools: Tools, tried: Set[Repair], variables: Message
    ) -> str:
        with contextlib.suppress(Exception):
            return self._fill(messages, tools, tried, variables, self._guess.calls)
        checkpoint()  # work that was called off must not be remembered as the template's fault
        return ""

    def _fill(
        self,
        messages: Sequence[Message],
        tools: Tools,
        needed: Set[Repair],
        variables: Mapping[str, Any],
        style: CallStyle,
    ) -> str:
        chat = Conversation(
            list(map(normalise, messages)),
            list(map(complete_tool, tools)),
            {"strftime_now": self._now(variables).strftime, **variables},
            style,
            self.source or "",
        )
        repairs.apply(chat, needed)
        text = self._run(chat.messages, chat.tools, chat.variables)
        if not (self.image_text and (marks := IMAGE_MARK.findall(text))):
            return text
        # A template spaces an image in its own way, but may take only text in some turns.
        with contextlib.suppress(Exception):
            own = self._run(list(map(_with_image_parts, chat.messages)), chat.tools, chat.variables)
            if IMAGE_MARK.findall(own) == marks:
                return re.sub(rf"{re.escape(self.image_text)}(\s*)(\ue002\w+\ue003)", r"\2\1", own)
        return text

    def _run(self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any]) -> str:
        given = {**self.special_tokens, **variables, "messages": messages}
        given["tools"] = tools or given.get("tools")
        chunks = []
        for chunk in self._template.generate(given):
            checkpoint()
            chunks.append(chunk)
        return "".join(chunks)

    def _now(self, variables: Mapping[str, Any]) -> datetime:
        if (date := variables.get(DATE_VARIABLE)) is None:
            return self.date or datetime.now()
        try:
            return datetime.fromisoformat(str(date))
        except ValueError as error:
            raise RequestError(
                f"{DATE_VARIABLE} must be a date such as 2026-01-31, not {brief(date)}",
                "chat_template_kwargs",
            ) from error

    @cached_property
    def _for_tools(self) -> "ChatTemplate":
        return replace(self, source=self.tool_source, tool_source=None)

    @cached_property
    def _guess(self) -> Dialect:
        return Dialect.choose(self.source or "", self.call_parser, self.reasoning_parser)

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.source is None:
            raise RequestError(
                "this model has no chat template: give one with --chat-template, or send a prompt",
                "messages",
            )
        try:
            return compile_template(self.source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise _failure(error) from error


def _with_image_parts(message: Message) -> Message:
    """Each image's part is followed by its mark, which shows where the template has put it."""
    content = message["content"]
    text = content[0]["text"] if isinstance(content, list) else content or ""
    if not IMAGE_MARK.search(text):
        return message
    parts: list[dict[str, str]] = []
    for piece in filter(None, IMAGE_MARK.split(text)):
        parts += [{"type": "image"}] * bool(IMAGE_MARK.fullmatch(piece))
        parts.append({"type": "text", "text": piece})
    return {**message, "content": parts}


def _failure(error: Exception) -> RequestError:
    return RequestError(f"the chat template failed: {first_line(error)}", "messages")
