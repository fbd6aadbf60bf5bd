"""The routes that take sound in, and the one that gives it out."""

import base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import IO, Literal, cast

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette import routing
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from plancha.errors import PlanchaError, RequestError
from plancha.server.bodies import Bodies
from plancha.server.errors import Json, UnavailableError, openai_error
from plancha.server.models import Models
from plancha.server.protocols import transcriptions
from plancha.server.protocols.schemas import Body
from plancha.server.protocols.transcriptions import TranscriptionBody
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.server.uploads import Uploads
from plancha.server.voices import find_voice
from plancha.server.wire import json_line, while_connected
from plancha.speech.encoding import FORMATS, encode
from plancha.transcription.transcription import Transcription

TASKS = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}
_OPENAI_MODEL = "whisper-1"


class SpeechBody(Body):
    input: str = Field(min_length=1, max_length=4096)
    voice: str = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"
    instructions: str = ""


def add_audio_routes(app: FastAPI, models: Models, bodies: Bodies) -> None:
    uploads = Uploads(models.options.max_audio_bytes)
    endpoints: dict[str, _Transcribe | _Speak] = {"/v1/audio/speech": _Speak(models, bodies)}
    endpoints |= {path: _Transcribe(models, uploads, task) for path, task in TASKS.items()}
    for path, endpoint in endpoints.items():
        app.router.routes.append(routing.Route(path, endpoint, methods=["POST"]))


class _Transcribe:
    """An ASGI endpoint, so that it holds its file and its model until the response is sent."""

    def __init__(self, models: Models, uploads: Uploads, task: str) -> None:
        self._models, self._uploads, self._task = models, uploads, task

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with current().account.request():
            async with self._uploads.form(Request(scope, receive)) as form:
                if not isinstance(upload := form.get("file"), UploadFile):
                    raise RequestError("the body must be a multipart form with a file", "file")
                body = TranscriptionBody.from_form(form)
                with suppress(ClientDisconnect):
                    await while_connected(receive, self._respond(body, upload.file, scope, send))

    async def _respond(
        self, body: TranscriptionBody, file: IO[bytes], scope: Scope, send: Send
    ) -> None:
        is_stock = body.model == _OPENAI_MODEL and not self._models.has(_OPENAI_MODEL)
        slot, current().model = await self._models.find(
            None if is_stock else body.model, "transcribe"
        )
        async with self._models.use(slot) as service:
            job = Transcription(
                service.generator,
                service.listener,
                service.runner,
                body.wishes(self._task),
                service.aside,
            )
            with service.runner.admit(job.choices, 1):
                await _send(await self._response(service, body, job, file), scope, send)

    async def _response(
        self, service: Service, body: TranscriptionBody, job: Transcription, file: IO[bytes]
    ) -> Response:
        from plancha.media.audio import Recording

        recording = await service.aside(Recording, file, service.options.max_audio_seconds)
        windows = job.run(recording.samples())
        if body.stream:
            return _event_stream(transcriptions.events(body, job, windows), b"data: [DONE]\n\n")
        async with aclosing(windows):
            segments = [segment async for each in windows for segment in each]
        return await service.aside(transcriptions.whole, body, job, segments)


class _Speak:
    def __init__(self, models: Models, bodies: Bodies) -> None:
        self._models, self._bodies = models, bodies
        self._speaking = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = SpeechBody.parse(await self._bodies.json(Request(scope, receive)))
        if body.instructions:
            raise RequestError("Piper's voices cannot follow instructions", "instructions")
        if refusal := self._models.residency.refusal:
            raise UnavailableError(refusal)
        if self._speaking >= (limit := self._models.options.max_num_queued_reqs):
            raise UnavailableError(f"the queue is full: {limit} requests are being spoken")
        self._speaking += 1
        try:
            with current().account.request(), suppress(ClientDisconnect):
                await while_connected(receive, self._respond(body, scope, send))
        finally:
            self._speaking -= 1

    async def _respond(self, body: SpeechBody, scope: Scope, send: Send) -> None:
        offer, speaker = find_voice(self._models.voices, body.model or "", body.voice)
        voice, form, current().model = offer.voice, FORMATS[body.response_format], offer.names[0]
        pieces = encode(voice.speak(body.input, body.speed, speaker), voice.sample_rate, form)
        # The first is made before the headers go, so that a failure has a status.
        sound = self._sound(await self._models.aside(next, pieces), pieces)
        if body.stream_format == "sse":
            await _send(_event_stream(_sound_events(sound)), scope, send)
        else:
            await _send(StreamingResponse(sound, media_type=form.media_type), scope, send)

    async def _sound(
        self, piece: bytes | None, rest: Iterator[bytes]
    ) -> AsyncGenerator[bytes, None]:
        while piece is not None:
            if piece:
                yield piece
            piece = await self._models.aside(next, rest, None)


async def _sound_events(sound: AsyncGenerator[bytes, None]) -> AsyncGenerator[Json, None]:
    async for piece in sound:
        yield {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()}
    yield {"type": "speech.audio.done"}


def _event_stream(events: AsyncGenerator[Json, None], last_frame: bytes = b"") -> Response:
    """A failure becomes the last event."""

    async def frames() -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(events):
                async for event in events:
                    yield b"data: %s\n" % json_line(event)
        except PlanchaError as error:
            current().fail(error)
            yield b"data: %s\n" % json_line(openai_error(error)[1])
        yield last_frame

    return StreamingResponse(
        frames(), media_type="text/event-stream", headers={"cache-control": "no-cache"}
    )


async def _send(response: Response, scope: Scope, send: Send) -> None:
    """The caller watches for the client's leaving, so the response does not."""
    if not isinstance(response, StreamingResponse):
        return await response(scope, Request(scope).receive, send)
    async with aclosing(cast(AsyncGenerator[bytes, None], response.body_iterator)):
        return await response.stream_response(send)
