"""How each family of models marks its reasoning and its tool calls."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from plancha.errors import ModelError, brief
from plancha.text import loose_json

# What vocabularies may have as one special token.
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
# In a style, these stand for a function's name, a parameter's, and an id or the like.
PLACEHOLDER = re.compile(r"(NAME|KEY|WORD)")


@dataclass(frozen=True)
class ThinkTags:
    opening: str
    closing: str


@dataclass(frozen=True)
class Tags:
    """The markup before and after each argument, in a notation that does not use JSON."""

    head: str
    tail: str
    has_cdata: bool = False  # whether a value may be wrapped as in XML


@dataclass(frozen=True)
class CallStyle:
    """A notation for tool calls: trigger, opening, call, separator, call, ..., closing.

    A call is head, arguments, tail. With no trigger, calls are the whole reply. This is the form
    that Plancha writes and enforces; the parser reads looser ones too.
    """

    trigger: str
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    opening: str = ""
    separator: str | None = None  # None if a reply can have only one call
    closing: str = ""
    other_triggers: tuple[str, ...] = ()
    tags: Tags | None = None
    quote: str = ""  # if strings are not marked as in JSON

    def write(self, calls: list[tuple[str, str]]) -> str:
        head = self.head.replace("WORD", "0")
        written = (
            head.replace("NAME", name) + self._arguments(text) + self.tail for name, text in calls
        )
        separator = "\n" if self.separator is None else self.separator
        return self.trigger + self.opening + separator.join(written) + self.closing

    @property
    def is_python(self) -> bool:
        return self.head.endswith("(")

    @property
    def has_own_arguments(self) -> bool:
        """Whether Plancha writes them in the notation. Where tags state types, it writes JSON."""
        return "WORD" not in self.tags.head if self.tags else bool(self.quote or self.is_python)

    def _arguments(self, text: str) -> str:
        """From JSON. What is no object stays as it is."""
        if self.has_own_arguments:
            with suppress(loose_json.Malformed):
                if isinstance(given := loose_json.parse(text), dict):
                    return self._members(given)
        return text

    def _members(self, given: dict[str, Any]) -> str:
        if tags := self.tags:
            texts = {k: v if isinstance(v, str) else loose_json.write(v) for k, v in given.items()}
            return "".join(
                tags.head.replace("KEY", k) + text + tags.tail for k, text in texts.items()
            )
        if self.is_python:
            return ", ".join(f"{key}={loose_json.write(each)}" for key, each in given.items())
        return self._quoted(given)

    def _quoted(self, value: Any) -> str:
        if isinstance(value, dict):
            return (
                "{" + ",".join(f"{key}:{self._quoted(each)}" for key, each in value.items()) + "}"
            )
        if isinstance(value, list):
            return f"[{','.join(map(self._quoted, value))}]"
        return (
            self.quote + value + self.quote if isinstance(value, str) else loose_json.write(value)
        )

    @property
    def markup(self) -> str:
        tags = [self.tags.head, self.tags.tail] if self.tags else []
        around = [self.trigger, self.opening, self.separator or "", self.closing]
        return "".join([*around, self.head, self.tail, self.quote, *self.other_triggers, *tags])


THINK_TAGS = ThinkTags("<think>", "</think>")
MISTRAL_THINKING = ThinkTags("[THINK]", "[/THINK]")
GEMMA_THINKING = ThinkTags("<|channel>thought", "<channel|>")
HARMONY_THINKING = ThinkTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
HARMONY_ANSWER = "<|channel|>final<|message|>"

HERMES = CallStyle(
    "<tool_call>",
    '\n{"name": "NAME", "arguments": ',
    "}\n</tool_call>",
    separator="\n<tool_call>",
    # Granite 3 and LFM2 write these, though their templates have no place for calls.
    other_triggers=("<|tool_call|>", "<|tool_call_start|>"),
)
QWEN_TAGS = CallStyle(
    "<tool_call>",
    "\n<function=NAME>",
    "\n</function>\n</tool_call>",
    separator="\n<tool_call>",
    tags=Tags("\n<parameter=KEY>\n", "\n</parameter>"),
)
GEMMA = CallStyle(
    "<|tool_call>", "call:NAME", "<tool_call|>", separator="<|tool_call>", quote='<|"|>'
)
LFM = CallStyle(
    "<|tool_call_start|>", "NAME(", ")", "[", ", ", "]<|tool_call_end|>", ("<tool_call>",)
)
LLAMA = CallStyle("", '{"name": "NAME", "parameters": ', other_triggers=("<|python_tag|>",))
MISTRAL_LIST = CallStyle("[TOOL_CALLS]", opening="[", separator=", ", closing="]")
MISTRAL_ARGS = CallStyle("[TOOL_CALLS]", "NAME[ARGS]", "", separator="[TOOL_CALLS]")
PHI = CallStyle(
    "functools", opening="[", separator=", ", closing="]", other_triggers=("<|tool_call|>",)
)
HARMONY = CallStyle("<|channel|>commentary to=functions.", "NAME <|constrain|>json<|message|>", "")

# Models write these whatever their templates say, so they are read beside every style.
COMMON_STYLES = (
    CallStyle(
        "", "<function=NAME>", "</function>", tags=Tags("<parameter=KEY>\n", "\n</parameter>")
    ),
    CallStyle("", "NAME[ARGS]", ""),
    CallStyle("", "NAME[CALL_ID]WORD[ARGS]", ""),
    CallStyle("", "NAME(", ")"),
    CallStyle("", "NAME", ""),
)
COMMON_CLOSINGS = ("</tool_call>", "<|/tool_call|>", "<|tool_call_end|>")

# By the names that vLLM and SGLang give them.
CALL_PARSERS = {
    **dict.fromkeys(["hermes", "qwen", "qwen25"], HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_xml"], QWEN_TAGS),
    **dict.fromkeys(["llama3", "llama3_json", "llama4_json", "pythonic"], LLAMA),
    **dict.fromkeys(["openai", "gpt-oss"], HARMONY),
    "gemma4": GEMMA,
    "lfm2": LFM,
    "mistral": MISTRAL_LIST,
    "phi4_mini_json": PHI,
}
REASONING_PARSERS = {
    **dict.fromkeys(["deepseek_r1", "deepseek-r1", "qwen3", "qwen3-thinking"], THINK_TAGS),
    **dict.fromkeys(["openai_gptoss", "gpt-oss"], HARMONY_THINKING),
    "gemma4": GEMMA_THINKING,
    "mistral": MISTRAL_THINKING,
    "none": None,
}


@dataclass(frozen=True)
class Dialect:
    thinking: ThinkTags | None
    calls: CallStyle

    @classmethod
    def choose(
        cls, template: str, calls: str | None = None, reasoning: str | None = None
    ) -> "Dialect":
        """The parsers that are named, or else those that the chat template's own markers imply."""
        for name, known in ((calls, CALL_PARSERS), (reasoning, REASONING_PARSERS)):
            if name and name not in known:
                raise ModelError(f"there is no parser {brief(name)}; there are {', '.join(known)}")
        thinkings = {
            "<|channel|>": HARMONY_THINKING,
            "<channel|>": GEMMA_THINKING,
            "[THINK]": MISTRAL_THINKING,
            "think>": THINK_TAGS,
        }
        styles = {
            "<|channel|>": HARMONY,
            "[TOOL_CALLS]": MISTRAL_LIST,
            "<tool_call|>": GEMMA,
            "<parameter=": QWEN_TAGS if "<tool_call>" in template else HERMES,
            "<tool_call>": HERMES,
            "List of tools: ": LFM,
            "ipython": LLAMA,
        }
        thinking = next((each for sign, each in thinkings.items() if sign in template), None)
        style = next((each for sign, each in styles.items() if sign in template), HERMES)
        style = CALL_PARSERS[calls] if calls else style
        if style is MISTRAL_LIST and "[ARGS]" in template:
            style = MISTRAL_ARGS
        thinking = REASONING_PARSERS[reasoning] if reasoning else thinking
        if (style is HARMONY) != (thinking is HARMONY_THINKING):
            raise ModelError("gpt-oss's tool-call and reasoning parsers work only together")
        return cls(thinking, style)

    def markup(self, *, with_calls: bool) -> str:
        """All the markers that the parser looks for. Special tokens among them must reach it."""
        markup = self.thinking.opening + self.thinking.closing if self.thinking else ""
        if with_calls or self.calls is HARMONY:
            markup += "".join(style.markup for style in (self.calls, *COMMON_STYLES))
            markup += "".join(COMMON_CLOSINGS)
        return markup
