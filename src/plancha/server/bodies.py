"""Reading requests' bodies as JSON, within limits on the time and memory that they take."""

import asyncio
import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from fastapi import Request
from starlette.exceptions import HTTPException

from plancha.errors import first_line
from plancha.server.errors import Json, UnavailableError

MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_VALUES = 2 << 20
# Each of these takes several times the memory of a number.
MAX_KEYS_AND_CONTAINERS = 512 << 10
MAX_HELD_BYTES = 64 << 20  # of all the bodies that are arriving or being prepared
IDLE_SECONDS = 20
# A body this small is let in even when complete ones take all the room.
_SMALL_BYTES = 256 << 10

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},:'))


@dataclass(eq=False)
class _Upload:
    patience: asyncio.Timeout
    content: bytearray = field(default_factory=bytearray)
    is_evicted: bool = False


class Bodies:
    """When there is no room, the upload that began first goes, as a sound one takes moments."""

    def __init__(self) -> None:
        self._held = 0
        self._arriving: dict[_Upload, None] = {}  # those that hold bytes, oldest first

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        if not is_json(request.headers.get("content-type", "")):
            raise HTTPException(400, "the content type must be application/json")
        _check_size(int(request.headers.get("content-length", 0)))
        upload = _Upload(asyncio.timeout(IDLE_SECONDS))
        try:
            await self._receive(request, upload)
            yield upload.content
        finally:
            self._held -= len(upload.content)

    async def json(self, request: Request) -> Json:
        """For the routes whose bodies are small."""
        async with self.read(request) as content:
            return await asyncio.to_thread(parse_json, content)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        loop = asyncio.get_running_loop()
        try:
            async with upload.patience:
                async for piece in request.stream():
                    if upload.is_evicted:
                        break
                    _check_size(len(upload.content) + len(piece))
                    upload.content += piece
                    self._held += len(piece)
                    self._arriving[upload] = None
                    upload.patience.reschedule(loop.time() + IDLE_SECONDS)
                    self._make_room(upload)
        except TimeoutError:
            if not upload.is_evicted:
                message = f"the rest of the body did not come within {IDLE_SECONDS} seconds"
                raise HTTPException(408, message, {"connection": "close"}) from None
        finally:
            self._arriving.pop(upload, None)
        if upload.is_evicted:
            raise UnavailableError(
                f"the bodies that are arriving add up to more than {MAX_HELD_BYTES} bytes"
            )

    def _make_room(self, grown: _Upload) -> None:
        while self._held > MAX_HELD_BYTES:
            large = (each for each in self._arriving if len(each.content) > _SMALL_BYTES)
            others = (each for each in self._arriving if each is not grown)
            if not (oldest := next(large, None) or next(others, None)):
                return
            del self._arriving[oldest]
            self._held -= len(oldest.content)
            oldest.content, oldest.is_evicted = bytearray(), True
            if not oldest.patience.expired():
                oldest.patience.reschedule(0)


def is_json(content_type: str) -> bool:
    """Browsers send other types across sites without asking, so any page could use the server."""
    return "json" in content_type.partition(";")[0].lower()


def parse_json(body: bytes | bytearray) -> Json:
    _check_shape(body)
    try:
        text = body.decode("utf-8-sig", "surrogatepass")
        values = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {first_line(error)}") from error
    if not isinstance(values, dict):
        raise HTTPException(400, "the body must be a JSON object")
    return values


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES} bytes")


def _check_shape(body: bytes | bytearray) -> None:
    """Before it is parsed, as a body of small values grows to twenty times its size."""
    if len(body) < MAX_KEYS_AND_CONTAINERS and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    signs = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    signs = signs[~np.logical_xor.accumulate(signs == ord('"'))]  # those outside strings
    opens = (signs == ord("[")) | (signs == ord("{"))
    closes = (signs == ord("]")) | (signs == ord("}"))
    if np.count_nonzero(signs == ord(",")) >= MAX_VALUES:
        raise HTTPException(413, f"the body has more than {MAX_VALUES} values")
    if np.count_nonzero(opens | (signs == ord(":"))) > MAX_KEYS_AND_CONTAINERS:
        raise HTTPException(
            413, f"the body has more than {MAX_KEYS_AND_CONTAINERS} keys, objects and arrays"
        )
    is_opening = opens[opens | closes][: 2 * MAX_KEYS_AND_CONTAINERS]
    if np.where(is_opening, 1, -1).cumsum().max(initial=0) > MAX_NESTING:
        raise HTTPException(
            400, f"the body's JSON is nested too deeply: the limit is {MAX_NESTING}"
        )


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"numbers must be finite, unlike {text[:40]}")
    return number
