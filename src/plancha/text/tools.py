"""The tools that a conversation offers, and what it expects of the reply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from plancha.errors import RequestError, brief
from plancha.text.dialects import Dialect

MAX_TOOLS = 512
NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool


def read_functions(tools: Sequence[Mapping[str, Any]]) -> dict[str, Function]:
    """The functions by name, from tools in the shape of OpenAI's chat."""
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"there are {len(tools)} tools, and the limit is {MAX_TOOLS}", "tools")
    functions: dict[str, Function] = {}
    for tool in tools:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise RequestError(f"only function tools are supported, not {brief(tool)}", "tools")
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not (isinstance(name, str) and NAME.fullmatch(name)) or name in functions:
            raise RequestError(
                f"each tool needs its own name, of letters, digits and _.:/-, unlike {brief(name)}",
                "tools",
            )
        if not isinstance(parameters, Mapping):
            raise RequestError(f"the parameters of {name} must be a JSON schema", "tools")
        functions[name] = Function(name, parameters, bool(function.get("strict")))
    return functions


@dataclass(frozen=True, kw_only=True)
class ReplyForm:
    dialect: Dialect
    # Where the prompt leaves off: before any reasoning, within it, or in the answer.
    start: Literal["before", "thinking", "answer"]
    thinking_budget: int | None = None
    functions: Mapping[str, Function] = field(default_factory=dict)  # that may be called
    must_call: bool = False
    parallel: bool = True

    @property
    def constrains_calls(self) -> bool:
        return self.must_call or any(each.strict for each in self.functions.values())
