"""MCP tools in Responses, with OpenAI's items, events and approvals."""

import itertools
import uuid
from collections.abc import Sequence
from typing import Any

from fastapi import Response

from plancha.errors import RequestError, brief
from plancha.server.errors import Json, ToolServerError, responses_error
from plancha.server.mcp.host import McpHost
from plancha.server.mcp.loop import MAX_CALLS, ToolLoop
from plancha.server.mcp.responses_request import McpTool, approved_calls, as_functions, result_of
from plancha.server.mcp.session import Outcome, Tool, Wish
from plancha.server.protocols.reply import Block
from plancha.server.protocols.responses import ResponsesBody, ResponsesReply
from plancha.server.protocols.responses.reply import echo_of, usage_of
from plancha.server.protocols.responses.request import all_inputs
from plancha.server.protocols.toolbox import paragraphs
from plancha.server.service import Service
from plancha.server.wire import json_response

_INTERNAL_ERROR = -32603  # JSON-RPC's


class ResponsesLoop(ToolLoop[ResponsesReply]):
    index_key, output_key = "output_index", "output"

    def __init__(self, host: McpHost, service: Service, body: ResponsesBody) -> None:
        most = MAX_CALLS if body.max_tool_calls is None else min(body.max_tool_calls, MAX_CALLS)
        super().__init__(host, service, is_streamed=body.stream, max_calls=most)
        self._body, self._approvals = body, host.approvals
        self._servers = [McpTool.model_validate(x) for x in body.tools if x.get("type") == "mcp"]
        self._others = [each for each in body.tools if each.get("type") != "mcp"]
        self._inputs = all_inputs(service, body)
        self._approved = approved_calls(self._inputs)
        for call in self._approved:
            self._approvals.check(*call)
        self._history: list[Json] = []  # what this request has added, as the model sees it
        self._numbers = itertools.count()
        self._replies: list[ResponsesReply] = []

    def wishes(self) -> tuple[Sequence[Wish], Sequence[object]]:
        names = [each.get("name") or each.get("type") for each in self._others]
        return [each.wish() for each in self._servers], names

    def prepare(self) -> ResponsesReply:
        body, limit = self._body, self._body.max_output_tokens
        changes = {
            "input": [*as_functions(self._inputs, self.session), *self._history],
            "tools": [*self._others, *self._functions()],
            "tool_choice": self._choice(),
            "max_output_tokens": limit and limit - self.usage.generated,
            "previous_response_id": None,
            "store": False,
        }
        self._replies.append(ResponsesReply(self.service, body.model_copy(update=changes)))
        return self._replies[-1]

    async def begin(self) -> None:
        session, is_stored = self.session, self._body.store and bool(self.service.responses)
        self._envelope = self.reply.envelope("in_progress") | echo_of(self._body)
        self._envelope["store"] = is_stored
        functions = [session.function_of(each.label, each.name) for each in self._approved]
        if None in functions:
            name = self._approved[functions.index(None)].name
            raise RequestError(
                f"the approved tool {brief(name)} is not among those allowed", "input"
            )
        self.emit(self._event("created", response=self._envelope), self.ping())
        listed = [x.get("server_label") for x in self._inputs if x.get("type") == "mcp_list_tools"]
        for server in self._servers:
            if server.server_label not in listed:
                self._list(server.server_label)
        for call, function in zip(self._approved, functions, strict=True):
            if self.calls_left:
                self._approvals.spend(*call)
            await self._make(session.tools[str(function)], call.arguments, call.id)
        if self._approved:
            self._history += as_functions(self.output, session)
            await self.prepare_round()

    async def handle(self, calls: list[tuple[Tool, Block]]) -> bool:
        results = []
        for tool, block in calls:
            if tool.needs_approval:
                id_ = self._approvals.issue(tool.label, tool.name, block.text)
                item = {"id": id_, "type": "mcp_approval_request", "arguments": block.text}
                self._add(item | {"server_label": tool.label, "name": tool.name})
                self._finish()
            else:
                await self._make(tool, block.text)
                output = {"type": "function_call_output", "output": result_of(self.output[-1])}
                results.append(output | {"call_id": f"call_{block.id}"})
        self._history += [*self.reply.result()["output"], *results]
        return len(results) == len(calls)

    def has_tokens_left(self) -> bool:
        limit = self._body.max_output_tokens
        return limit is None or self.usage.generated < limit

    def ping(self) -> Json:
        return self._event("in_progress", response=self._envelope)

    def end(self, error: Exception | None, *, is_cut_off: bool) -> Response:
        """Even a failure has the status 200, as it must tell of the calls that were made."""
        used, is_cut_off = self.usage, is_cut_off or self.reply.is_cut_off
        reasoning = sum(each.reasoning_tokens for each in self._replies)
        response: Json = self._envelope | {
            "status": "failed" if error else "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": self.output,
            "usage": usage_of(used.prompt, used.cached, used.generated, reasoning),
        }
        if error:
            message = responses_error(error)[1]["error"]["message"]
            response["error"] = {"code": "server_error", "message": message}
        if self._envelope["store"] and self.service.responses:
            self.service.responses.put(response, self._inputs)
        self.emit(self._event(response["status"], response=response))
        return json_response(response)

    def numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _functions(self) -> list[Json]:
        """A server's description goes with its first tool."""
        about = {each.server_label: each.server_description for each in self._servers}
        return [
            {
                "type": "function",
                "name": name,
                "description": paragraphs(tool.description, about.pop(tool.label, None)),
                "parameters": self.session.shown_schema(tool),
            }
            for name, tool in self.session.tools.items()
        ]

    def _choice(self) -> str | Json:
        """A call is forced only once, or the loop would never end."""
        choice, is_first = self._body.tool_choice, not (self.rounds or self._approved)
        if not self.calls_left:
            return "none"
        match choice:
            case {"type": "allowed_tools", "tools": [*tools], "mode": mode}:
                allowed = [each for tool in tools for each in self._named(tool)]
                return {
                    "type": "allowed_tools",
                    "mode": mode if is_first else "auto",
                    "tools": allowed,
                }
            case {"type": "mcp"} if is_first:
                return {"type": "allowed_tools", "mode": "required", "tools": self._named(choice)}
        return choice if is_first or choice == "none" else "auto"

    def _named(self, reference: object) -> list[object]:
        if not (isinstance(reference, dict) and reference.get("type") == "mcp"):
            return [reference]
        return [
            {"type": "function", "name": name}
            for name, tool in self.session.tools.items()
            if tool.label == reference.get("server_label")
            and reference.get("name") in (None, tool.name)
        ]

    def _list(self, label: str) -> None:
        tools = [
            {"name": x.name, "description": x.description, "annotations": x.annotations}
            | {"input_schema": x.schema}
            for x in self.session.tools.values()
            if x.label == label
        ]
        item = {"id": f"mcpl_{uuid.uuid4().hex}", "type": "mcp_list_tools", "server_label": label}
        self._add(item | {"tools": []})
        self._about_item("mcp_list_tools.in_progress")
        self._about_item("mcp_list_tools.completed")
        self._finish(tools=tools)

    async def _make(self, tool: Tool, arguments: str, approval: str | None = None) -> None:
        item: Json = {"id": f"mcp_{uuid.uuid4().hex}", "type": "mcp_call", "status": "in_progress"}
        item |= {"server_label": tool.label, "name": tool.name, "approval_request_id": approval}
        self._add(item | {"arguments": "", "output": None, "error": None})
        self._about_item("mcp_call.in_progress")
        self._about_item("mcp_call_arguments.delta", delta=arguments)
        self._about_item("mcp_call_arguments.done", arguments=arguments)
        outcome = Outcome.refusal("the call was not made", _INTERNAL_ERROR)
        try:
            outcome = await self.call(tool, arguments)
        except ToolServerError as error:
            outcome = Outcome.refusal(str(error), _INTERNAL_ERROR)
            raise
        finally:
            status, output = ("failed", None) if outcome.error else ("completed", outcome.text)
            self._about_item(f"mcp_call.{status}")
            self._finish(arguments=arguments, status=status, output=output, error=outcome.error)

    def _add(self, item: Json) -> None:
        self.output.append(item)
        self.emit(self._event("output_item.added", output_index=len(self.output) - 1, item=item))

    def _finish(self, **fields: Any) -> None:
        item = self.output[-1] = self.output[-1] | fields
        self.emit(self._event("output_item.done", output_index=len(self.output) - 1, item=item))

    def _about_item(self, kind: str, **fields: Any) -> None:
        place = {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}
        self.emit(self._event(kind, **place, **fields))

    @staticmethod
    def _event(kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", **fields}
