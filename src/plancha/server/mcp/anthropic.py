"""MCP tools in Anthropic's API. It has no approvals, so it can use only tools that need none."""

from collections.abc import Sequence

from fastapi import Response
from pydantic import BaseModel, Field

from plancha.errors import RequestError, brief
from plancha.server.errors import Json, ToolServerError, anthropic_error, openai_error
from plancha.server.mcp.host import McpHost
from plancha.server.mcp.loop import ToolLoop
from plancha.server.mcp.session import Tool, Wish
from plancha.server.protocols.anthropic import MessagesBody, MessagesReply
from plancha.server.protocols.anthropic.request import ToolChoice
from plancha.server.protocols.anthropic.turns import Turn
from plancha.server.protocols.reply import Block
from plancha.server.service import Service
from plancha.server.wire import json_response


class ToolConfig(BaseModel):
    enabled: bool | None = None
    allowed_tools: list[str] | None = None  # in the older `tool_configuration`


class Toolset(BaseModel):
    mcp_server_name: str
    default_config: ToolConfig = ToolConfig()
    configs: dict[str, ToolConfig] | None = None


class NamedServer(BaseModel):
    name: str = Field(max_length=128)
    url: str | None = None
    authorization_token: str | None = None
    tool_configuration: ToolConfig | None = None

    def wish(self, toolset: Toolset) -> Wish:
        older, configs = self.tool_configuration or ToolConfig(), toolset.configs or {}

        def allows(name: str, _: bool) -> bool:
            own = configs.get(name, ToolConfig()).enabled
            is_enabled = toolset.default_config.enabled if own is None else own
            is_named = older.allowed_tools is None or name in older.allowed_tools
            return is_named and False not in (is_enabled, older.enabled)

        return Wish(self.name, self.url, allows, token=self.authorization_token)


class MessagesLoop(ToolLoop[MessagesReply]):
    index_key, output_key = "index", "content"

    def __init__(self, host: McpHost, service: Service, body: MessagesBody) -> None:
        super().__init__(host, service, is_streamed=body.stream)
        self._body = body
        self._others = [each for each in body.tools if each.get("type") != "mcp_toolset"]
        sets = (Toolset.model_validate(x) for x in body.tools if x.get("type") == "mcp_toolset")
        toolsets = {each.mcp_server_name: each for each in sets}
        self._wishes = [
            server.wish(toolsets.pop(server.name, Toolset(mcp_server_name="")))
            for server in map(NamedServer.model_validate, body.mcp_servers)
        ]
        for name in toolsets:
            raise RequestError(f"mcp_servers has no server called {brief(name)}", "tools")

    def wishes(self) -> tuple[Sequence[Wish], Sequence[object]]:
        return self._wishes, [each.get("name") for each in self._others]

    def prepare(self) -> MessagesReply:
        body, session = self._body, self.session
        functions = []
        for name, tool in session.tools.items():
            if tool.needs_approval:
                raise RequestError(
                    f"the tool {brief(tool.name)} needs approval, which this API cannot ask for: "
                    "disable it in the toolset's configs, or use Responses",
                    "tools",
                )
            schema = session.shown_schema(tool)
            functions.append(
                {"name": name, "description": tool.description, "input_schema": schema}
            )
        choice = body.tool_choice
        if not self.calls_left:
            choice = ToolChoice(type="none")
        elif self.rounds:  # a call is forced only once, or the loop would never end
            choice = ToolChoice(disable_parallel_tool_use=choice.disable_parallel_tool_use)
        so_far = [Turn(role="assistant", content=self.output)] if self.output else []
        changes = {
            "messages": list(map(self._with_function_names, [*body.messages, *so_far])),
            "tools": [*self._others, *functions],
            "tool_choice": choice,
            "mcp_servers": [],
            "max_tokens": body.max_tokens - self.usage.generated,
        }
        return MessagesReply(self.service, body.model_copy(update=changes))

    async def begin(self) -> None:
        self.emit(*self.reply.begin())

    async def handle(self, calls: list[tuple[Tool, Block]]) -> bool:
        for tool, block in calls:
            use = {"type": "mcp_tool_use", "id": f"mcptoolu_{block.id}", "name": tool.name}
            self._add(use | {"server_name": tool.label, "input": block.arguments}, block.text)
        for tool, block in calls:
            outcome = await self.call(tool, block.text)
            result = {"type": "mcp_tool_result", "tool_use_id": f"mcptoolu_{block.id}"}
            content = [{"type": "text", "text": outcome.text}]
            self._add(result | {"is_error": bool(outcome.error), "content": content})
        return True

    def has_tokens_left(self) -> bool:
        return self.usage.generated < self._body.max_tokens

    def ping(self) -> Json:
        return self.reply.ping()

    def end(self, error: Exception | None, *, is_cut_off: bool) -> Response:
        if error:  # with any other status, a client would retry, and the calls be made again
            message = openai_error(error)[1]["error"]["message"]
            status, body = anthropic_error(ToolServerError(message))
            self.emit(body)
            return json_response(body, status)
        used, whole = self.usage, self.reply.result()
        whole["content"] = self.output
        whole["usage"] |= {
            "input_tokens": used.prompt - used.cached,
            "cache_read_input_tokens": used.cached,
            "output_tokens": used.generated,
        }
        whole["stop_reason"] = "max_tokens" if is_cut_off else whole["stop_reason"]
        change, stop = self.reply.end()
        ending = {key: whole[key] for key in change["delta"]}
        self.emit(change | {"delta": ending, "usage": whole["usage"]}, stop)
        return json_response(whole)

    def _add(self, block: Json, arguments: str | None = None) -> None:
        def event(kind: str, **fields: Json) -> Json:
            return {"type": f"content_block_{kind}", "index": len(self.output), **fields}

        if arguments is None:
            self.emit(event("start", content_block=block))
        else:
            self.emit(event("start", content_block=block | {"input": {}}))
            self.emit(event("delta", delta={"type": "input_json_delta", "partial_json": arguments}))
        self.emit(event("stop"))
        self.output.append(block)

    def _with_function_names(self, turn: Turn) -> Turn:
        def renamed(block: Json) -> Json:
            function = self.session.function_of(block.get("server_name"), block.get("name"))
            return block | {"name": function} if function else block

        if isinstance(turn.content, str):
            return turn
        return turn.model_copy(update={"content": list(map(renamed, turn.content))})
