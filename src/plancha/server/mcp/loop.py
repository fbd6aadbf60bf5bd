"""A reply of several rounds: the model writes, its calls are run, and it goes on from there."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import aclosing, closing, suppress
from typing import ClassVar, Generic, TypeVar

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from plancha.errors import PlanchaError
from plancha.server.accounts import Usage
from plancha.server.errors import Json
from plancha.server.mcp.host import McpHost
from plancha.server.mcp.session import Outcome, Session, Tool, Wish
from plancha.server.protocols.reply import Block, BlockReply
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.server.wire import named_events, start_stream, while_connected

logger = logging.getLogger(__name__)

R = TypeVar("R", bound=BlockReply)

MAX_CALLS = 32  # in one request
# Agents give up on a stream that has no events.
_PING_SECONDS = 10


class ToolLoop(Response, ABC, Generic[R]):
    """Each round is an ordinary reply, in which the MCP tools are functions.

    Until a token is written or a tool is called, events are held, so that a refusal has a status.
    """

    index_key: ClassVar[str]  # by which an event names its item
    output_key: ClassVar[str]  # of the items in a whole reply
    reply: R  # the latest round

    def __init__(
        self, host: McpHost, service: Service, *, is_streamed: bool, max_calls: int = MAX_CALLS
    ) -> None:
        self.background = None
        self.service = service
        self.session = Session(host, service)
        self.output: list[Json] = []
        self.usage = Usage()
        self.rounds = 0
        self.calls_left = max_calls
        self._is_streamed = is_streamed
        self._unsent: list[Json] = []
        self._has_begun = False

    @abstractmethod
    def wishes(self) -> tuple[Sequence[Wish], Sequence[object]]:
        """With the names of the client's own tools."""

    @abstractmethod
    def prepare(self) -> R:
        """The next round. It runs on a helper thread."""

    @abstractmethod
    async def begin(self) -> None: ...

    @abstractmethod
    async def handle(self, calls: list[tuple[Tool, Block]]) -> bool:
        """Deal with a round's MCP calls. Returns whether the model can go on."""

    @abstractmethod
    def has_tokens_left(self) -> bool: ...

    @abstractmethod
    def ping(self) -> Json: ...

    @abstractmethod
    def end(self, error: Exception | None, *, is_cut_off: bool) -> Response:
        """Add the last events, and return the reply for a client that does not stream."""

    def emit(self, *events: Json) -> None:
        self._unsent += events if self._is_streamed else ()

    async def call(self, tool: Tool, arguments: str) -> Outcome:
        if not self.calls_left:
            return Outcome.refusal("this request may make no more calls")
        self.calls_left -= 1
        with self.service.runner.room_for(1):  # so that a drain waits for it
            await self._flush()
            return await self.session.call(tool, arguments)

    async def prepare_round(self) -> None:
        with self.service.runner.room_for(1):
            self.reply = await self.service.aside(self.prepare)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        with suppress(ClientDisconnect):
            await while_connected(receive, self._respond(scope, receive))

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        failure, is_cut_off, pinging = None, False, asyncio.create_task(self._keep_alive())
        try:
            with closing(self.session):
                is_cut_off = await self._run()
        except Exception as error:
            if not self._has_begun:
                raise
            if not isinstance(error, PlanchaError):
                logger.exception("A loop of tool calls failed")
            current().fail(failure := error)
        finally:
            pinging.cancel()
        whole = self.end(failure, is_cut_off=is_cut_off)
        await (
            self._flush(is_last=True) if self._is_streamed else whole(scope, receive, self._send)
        )

    async def _run(self) -> bool:
        """Returns whether the tokens ran out between two rounds."""
        with self.service.runner.room_for(1):
            await self.session.open(*self.wishes())
        await self.prepare_round()
        current().id = self.reply.id
        await self.begin()
        while calls := await self._generate():
            has_other_calls = sum(each.kind == "call" for each in self.reply.blocks) > len(calls)
            if not await self.handle(calls) or has_other_calls:
                break
            if not self.has_tokens_left():
                return True
            await self.prepare_round()
        return False

    async def _generate(self) -> list[tuple[Tool, Block]]:
        """One round, with all but its MCP calls passed on. Those are returned."""
        reply, record, tools = self.reply, current(), self.session.tools
        self.rounds += 1

        def is_shown(block: Block) -> bool:
            return block.kind != "call" or block.name not in tools

        record.usage = used = Usage()
        try:
            with self.service.runner.admit(reply.choices, reply.places):
                async with aclosing(reply.deltas()) as stream:
                    async for delta in stream:
                        for event in reply.events(delta):
                            if self.index_key in event and is_shown(reply.blocks[-1]):
                                index = len(self.output) + sum(map(is_shown, reply.blocks)) - 1
                                self.emit(event | {self.index_key: index})
                        await self._flush()
        finally:
            sums = {name: count + getattr(used, name) for name, count in vars(self.usage).items()}
            record.usage = self.usage = Usage(**sums)
        items = zip(reply.blocks, reply.result()[self.output_key], strict=True)
        self.output += [item for block, item in items if is_shown(block)]
        return [(tools[block.name], block) for block in reply.blocks if not is_shown(block)]

    def numbered(self, events: list[Json]) -> list[Json]:
        return events

    async def _flush(self, *, is_last: bool = False) -> None:
        had_begun, self._has_begun = self._has_begun, True
        if self._is_streamed and not had_begun:
            await start_stream(self._send)
        if self._unsent or is_last:
            body, self._unsent = named_events(self.numbered(self._unsent)), []
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _keep_alive(self) -> None:
        while self._is_streamed:
            await asyncio.sleep(_PING_SECONDS)
            if self.rounds or self._has_begun:
                self.emit(self.ping())
                await self._flush()
