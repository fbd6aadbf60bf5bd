"""Responses' input items, as chat messages."""

from typing import Any

from plancha.errors import RequestError, brief
from plancha.server.errors import Json
from plancha.server.protocols.responses.tools import Tools
from plancha.server.protocols.toolbox import as_text

# Where the calls of built-in tools keep their arguments.
ARGUMENTS_AT = {
    "apply_patch_call": "operation",
    "local_shell_call": "action",
    "shell_call": "action",
    "tool_search_call": "arguments",
    "clock_call": "arguments",
}
# The same for hosted tools, whose calls also hold their results.
_HOSTED_AT = {
    "code_interpreter_call": ("code", "outputs"),
    "file_search_call": ("queries", "results"),
    "mcp_call": ("arguments", "output"),
    "web_search_call": ("action", "results"),
}


class History:
    """Joins items into messages. The API lists a turn's reasoning, text and calls apart."""

    def __init__(self, items: list[Json], tools: Tools) -> None:
        self.messages: list[Json] = []
        self.settings: Json = {}  # fields of the body that an item has changed
        self._tools = tools
        for item in items:
            self._read(item)

    def _read(self, item: Json) -> None:
        match item:
            case {"type": "additional_tools", "tools": [*tools]}:
                self._tools.add(tools)
            case {"role": "assistant", "content": content}:
                self._turn(unless="content")["content"] = content
            case {"role": role, "content": content}:
                self.messages.append({"role": role, "content": content})
            case {"type": "reasoning"}:
                # `encrypted_content` can be read only by the model that wrote it.
                match item.get("content") or item.get("summary"):
                    case [*parts] if parts and all(isinstance(part, dict) for part in parts):
                        thoughts = self._turn(unless="content").setdefault("reasoning", [])
                        thoughts += (str(part.get("text", "")) for part in parts)
            case {"type": "function_call", "call_id": str(), "name": str(name)}:
                self._call(item, name, item.get("arguments"))
            case {"type": "custom_tool_call", "call_id": str(), "name": str(name), "input": text}:
                self._call(item, name, {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                self._result(item, output)
            case {"type": "tool_search_output", "tools": [*tools]}:
                self._result(item, self._tools.load(tools) or "No tools were found.")
            case {"type": str(kind)} if kind in ARGUMENTS_AT:
                self._call(item, kind.removesuffix("_call"), item.get(ARGUMENTS_AT[kind]))
            case {"type": str(kind)} if kind.removesuffix("_output") in ARGUMENTS_AT:
                self._result(item, as_text(item.get("output") or item.get("status") or ""))
            case {"type": str(kind)} if kind in _HOSTED_AT:
                asked, found = _HOSTED_AT[kind]
                name = str(item.get("name") or kind.removesuffix("_call"))
                given = item.get(asked)
                self._call(
                    item, name, given if asked in ("action", "arguments") else {asked: given}
                )
                outcome = item.get("error") or item.get(found) or item.get("status") or ""
                self._result(item, as_text(outcome))
            case {"type": "mcp_list_tools" | "mcp_approval_request" | "mcp_approval_response"}:
                pass  # the model sees only the calls
            case {"type": "current_time_reminder", "current_time": str(now)}:
                self.messages.append({"role": "developer", "content": f"It is now {now}."})
            case {"type": "configuration_update"} if not item.get("tools"):
                self.settings |= {key: item[key] for key in ("reasoning", "text") if item.get(key)}
            case _:
                kind = item.get("type", "message")
                raise RequestError(
                    f"this input item of the type {brief(kind)} is not supported: {brief(item)}",
                    "input",
                )

    def finished(self, *, with_old_reasoning: bool) -> list[Json]:
        is_old = False
        for message in reversed(self.messages):
            is_old |= message["role"] == "user"
            if thoughts := message.pop("reasoning", None):
                is_shown = with_old_reasoning or not is_old
                message["reasoning"] = "\n".join(thoughts) if is_shown else None
        return self.messages

    def _turn(self, *, unless: str = "") -> Json:
        messages = self.messages
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(unless):
            messages.append({"role": "assistant"})
        return messages[-1]

    def _call(self, item: Json, name: str, arguments: Any) -> None:
        name = self._tools.function_name(name, item.get("namespace"))
        call = {"id": _call_id(item), "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def _result(self, item: Json, content: Any) -> None:
        self.messages.append({"role": "tool", "tool_call_id": _call_id(item), "content": content})


def _call_id(item: Json) -> str:
    return str(item.get("call_id") or item.get("id") or "")
