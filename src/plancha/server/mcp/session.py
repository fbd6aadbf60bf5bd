"""The MCP tools of one request: listing them, showing them to the model, and calling them."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from plancha.errors import RequestError, brief
from plancha.server.errors import Json, ToolServerError
from plancha.server.logs import log_event
from plancha.server.mcp.host import McpHost
from plancha.server.protocols.toolbox import as_text
from plancha.server.request_record import current
from plancha.server.service import Service

if TYPE_CHECKING:
    from mcp import types

    from plancha.server.mcp.connection import Connection

MAX_SERVERS = 8  # in one request
MAX_LIST_CHARACTERS = 1 << 20
MAX_RESULT_CHARACTERS = 256 << 10

_INVALID_PARAMS = -32602  # JSON-RPC's
# Those that would change where a message goes, or how it is read.
_OWN_HEADERS = re.compile(
    r"host|connection|upgrade|te|accept.*|content-.*|transfer-.*|proxy-.*|mcp-.*", re.IGNORECASE
)
# From a tool's name, and whether its server claims that it only reads.
Rule = Callable[[str, bool], bool]


@dataclass(frozen=True)
class Wish:
    """A request's use of one server. It can only narrow what the operator allows."""

    label: str
    url: str | None
    allows: Rule
    asks_approval: Rule = lambda name, is_read_only: False
    token: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Tool:
    label: str  # the request's, for its server
    name: str
    description: str
    schema: Json
    annotations: Json | None
    needs_approval: bool
    connection: "Connection"
    server: str  # the operator's label


class Outcome(NamedTuple):
    text: str
    error: Json | None = None  # in OpenAI's shape

    @classmethod
    def refusal(cls, message: str, code: int = _INVALID_PARAMS) -> "Outcome":
        return cls(message, {"type": "mcp_protocol_error", "code": code, "message": message})


class Session:
    def __init__(self, host: McpHost, service: Service) -> None:
        self.tools: dict[str, Tool] = {}  # by the name of the function that the model sees
        self._host, self._service = host, service
        self._defuse = service.generator.tokenizer.defuse
        self._connections: list[Connection] = []

    async def open(self, wishes: Sequence[Wish], taken: Iterable[object]) -> None:
        """`taken` are the names of the client's own tools."""
        if len({each.label for each in wishes}) < len(wishes) or len(wishes) > MAX_SERVERS:
            raise RequestError(
                f"there may be {MAX_SERVERS} MCP servers, each with a label of its own", "tools"
            )
        found = [self._host.servers.find(each.label, each.url) for each in wishes]
        for wish, (label, server) in zip(wishes, found, strict=True):
            if (headers := _headers(wish)) and not server.url:
                raise RequestError(f"the MCP server {label} takes no token or headers", "tools")
            self._connections.append(self._host.connect(label, server, headers))
        names = {each for each in taken if isinstance(each, str)}
        for wish, (label, server), link in zip(wishes, found, self._connections, strict=True):
            listed, size = {each.name: each for each in await link.tools()}, 0
            for name, each in listed.items():
                is_read_only = bool(each.annotations and each.annotations.read_only_hint)
                if not (server.allows(name) and wish.allows(name, is_read_only)):
                    continue
                if (size := size + len(each.model_dump_json())) > MAX_LIST_CHARACTERS:
                    raise ToolServerError(
                        f"the tools of the MCP server {label} take over {MAX_LIST_CHARACTERS} "
                        "characters; allow fewer"
                    )
                names.add(function := _function_name(label, name, names))
                self.tools[function] = Tool(
                    wish.label,
                    name,
                    self._defuse(each.description or ""),
                    each.input_schema,
                    each.model_dump(by_alias=True, exclude_none=True).get("annotations"),
                    server.needs_approval(name) or wish.asks_approval(name, is_read_only),
                    link,
                    label,
                )

    def close(self) -> None:
        for each in self._connections:
            each.close()

    def function_of(self, label: object, name: object) -> str | None:
        found = (key for key, x in self.tools.items() if (x.label, x.name) == (label, name))
        return next(found, None)

    def shown_schema(self, tool: Tool) -> Json:
        return dict(self._defused(tool.schema))

    async def call(self, tool: Tool, arguments: str) -> Outcome:
        """What the model can mend is an outcome. A server that hangs or dies is an error."""
        started, result = time.monotonic(), "aborted"
        try:
            outcome = await self._call(tool, arguments)
            result = outcome.error["type"] if outcome.error else "ok"
            return outcome
        except ToolServerError:
            result = "failed"
            raise
        finally:
            record, seconds = current(), round(time.monotonic() - started, 3)
            about: Json = {
                "id": record.id,
                "key": record.account.key.name or None,
                "server": tool.server,
            }
            log_event("tool", **about, name=tool.name, outcome=result, seconds=seconds)

    async def _call(self, tool: Tool, arguments: str) -> Outcome:
        from mcp import MCPError

        values = json.loads(arguments or "{}")
        if fault := await self._service.aside(_fault, tool.schema, values):
            return Outcome.refusal(self._defuse(fault))
        try:
            result = await tool.connection.call(tool.name, values)
        except MCPError as error:
            return Outcome.refusal(self._defuse(brief(error.message, 2000)), error.code)
        if len(text := _text_of(result)) > MAX_RESULT_CHARACTERS:
            return Outcome.refusal(
                f"the tool ran, but its result has {len(text)} characters, "
                f"and the limit is {MAX_RESULT_CHARACTERS}"
            )
        text = self._defuse(text)
        content = [{"type": "text", "text": text}]
        failure = {"type": "mcp_tool_execution_error", "content": content}
        return Outcome(text, failure if result.is_error else None)

    def _defused(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._defuse(key): self._defused(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._defused, value))
        return self._defuse(value) if isinstance(value, str) else value


def _headers(wish: Wish) -> dict[str, str]:
    """Only what the request has given for this server, so never the caller's own key."""
    headers = {**wish.headers, **({"Authorization": f"Bearer {wish.token}"} if wish.token else {})}
    for name, value in headers.items():
        is_sound = re.fullmatch(r"[A-Za-z0-9_-]+", name) and re.fullmatch(
            r"[!-~]+( [!-~]+)*", value
        )
        if not is_sound or _OWN_HEADERS.fullmatch(name):
            raise RequestError(f"the header {brief(name)} cannot be sent to an MCP server", "tools")
    return headers


def _function_name(label: str, name: str, taken: set[str]) -> str:
    """Its own if it can be, as small models copy short names best."""
    function = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:64] or "tool"
    function = f"{label}__{function}" if function in taken else function
    while function in taken:
        function += "_"
    return function


def _fault(schema: Json, arguments: Json) -> str | None:
    """With an empty registry, a reference to another document is never fetched."""
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    try:
        checker = validators.validator_for(schema, Draft202012Validator)(
            schema, registry=Registry()
        )
        error = exceptions.best_match(checker.iter_errors(arguments))
    except Exception:  # a schema can be unsound in ways that raise anything
        return "the tool's schema is unsound, or refers to another document"
    return error and f"the arguments do not fit: at {error.json_path}, {error.message[:500]}"


def _text_of(result: "types.CallToolResult") -> str:
    def text(part: Any) -> str:
        own = getattr(getattr(part, "resource", part), "text", None)
        if part.type == "resource_link":
            return f"{part.name}: {part.uri}"
        return own if isinstance(own, str) else f"[{part.type} content, which cannot be shown]"

    if not result.content and result.structured_content is not None:
        return as_text(result.structured_content)
    return "\n".join(map(text, result.content))
