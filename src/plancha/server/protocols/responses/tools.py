"""Responses' kinds of tool. The model sees each one that the client runs as a plain function."""

import re
from typing import Any, NamedTuple

from plancha.errors import RequestError, brief
from plancha.server.errors import Json
from plancha.server.protocols.responses.grammars import as_pattern
from plancha.server.protocols.toolbox import (
    INTEGER,
    STRING,
    STRINGS,
    Toolbox,
    as_text,
    function,
    paragraphs,
    warn_left_out,
    warn_once,
)
from plancha.text.tools import MAX_TOOLS, NAME

MAX_DEFINED_TOOLS = 4096  # with those that are deferred
MAX_ENFORCED_GRAMMARS = 16

# OpenAI runs these itself, but for the last two, which work by images.
_HOSTED = re.compile(
    "web_search|file_search|code_interpreter|image_generation|mcp|clock|programmatic_tool_calling"
    "|computer|video"
)
_BUILT_IN = {
    "tool_search": function("Finds more tools to call.", {"query": STRING}),
    "shell": function("Runs shell commands.", {"commands": STRINGS}, {"timeout_ms": INTEGER}),
    "local_shell": function(
        "Runs a program, given as a list of its name and arguments.",
        {"command": STRINGS},
        {"working_directory": STRING, "timeout_ms": INTEGER},
    ),
    "apply_patch": function(
        "Creates, updates or deletes a file. A diff has hunks that begin with @@, "
        "and lines that begin with +, - or a space.",
        {"type": STRING | {"enum": ["create_file", "update_file", "delete_file"]}, "path": STRING},
        {"diff": STRING},
    ),
}


class Tool(NamedTuple):
    """A tool's kind and name, as the client knows them."""

    kind: str
    name: str
    namespace: str | None


