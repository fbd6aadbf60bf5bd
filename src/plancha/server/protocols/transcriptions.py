"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Literal

from fastapi import Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field
from starlette.datastructures import FormData

from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.schemas import Body
from plancha.server.request_record import current
from plancha.transcription.formats import WRITERS, plain_text
from plancha.transcription.segments import Segment
from plancha.transcription.transcription import Transcription, Wishes

# Fields of OpenAI's or vLLM's that would change the answer, with the values that would not.
_UNSUPPORTED = {
    "frequency_penalty": ("0", "0.0"),
    "hotwords": (),
    "include": (),
    "keywords": (),
    "known_speaker_names": (),
    "languages": (),
    "max_completion_tokens": (),
    "min_p": ("0", "0.0"),
    "presence_penalty": ("0", "0.0"),
    "repetition_penalty": ("1", "1.0"),
    "to_language": ("en",),
    "top_k": ("0", "-1"),
    "top_p": ("1", "1.0"),
    "use_beam_search": ("false", "False"),
}


class TranscriptionBody(Body):
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(0, ge=0, le=1)
    seed: int = 0
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    stream: bool = False
    stream_include_usage: bool = False

    @classmethod
    def from_form(cls, form: FormData) -> "TranscriptionBody":
        given = [
            (key.removesuffix("[]"), value) for key, value in form.multi_items() if value != ""
        ]
        for key, value in given:
            if value not in _UNSUPPORTED.get(key, [value]):
                raise RequestError(f"{key} is not supported", key)
        lists = "timestamp_granularities"
        body = cls.parse(dict(given) | {lists: [value for key, value in given if key == lists]})
        if body.timestamp_granularities and body.response_format != "verbose_json":
            raise RequestError(f"{lists} needs the response_format verbose_json", lists)
        if body.stream and body.response_format not in ("json", "text"):
            raise RequestError("stream needs the response_format json or text", "stream")
        return body

    def wishes(self, task: str) -> Wishes:
        return Wishes(
            task=task,
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            is_timed=self.response_format not in ("json", "text"),
            has_words="word" in self.timestamp_granularities,
            is_awaited=self.stream,
        )


def whole(body: TranscriptionBody, job: Transcription, segments: list[Segment]) -> Response:
    if write := WRITERS.get(body.response_format):
        kind = "text/vtt" if body.response_format == "vtt" else None
        return PlainTextResponse(write(segments), media_type=kind)
    usage = {"type": "duration", "seconds": math.ceil(job.seconds)}
    reply: Json = {"text": plain_text(segments), "usage": usage}
    if body.response_format == "verbose_json":
        reply |= {"task": job.wishes.task, "language": job.language or "", "duration": job.seconds}
        reply["segments"] = [{"id": at} | asdict(each) for at, each in enumerate(segments)]
        words = [word for each in reply["segments"] for word in each.pop("words")]
        if job.wishes.has_words:
            reply["words"] = [each._replace(word=each.word.strip())._asdict() for each in words]
    return JSONResponse(reply)


async def events(
    body: TranscriptionBody, job: Transcription, windows: AsyncGenerator[list[Segment], None]
) -> AsyncGenerator[Json, None]:
    """Each is both OpenAI's event and vLLM's chunk. A window's text is final once it is checked."""
    kind = "transcription" if job.wishes.task == "transcribe" else "translation"
    chunk = {
        "id": current().id,
        "object": f"{kind}.chunk",
        "created": int(time.time()),
        "model": current().model,
    }
    text = ""
    async with aclosing(windows):
        async for segments in windows:
            said = "".join(each.text for each in segments).rstrip()
            if delta := said if text else said.lstrip():
                text += delta
                choices = [{"delta": {"content": delta}, "finish_reason": None}]
                yield chunk | {"type": "transcript.text.delta", "delta": delta, "choices": choices}
    last: Json = {"type": "transcript.text.done", "text": text}
    if body.stream_include_usage:
        prompt = sum(each.request.prompt_length for each in job.choices)
        output = sum(each.generated for each in job.choices)
        last["usage"] = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
    yield chunk | last | {"choices": [{"delta": {"content": ""}, "finish_reason": "stop"}]}
