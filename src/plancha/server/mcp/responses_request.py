"""The MCP tools and items in a request of Responses."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from plancha.errors import RequestError, brief
from plancha.server.errors import Json
from plancha.server.mcp.session import Session, Wish
from plancha.server.protocols.toolbox import as_text


class Filter(BaseModel):
    tool_names: list[str] | None = None
    read_only: bool | None = None

    def matches(self, name: str, is_read_only: bool) -> bool:
        is_named = self.tool_names is None or name in self.tool_names
        return is_named and self.read_only in (None, is_read_only)


class ApprovalFilters(BaseModel):
    always: Filter | None = None
    never: Filter | None = None


class McpTool(BaseModel):
    server_label: str = Field(max_length=128)
    server_url: str | None = None
    server_description: str | None = None
    authorization: str | None = None
    headers: dict[str, str] | None = None
    allowed_tools: list[str] | Filter | None = None
    require_approval: Literal["always", "never"] | ApprovalFilters | None = None
    # Only the values that ask for nothing are supported.
    connector_id: None = None
    tunnel_id: None = None
    allowed_callers: None = None
    defer_loading: Literal[False] | None = None

    def wish(self) -> Wish:
        given = self.allowed_tools
        allowed = given if isinstance(given, Filter) else Filter(tool_names=given)
        secrets = self.authorization, self.headers or {}
        return Wish(self.server_label, self.server_url, allowed.matches, self._asks, *secrets)

    def _asks(self, name: str, is_read_only: bool) -> bool:
        """If it says nothing, the operator's rule stands."""
        if not isinstance(rule := self.require_approval, ApprovalFilters):
            return rule == "always"
        if rule.always and rule.always.matches(name, is_read_only):
            return True
        return rule.never is not None and not rule.never.matches(name, is_read_only)


class Approved(NamedTuple):
    id: str
    label: str
    name: str
    arguments: str


def approved_calls(items: list[Json]) -> list[Approved]:
    """Those that have been approved, and not yet made."""
    requests, answers = _approval_requests(items), dict[str, Approved]()
    for item in items:
        match item:
            case {
                "type": "mcp_approval_response",
                "approval_request_id": str(id_),
                "approve": bool(),
            }:
                if id_ not in requests:
                    raise RequestError(f"there is no approval request {brief(id_)}", "input")
                answers.pop(id_, None)
                answers |= {id_: requests[id_]} if item["approve"] else {}
            case {"type": "mcp_approval_response"}:
                raise RequestError("an approval needs approval_request_id and approve", "input")
            case {"type": "mcp_call", "approval_request_id": str(id_)}:
                answers.pop(id_, None)
    return list(answers.values())


def as_functions(items: list[Json], session: Session) -> Iterator[Json]:
    """The items, with each MCP call that was made or denied as a function's call and output."""
    requests = _approval_requests(items)
    for item in items:
        match item:
            case {"type": "mcp_call", "name": str(name)}:
                function = session.function_of(item.get("server_label"), name) or name
                yield from _exchange(
                    item.get("id"), function, item.get("arguments"), result_of(item)
                )
            case {"type": "mcp_approval_response", "approve": False}:
                id_, label, name, arguments = requests[item["approval_request_id"]]
                denial = f"The user did not allow this call. {item.get('reason') or ''}".strip()
                yield from _exchange(
                    id_, session.function_of(label, name) or name, arguments, denial
                )
            case _:
                yield item


def result_of(call: Json) -> str:
    """What the model is told of an `mcp_call`."""
    match call.get("error"):
        case None:
            return as_text(call.get("output") or "")
        case {"message": str(text)} | {"content": [{"text": str(text)}]}:
            return f"Error: {text}"
    return f"Error: {as_text(call['error'])}"


def _exchange(id_: object, function: str, arguments: object, output: str) -> Iterator[Json]:
    yield {"type": "function_call", "call_id": str(id_), "name": function, "arguments": arguments}
    yield {"type": "function_call_output", "call_id": str(id_), "output": output}


def _approval_requests(items: list[Json]) -> dict[str, Approved]:
    fields = "id", "server_label", "name", "arguments"
    asked = (item for item in items if item.get("type") == "mcp_approval_request")
    calls = (Approved(*(str(item.get(field)) for field in fields)) for item in asked)
    return {call.id: call for call in calls}
