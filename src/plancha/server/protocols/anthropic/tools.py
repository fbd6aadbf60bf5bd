"""Anthropic's kinds of tool: the client's own, those with a built-in schema, and hosted ones."""

import re

from plancha.errors import RequestError, brief
from plancha.server.errors import Json
from plancha.server.protocols.toolbox import (
    INTEGER,
    STRING,
    Toolbox,
    as_text,
    function,
    paragraphs,
    warn_left_out,
)

# Anthropic runs these itself, but for the last two, which work by screenshots.
_HOSTED = re.compile(
    "web_search|web_fetch|code_execution|tool_search|mcp_toolset|advisor|wait|computer|browser"
)
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_PARAMETERS = {
    "view_range": {"type": "array", "items": INTEGER},
    "file_text": STRING,
    "old_str": STRING,
    "new_str": STRING,
    "insert_line": INTEGER,
    "insert_text": STRING,
}
_BUILT_IN = {
    "bash": function(
        "Runs a command in a shell that keeps its state, or restarts that shell.",
        {},
        {"command": STRING, "restart": {"type": "boolean"}},
    ),
    "text_editor": function(
        "Views, creates or edits a text file. old_str must occur in it exactly once.",
        {"command": STRING | {"enum": _FILE_COMMANDS}, "path": STRING},
        _FILE_PARAMETERS,
    ),
    "memory": function(
        "Keeps notes from one conversation to the next, as files under /memories.",
        {"command": STRING | {"enum": [*_FILE_COMMANDS, "delete", "rename"]}},
        {"path": STRING, "old_path": STRING, "new_path": STRING} | _FILE_PARAMETERS,
    ),
}


def read_tools(tools: list[Json], forced: str | None) -> Toolbox:
    box, deferred = Toolbox(), []
    for tool in tools:
        if not (definition := read_tool(tool)):
            if forced is not None and forced == tool.get("name"):
                raise RequestError(
                    f"tool_choice asks for {brief(forced)}, a hosted tool that cannot be run here",
                    "tool_choice",
                )
            continue
        name = definition[0]
        box.define(*definition)
        if tool.get("defer_loading") and name != forced:
            deferred.append(name)
        else:
            box.put_in_list(name)
    # With the hosted search left out, or no other tool, nothing could ever load them.
    if not box.listed or any(str(tool.get("type")).startswith("tool_search") for tool in tools):
        for name in deferred:
            box.put_in_list(name)
    return box


def read_tool(tool: Json) -> tuple[str, Json] | None:
    """A name and a function, unless the tool is one that cannot be run."""
    kind, name = re.sub(r"_\d{8}$", "", str(tool.get("type") or "custom")), tool.get("name")
    if hosted := _HOSTED.match(kind):
        warn_left_out(hosted[0])
        return None
    if kind != "custom" and kind not in _BUILT_IN:
        raise RequestError(f"tools of the type {brief(tool['type'])} are not supported", "tools")
    if not isinstance(name, str):
        raise RequestError(f"each tool needs a name, unlike {brief(tool)}", "tools")
    given = _BUILT_IN.get(kind, tool)
    examples = tool.get("input_examples")
    return name, {
        "description": paragraphs(
            given.get("description"), examples and f"Examples of input: {as_text(examples)}"
        ),
        "strict": tool.get("strict"),
        "parameters": tool.get("input_schema") or given.get("parameters"),
    }