class Tools:
    def __init__(self, tools: list[Json]) -> None:
        self.box = Toolbox()
        self.by_function: dict[str, Tool] = {}
        self.patterns: dict[str, str] = {}  # that the input of custom tools must match
        self._functions: dict[tuple[str | None, str], str] = {}
        self._grammars = 0
        self._can_search = any(t.get("type") == "tool_search" and not _is_hosted(t) for t in tools)
        for tool in tools:
            for name, definition, is_deferred in self._read(tool):
                self.box.define(name, definition)
                if not (is_deferred and self._can_search):
                    self.box.put_in_list(name)

    def load(self, tools: list[object]) -> list[str]:
        """Offer tools that the conversation brings, and give the texts that show them."""
        return [self.box.load(*each[:2]) for tool in tools for each in self._read(tool)]

    def add(self, tools: list[object]) -> None:
        """Like `load`, but into the template's own list, as a client may give all its tools so."""
        for name, definition, is_deferred in (each for tool in tools for each in self._read(tool)):
            if not (is_deferred and self._can_search):
                self.box.load(name, definition)
                self.box.put_in_list(name)

    def function_name(self, name: str, namespace: object = None) -> str:
        key = (namespace if namespace and isinstance(namespace, str) else None, name)
        return self._functions.get(key) or "__".join(filter(None, key))

    def offered(self, *, with_patterns: bool) -> list[Json]:
        """The callable functions. Only the grammar gets patterns; the model reads descriptions."""
        offered = self.box.offered.copy()
        for name in offered.keys() & self.patterns.keys() if with_patterns else ():
            held = function("", {"input": STRING | {"pattern": self.patterns[name]}})
            held["parameters"]["additionalProperties"] = False
            offered[name] = {"function": held | {"name": name, "strict": True}}
        return list(offered.values())

    def choose(self, choice: str | Json) -> str | Json:
        """`tool_choice` in chat's shape."""
        match choice:
            case str():
                return choice
            case {"type": "allowed_tools", "mode": mode, "tools": [*tools]} if (
                len(tools) <= MAX_TOOLS
            ):
                names = dict.fromkeys(name for tool in tools for name in self._named(tool))
                if not names and mode == "auto":
                    return "none"
                allowed = [{"type": "function", "function": {"name": name}} for name in names]
                return {"allowed_tools": {"mode": mode, "tools": allowed}}
            case {"type": "namespace"}:
                return self.choose({"type": "allowed_tools", "mode": "required", "tools": [choice]})
        for name in self._named(choice):
            return {"function": {"name": name}}
        raise RequestError(
            f"tool_choice asks for {brief(choice['type'])}, a hosted tool that cannot be run here",
            "tool_choice",
        )

    def _named(self, reference: object) -> list[str]:
        """The functions that part of a `tool_choice` stands for: none, for a hosted tool."""
        match reference:
            case {"type": "namespace", "name": str(namespace)}:
                names = [k for k, tool in self.by_function.items() if tool.namespace == namespace]
            case {"type": "function" | "custom", "name": str(name), **rest}:
                names = [self.function_name(name, rest.get("namespace"))]
                if names[0] not in self.by_function and not rest.get("namespace"):
                    names = [k for k, tool in self.by_function.items() if tool.name == name]
                if len(names) > 1:
                    raise RequestError(
                        f"several namespaces have {brief(name)}: give tool_choice a namespace",
                        "tool_choice",
                    )
            case {"type": str(kind)} if kind in _BUILT_IN or _HOSTED.match(kind):
                return [kind] if kind in self.by_function else []
            case _:
                raise RequestError(f"tool_choice cannot have {brief(reference)}", "tool_choice")
        if not names or names[0] not in self.by_function:
            raise RequestError("tool_choice asks for a tool that is not in tools", "tool_choice")
        for name in names:
            if name not in self.box.offered:
                self.box.put_in_list(name)
        return names

    def _read(self, tool: Any, namespace: str | None = None) -> list[tuple[str, Json, bool]]:
        """The name and definition of each function that a tool has, and whether it is deferred."""
        match tool:
            case {"type": "namespace", "name": str(name), "tools": [*members], **rest} if (
                not namespace
            ):
                functions = [each for member in members for each in self._read(member, name)]
                if functions and (about := rest.get("description")):
                    first = functions[0][1]
                    about = f"About the {name} tools: {about}"
                    first["description"] = paragraphs(first.get("description"), about)
                return functions
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                name = self._register(Tool(str(kind), name, namespace))
                definition = self._custom(name, tool) if kind == "custom" else _function(tool)
                return [(name, definition, bool(tool.get("defer_loading")))]
            case {"type": str(kind)} if kind in _BUILT_IN:
                if _is_hosted(tool):
                    warn_left_out(kind)
                    return []
                own = {key: tool[key] for key in ("description", "parameters") if tool.get(key)}
                return [(self._register(Tool(kind, kind, None)), _BUILT_IN[kind] | own, False)]
            case {"type": str(kind)} if hosted := _HOSTED.match(kind):
                warn_left_out(hosted[0])
                return []
        raise RequestError(f"the tool {brief(tool)} is not supported", "tools")

    def _register(self, tool: Tool) -> str:
        name, key = self.function_name(tool.name, tool.namespace), (tool.namespace, tool.name)
        if not NAME.fullmatch(name):
            raise RequestError(f"a tool cannot be named {brief(name)}", "tools")
        if len(self.by_function) >= MAX_DEFINED_TOOLS:
            raise RequestError(f"there are more than {MAX_DEFINED_TOOLS} tools", "tools")
        while key not in self._functions and name in self.by_function:
            name += "_"  # a__b, say, beside the b of the namespace a
        self._functions[key], self.by_function[name] = name, tool
        self.patterns.pop(name, None)
        return name

    def _custom(self, name: str, tool: Json) -> Json:
        """A custom tool as a function of one string, as models have no notation for free text."""
        match tool.get("format"):
            case None | {"type": "text"}:
                rule = ""
            case {"type": "grammar", "syntax": "lark" | "regex" as syntax, "definition": str(text)}:
                rule = f"The input must follow this {syntax} grammar:\n{text}"
                self._grammars += 1
                if self._grammars <= MAX_ENFORCED_GRAMMARS and (
                    pattern := as_pattern(syntax, text)
                ):
                    self.patterns[name] = pattern
                else:
                    warn_not_enforced()
            case other:
                raise RequestError(f"a custom tool's format cannot be {brief(other)}", "tools")
        usage = "Give the whole of this tool's raw input as the string `input`."
        return function(paragraphs(tool.get("description"), usage, rule), {"input": STRING})


def warn_not_enforced() -> None:
    warn_once("A custom tool's grammar cannot be enforced, and is only shown to the model.")


def _function(tool: Json) -> Json:
    definition = {k: v for k, v in tool.items() if k in ("description", "parameters", "strict")}
    if returns := tool.get("output_schema"):
        about = f"It returns: {as_text(returns)}"
        definition["description"] = paragraphs(tool.get("description"), about)
    return definition


def _is_hosted(built_in: Json) -> bool:
    match built_in:
        case {"type": "tool_search"}:
            return built_in.get("execution") != "client"
        case {"type": "shell", "environment": {"type": place}}:
            return bool(place != "local")
    return False
