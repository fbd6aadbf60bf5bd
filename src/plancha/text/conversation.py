"""A conversation on its way to a chat template."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from plancha.text.dialects import CallStyle
from plancha.text.messages import REASONING_KEYS, Turn


@dataclass
class Conversation:
    messages: list[Turn]
    tools: list[Mapping[str, Any]]
    variables: dict[str, Any]  # for the template
    style: CallStyle
    source: str  # the template's


Repair = Callable[[Conversation], None]


def has_calls(message: Turn) -> bool:
    return "tool_calls" in message


def is_answer(message: Turn) -> bool:
    return message["role"] == "assistant" and not has_calls(message)


def joined(messages: list[Turn], gap: str = "\n\n") -> Turn:
    whole = messages[0].copy()
    for key in ("content", *REASONING_KEYS):
        if texts := [each[key] for each in messages if each.get(key)]:
            whole[key] = gap.join(texts)
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole
