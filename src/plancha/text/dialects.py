"""How each family of models marks its reasoning and its tool calls."""

import re
from dataclasses import dataclass

from plancha.errors import ModelError, brief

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


@dataclass(frozen=True)
class CallStyle:
    """A notation for tool calls: trigger, opening, call, separator, call, ..., closing.

    A call is head, arguments, tail. With no trigger, calls are the whole reply. With arguments in
    JSON, this is the form that Plancha writes and enforces; the parser reads looser ones too.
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
        written = (head.replace("NAME", name) + text + self.tail for name, text in calls)
        separator = "\n" if self.separator is None else self.separator
        return self.trigger + self.opening + separator.join(written) + self.closing

    @property
    def markup(self) -> str:
        tags = [self.tags.head, self.tags.tail] if self.tags else []
        around = [self.trigger, self.opening, self.separator or "", self.closing]
        return "".join([*around, self.head, self.tail, self.quote, *self.other_triggers, *tags])


THINK_TAGS = ThinkTags("<think>", "</think>")
MISTRAL_THINKING = ThinkTags("[THINK]", "[/THINK]")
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
    **dict.fromkeys(["hermes", "qwen", "qwen25", "qwen3_coder", "qwen3_xml"], HERMES),
    **dict.fromkeys(["llama3", "llama3_json", "llama4_json", "pythonic"], LLAMA),
    **dict.fromkeys(["openai", "gpt-oss"], HARMONY),
    "mistral": MISTRAL_LIST,
    "phi4_mini_json": PHI,
}
REASONING_PARSERS = {
    **dict.fromkeys(["deepseek_r1", "deepseek-r1", "qwen3", "qwen3-thinking"], THINK_TAGS),
    **dict.fromkeys(["openai_gptoss", "gpt-oss"], HARMONY_THINKING),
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
            "[THINK]": MISTRAL_THINKING,
            "think>": THINK_TAGS,
        }
        styles = {
            "<|channel|>": HARMONY,
            "[TOOL_CALLS]": MISTRAL_LIST,
            "<tool_call>": HERMES,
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
