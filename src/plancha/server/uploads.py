"""Reading a form with a file in it, which waits on the disk."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.types import Message

from plancha.progress import format_bytes
from plancha.server import bodies
from plancha.server.errors import UnavailableError

# Each keeps its first megabyte in memory.
_MAX_UPLOADS = 256
_MAX_FIELDS, _MAX_FIELD_BYTES = 32, 32 << 10
# Of the largest uploads, so many may be held at once.
_MAX_HELD = 8
# An upload may not take the last of the disk.
SPARE_DISK_BYTES = 256 << 20


class Uploads:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._sizes: dict[Request, int] = {}

    @asynccontextmanager
    async def form(self, request: Request) -> AsyncIterator[FormData]:
        async def receive() -> Message:
            try:
                message = await asyncio.wait_for(request.receive(), bodies.IDLE_SECONDS)
            except TimeoutError:
                raise HTTPException(
                    408, "the upload has stalled", {"connection": "close"}
                ) from None
            self._sizes[request] += len(message.get("body", b""))
            self._check(self._sizes[request])
            return message

        self._sizes[request] = 0
        try:
            self._check(size := int(request.headers.get("content-length", 0)))
            if shutil.disk_usage(tempfile.gettempdir()).free < size + SPARE_DISK_BYTES * (
                size > 1 << 20
            ):
                raise UnavailableError("the disk has no room for an upload now")
            async with Request(request.scope, receive).form(
                max_files=1, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES
            ) as form:
                yield form
        finally:
            del self._sizes[request]

    def _check(self, size: int) -> None:
        if size > self._most_bytes:
            raise HTTPException(413, f"an upload may have at most {format_bytes(self._most_bytes)}")
        held = sum(self._sizes.values())
        if len(self._sizes) > _MAX_UPLOADS or held > _MAX_HELD * self._most_bytes:
            raise UnavailableError("there is no room for an upload now")
