"""Reading clients' messages and tools into one shape."""

import json
import re
from collections.abc import Mapping
from typing import Any, cast

from plancha.cooperation import checkpoint
from plancha.errors import RequestError, brief

Message = Mapping[str, Any]
Turn = dict[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content")
IMAGE_MARK = re.compile("(\ue002[0-9a-f]{64}\ue003)")


def image_mark(digest: bytes) -> str:
    return f"\ue002{digest.hex()}\ue003"


def normalise(message: Message) -> Turn:
    """A copy with no nulls, whose content is text and whose calls have parsed arguments."""
    checkpoint()
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"each message needs a role, unlike {brief(message)}", "messages")
    normal = {key: value for key, value in message.items() if value is not None}
    parts = _listed(normal.get("content", []))
    thoughts = [each for part in parts if _is_thought(part) for each in _thoughts(part)]
    texts = [text_of(part) for part in parts if not _is_thought(part)]
    if (refusal := normal.pop("refusal", None)) and refusal not in texts:
        texts = [*filter(None, texts), text_of(refusal)]
    normal["content"] = "\n".join(texts)

    calls = _listed(normal.pop("tool_calls", None) or [])
    if legacy_call := normal.pop("function_call", None):
        calls = [*calls, {"function": legacy_call}]
    if calls:
        normal["tool_calls"] = list(map(_call, calls))
    if "tool_call_id" in normal:
        normal["tool_call_id"] = str(normal["tool_call_id"])

    reasoning = next(filter(None, map(normal.get, REASONING_KEYS)), None)
    if reasoning := reasoning or "\n".join(map(text_of, thoughts)):
        normal |= dict.fromkeys(REASONING_KEYS, text_of(reasoning))
        if not (calls and normal["content"]):  # gpt-oss's name, and it refuses all three at once
            normal["thinking"] = normal["reasoning"]
    return normal


def complete_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool with its optional fields filled in, since templates count on them."""
    if not isinstance(function := tool.get("function"), Mapping):
        return tool
    given = {key: value for key, value in function.items() if value is not None}
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": given | {k: v for k, v in usual.items() if k not in given}}


def _call(call: object) -> Turn:
    match call:
        case {"function": {"name": str(name), **function}, **rest}:
            fields = {key: value for key, value in cast(Turn, rest).items() if value is not None}
        case _:
            raise RequestError(
                f"a tool call needs a function with a name, unlike {brief(call)}", "messages"
            )
    if "id" in fields:
        fields["id"] = str(fields["id"])
    arguments = _arguments(function.get("arguments"))
    return {"type": "function", **fields, "function": {"name": name, "arguments": arguments}}


def _arguments(given: object) -> object:
    """A call's arguments, parsed, as most templates want a mapping. Broken JSON stays text."""
    if isinstance(given, str):
        try:
            given = json.loads(given.strip() or "null", strict=False)
        except (ValueError, RecursionError):
            return given
    return {} if given is None else given


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "redacted_thinking")


def _thoughts(part: Mapping[str, Any]) -> list[Any]:
    """A reasoning part's texts. Mistral nests a list of text parts where others have text."""
    return _listed(part.get("thinking") or part.get("text") or [])


def text_of(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise RequestError(f"only text content is supported, not {brief(part)}", "messages")
