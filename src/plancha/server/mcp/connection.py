"""One request's link to one MCP server. None is shared, so neither is a fault or a secret."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

import httpx2
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client

from plancha.server.errors import Json, ToolServerError
from plancha.server.mcp.servers import Server

T = TypeVar("T")

_MAX_LISTED = 4096
_MAX_PAGES = 64


class Connection:
    """The SDK's client lives in a task of its own, as it fails whichever task has opened it."""

    def __init__(self, label: str, server: Server, headers: Mapping[str, str]) -> None:
        self._label, self._server = label, server
        self._headers = httpx2.Headers(headers)
        self._headers.update(server.headers)
        self._client = asyncio.Future[Client]()
        self._closing = asyncio.Event()
        self.task = asyncio.create_task(self._stay_open())
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def close(self) -> None:
        """Its task then ends, and with that any process that it has started."""
        self._closing.set()
        if not self._client.done():
            self.task.cancel()

    async def tools(self) -> list[types.Tool]:
        async def list_all(client: Client) -> list[types.Tool]:
            tools, cursor = list[types.Tool](), None
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if len(tools) > _MAX_LISTED:
                    break
                if not (cursor := page.next_cursor):
                    return tools
            raise self._failure(f"lists over {_MAX_LISTED} tools, or {_MAX_PAGES} pages of them")

        try:
            return await self._ask(list_all)
        except MCPError as error:
            raise self._failure(f"would not list its tools (error {error.code})") from error

    async def call(self, name: str, arguments: Json) -> types.CallToolResult:
        """The session sends it once, where the client would retry some failures."""
        return await self._ask(lambda client: client.session.call_tool(name, arguments))

    async def _ask(self, ask: Callable[[Client], Coroutine[Any, Any, T]]) -> T:
        """An `MCPError` is the server's own answer, and any other failure a `ToolServerError`."""

        async def when_open() -> T:
            return await ask(await asyncio.shield(self._client))

        work, seconds = asyncio.create_task(when_open()), self._server.timeout
        try:
            await asyncio.wait([work, self.task], timeout=seconds, return_when="FIRST_COMPLETED")
            if work.done():
                return work.result()
        except Exception as error:
            is_answer = isinstance(error, MCPError) and error.code != types.CONNECTION_CLOSED
            if is_answer or isinstance(error, ToolServerError):
                raise
            # Its own words could quote a URL or a command that holds a secret.
            raise self._failure(f"has failed ({type(error).__name__})") from error
        finally:
            work.cancel()
        if not self.task.done():
            raise self._failure(f"did not answer within {seconds:g} seconds")
        cause = self.task.exception()
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise self._failure(f"has failed ({type(cause).__name__})")

    def _failure(self, what: str) -> ToolServerError:
        return ToolServerError(f"the MCP server {self._label} {what}")

    async def _stay_open(self) -> None:
        async with self._opened() as client:
            self._client.set_result(client)
            await self._closing.wait()

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[Client]:
        """With no callbacks, the server is offered no sampling, roots or elicitation."""
        server = self._server
        async with AsyncExitStack() as stack:
            target: Any
            if server.url:
                http = httpx2.AsyncClient(headers=self._headers, timeout=None)
                await stack.enter_async_context(http)
                target = streamable_http_client(server.url, http_client=http)
            else:
                target = StdioServerParameters(
                    command=server.command or "", args=server.args, env=server.env, cwd=server.cwd
                )
            client = Client(target, cache=None, validate_tool_results=False)
            yield await stack.enter_async_context(client)
