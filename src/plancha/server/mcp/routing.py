"""Telling the requests that ask for MCP tools from all the others."""

from fastapi import Response

from plancha.server.errors import Json
from plancha.server.mcp.anthropic import MessagesLoop
from plancha.server.mcp.host import McpHost
from plancha.server.mcp.responses import ResponsesLoop
from plancha.server.protocols.anthropic import MessagesBody
from plancha.server.protocols.responses import ResponsesBody
from plancha.server.service import Service


def tool_loop(host: McpHost, service: Service, path: str, values: Json) -> Response | None:
    tools = values.get("tools")
    kinds = [x.get("type") for x in tools if isinstance(x, dict)] if isinstance(tools, list) else []
    if path == "/v1/responses" and "mcp" in kinds:
        return ResponsesLoop(host, service, ResponsesBody.parse(values))
    if path == "/v1/messages" and (values.get("mcp_servers") or "mcp_toolset" in kinds):
        return MessagesLoop(host, service, MessagesBody.parse(values))
    return None
