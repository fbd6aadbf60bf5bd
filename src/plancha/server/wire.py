"""Writing a reply as JSON or as server-sent events."""

import asyncio
import json
import logging
from collections.abc import Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from plancha.errors import PlanchaError
from plancha.server.errors import (
    Json,
    anthropic_error,
    ollama_error,
    openai_error,
    responses_error,
    tgi_error,
)
from plancha.server.protocols.reply import Reply
from plancha.server.request_record import current

logger = logging.getLogger(__name__)

T = TypeVar("T")

# With more, building a response would hold up the event loop.
_FEW_TOKENS = 256
_RETRY_SECONDS = 1
READ = ["GET", "HEAD"]
LINES_TYPE = "application/x-ndjson"
_EVENTS_TYPE = "text/event-stream; charset=utf-8"
_TGI_PATHS = ("/", "/embed", "/generate", "/generate_stream", "/predict")

_to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(content: Any, status: int = 200) -> Response:
    headers = {"retry-after": str(_RETRY_SECONDS)} if status in (429, 503) else None
    return Response(_to_json(content), status, headers, "application/json")


def json_line(content: Json) -> bytes:
    return f"{_to_json(content)}\n".encode()


async def whole_response(reply: Reply) -> Response:
    async with aclosing(reply.deltas()) as stream:
        deltas = [delta async for delta in stream]

    def build() -> Response:
        content = reply.whole(deltas)
        return content if isinstance(content, Response) else json_response(content)

    # A prompt counts too, as it may be echoed or scored.
    tokens = len(deltas) + sum(choice.request.prompt_length for choice in reply.choices)
    return await reply.service.aside(build) if tokens > _FEW_TOKENS else build()


def error_response(path: str, error: Exception) -> Response:
    current().fail(error)
    describe = openai_error
    if path.startswith("/v1/messages"):
        describe = anthropic_error
    elif path.startswith("/v1/responses"):
        describe = responses_error
    elif path.startswith("/api/"):
        describe = ollama_error
    elif path in _TGI_PATHS:
        describe = tgi_error
    status, content = describe(error)
    response = json_response(content, status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


class Answer(Response):
    """Generates a reply while its client stays. In a stream, a failure becomes the last event."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        current().id = reply.id
        with reply.service.runner.admit(reply.choices, reply.places):
            work = self._stream(send) if reply.is_streamed else self._whole(scope, receive, send)
            with suppress(ClientDisconnect):
                await while_connected(receive, work)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await whole_response(self._reply)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def emit(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive(seconds: float) -> None:
            while seconds and not self._reply.streams_lines:
                await asyncio.sleep(seconds)
                await emit(b": keep-alive\n\n")

        reply, ending = self._reply, b""
        await start_stream(send, LINES_TYPE if reply.streams_lines else _EVENTS_TYPE)
        pinging = asyncio.create_task(keep_alive(reply.service.options.sse_keep_alive_interval))
        try:
            async with aclosing(reply.deltas()) as stream:
                async for delta in stream:
                    events = reply.events(delta)
                    # A first chunk may hold the scores of a whole prompt.
                    if delta.choice.params.prompt_logprobs is None:
                        frames = self._frames(events)
                    else:
                        frames = await reply.service.aside(self._frames, events)
                    if frames:
                        await emit(frames)
        except Exception as error:
            if not isinstance(error, PlanchaError):
                logger.exception("A stream failed")
            current().fail(error)
            ending = self._frames([reply.failure(error)])
        finally:
            pinging.cancel()
        await emit(ending + reply.last_frame, more=False)

    def _frames(self, events: Iterable[Json]) -> bytes:
        if self._reply.streams_lines:
            return b"".join(map(json_line, events))
        if self._reply.names_events:
            return named_events(events)
        return "".join(f"data: {_to_json(event)}\n\n" for event in events).encode()


async def start_stream(send: Send, kind: str = _EVENTS_TYPE) -> None:
    headers = [(b"content-type", kind.encode()), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


def named_events(events: Iterable[Json]) -> bytes:
    return "".join(f"event: {x['type']}\ndata: {_to_json(x)}\n\n" for x in events).encode()


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Await the work, but cancel it if the client leaves. The body must have been read."""

    async def departure() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(departure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
