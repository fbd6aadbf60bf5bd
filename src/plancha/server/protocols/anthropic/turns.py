"""Anthropic's turns and their content blocks, as chat messages."""

import re
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from plancha.errors import RequestError, brief
from plancha.server.errors import Json
from plancha.server.protocols.anthropic.tools import read_tool
from plancha.server.protocols.toolbox import Toolbox, as_text, warn_once

Content = str | list[Json]

# Claude Code's first line. It differs in each conversation, so nothing after it would be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:(?: *\w+=[^;\n]*;?)+|.*)\s*")


class Effort(BaseModel):
    effort: str | None = None


class Turn(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Content = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None


def read_turns(turns: list[Turn], box: Toolbox) -> list[Json]:
    """The turns as chat messages. Tools that they load or remove are changed in `box`."""
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    messages: list[Json] = []
    for at, turn in enumerate(turns):
        if turn.role != "system":
            messages += _messages(turn, box)
        elif turn.clear_at != "next_user_message" or at > last_user:
            texts = (
                _BILLING_HEADER.sub("", x) if isinstance(x, str) else x
                for x in _texts(turn.content, box)
            )
            if content := list(filter(None, texts)):
                messages.append({"role": "system", "content": content})
    return messages


def _messages(turn: Turn, box: Toolbox) -> Iterator[Json]:
    """One turn's messages. Each tool result, hosted or not, gets one of its own."""
    texts: list[str | Json] = []
    thoughts: list[str] = []
    calls: list[Json] = []
    has_results = False

    def message() -> Json:
        reasoning = "\n".join(filter(None, thoughts)) or None
        return {"role": turn.role, "content": texts, "tool_calls": calls, "reasoning": reasoning}

    for block in [turn.content] if isinstance(turn.content, str) else turn.content:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass  # only the model that wrote it can read it
            case {
                "type": "tool_use" | "server_tool_use" | "mcp_tool_use",
                "id": str(id_),
                "name": str(name),
                "input": arguments,
            }:
                calls.append({"id": id_, "function": {"name": name, "arguments": arguments}})
            case {"type": str(kind), "tool_use_id": str(id_), **rest} if kind.endswith("_result"):
                if calls:
                    yield message()
                    texts, thoughts, calls = [], [], []
                read = _texts if kind in ("tool_result", "mcp_tool_result") else _hosted_texts
                failure = ["Error:"] * bool(rest.get("is_error"))
                content = [*failure, *read(rest.get("content") or [], box)]
                yield {"role": "tool", "tool_call_id": id_, "content": content}
                has_results = True
            case _:
                texts += _texts(block, box)
    if texts or calls or thoughts or not has_results:
        yield message()


def _texts(content: object, box: Toolbox) -> Iterator[str | Json]:
    """And a chat's part for each image."""
    match content:
        case str(text) | {"type": "text", "text": str(text)}:
            yield text
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            yield {"type": "image_url", "image_url": f"data:;base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            yield {"type": "image_url", "image_url": url}
        case [*blocks]:
            for block in blocks:
                yield from _texts(block, box)
        case (
            {"type": "search_result", "content": inner}
            | {"type": "document", "source": {"type": "text", "data": str(inner)}}
            | {"type": "document", "source": {"type": "content", "content": inner}}
        ):
            assert isinstance(content, dict)
            if isinstance(asked := content.get("citations"), dict) and asked.get("enabled"):
                warn_once("Citations were asked for, and replies have none.")
            yield f"<{content['type']}>"
            for key in ("title", "source", "context"):
                if isinstance(label := content.get(key), str):
                    yield f"{key}: {label}"
            yield from _texts(inner, box)
            yield f"</{content['type']}>"
        case {"type": "tool_reference", "tool_name": str(name)} | {
            "type": "tool_addition",
            "tool": {"type": "tool_reference", "name": str(name)},
        }:
            yield box.load(name)
        case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
            if definition := read_tool(tool):
                yield box.load(*definition)
        case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
            yield box.remove(name)
        case {"type": "document"}:
            raise RequestError(
                "a document must have a source of the type text or content: "
                "PDFs, URLs and stored files are not supported",
                "messages",
            )
        case _:
            raise RequestError(
                f"only text and images are supported, not {brief(content)}", "messages"
            )


def _hosted_texts(content: object, box: Toolbox) -> Iterator[str | Json]:
    """What Anthropic's own tools returned, less what only Anthropic can read."""
    for result in content if isinstance(content, list) else [content]:
        match result:
            case {"tool_references": references}:
                yield from _texts(references, box)
            case {"type": "web_fetch_result", "url": str(url), "content": document}:
                yield from _texts([url, document], box)
            case dict(fields):
                yield as_text({k: v for k, v in fields.items() if not k.startswith("encrypted_")})
            case _:
                yield as_text(result)
