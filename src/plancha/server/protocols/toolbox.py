"""The tools of Responses and of Anthropic's API, as the functions that a template can show."""

import json
import logging
from functools import cache

from plancha.errors import RequestError, brief
from plancha.server.errors import Json

logger = logging.getLogger(__name__)

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
STRINGS = {"type": "array", "items": STRING}


class Toolbox:
    """A request's tools. A deferred one is shown where it is loaded, so the prefix stays cached."""

    def __init__(self) -> None:
        self.offered: dict[str, Json] = {}  # those that may be called
        self._defined: dict[str, Json] = {}
        self._listed: dict[str, Json] = {}
        self._shown: dict[str, Json] = {}

    @property
    def listed(self) -> list[Json]:
        """The tools for the template's `tools` variable."""
        return list(self._listed.values())

    def define(self, name: str, function: Json) -> None:
        if name in self._defined:
            raise RequestError(f"each tool needs its own name, unlike {brief(name)}", "tools")
        self._defined[name] = _chat_tool(name, function)

    def put_in_list(self, name: str) -> None:
        self._listed[name] = self._shown[name] = self.offered[name] = self._defined[name]

    def load(self, name: str, function: Json | None = None) -> str:
        """Offer a tool from here on, perhaps with a new definition, and say so to the model."""
        if function is not None:
            self._defined[name] = _chat_tool(name, function)
        if (tool := self._defined.get(name)) is None:
            return self.remove(name)
        self.offered[name] = tool
        if self._shown.get(name) == tool:
            return f"You can call {name}."
        self._shown[name] = tool
        return f"You can now call this function: {as_text(tool)}"

    def remove(self, name: str) -> str:
        self.offered.pop(name, None)
        return f"The tool {name} is no longer available."


def function(description: str, required: Json, optional: Json | None = None) -> Json:
    """The definition of a tool whose parameters the API's own models know without being told."""
    properties = required | (optional or {})
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"description": description, "parameters": parameters}


def paragraphs(*texts: object) -> str:
    return "\n\n".join(str(text) for text in texts if text)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@cache
def warn_once(message: str) -> None:
    """Log a message once, as agents repeat themselves. It must hold no text of a client's."""
    logger.warning("%s (This is logged only once.)", message)


def warn_left_out(hosted_tool: str) -> None:
    warn_once(f"The hosted tool {hosted_tool} cannot be run here, and is left out of requests.")


def _chat_tool(name: str, function: Json) -> Json:
    return {"type": "function", "function": {"name": name} | function}
