"""Ollama's routes for listing, describing and downloading models."""

import asyncio
import hashlib
import os
import re
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import CancelledError
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import AliasChoices, Field
from starlette.exceptions import HTTPException

from plancha.errors import PlanchaError, RequestError, brief
from plancha.progress import format_count
from plancha.server.bodies import Bodies
from plancha.server.errors import Json, NotFoundError, ollama_error
from plancha.server.models import Models, may_use, permitted
from plancha.server.offers import Offer
from plancha.server.protocols.ollama.reply import timestamp
from plancha.server.protocols.schemas import Body
from plancha.server.request_record import current
from plancha.server.residency import Slot
from plancha.server.wire import LINES_TYPE, READ, json_line, json_response
from plancha.survey import Survey, pull

# The release of Ollama whose API this follows. Clients refuse features to older ones.
API_VERSION = "0.13.0"
_FOR_EVER = 100 * 365 * 24 * 3600
_PROGRESS_SECONDS = 0.25
_CAPABILITIES = {
    "generate": "completion",
    "see": "vision",
    "embed": "embedding",
    "score": "rerank",
    "classify": "classification",
}


class NameBody(Body):
    model: str = Field(min_length=1, validation_alias=AliasChoices("model", "name"))
    stream: bool = True


def add_ollama_routes(app: FastAPI, models: Models, bodies: Bodies) -> None:
    pulling = asyncio.Lock()

    @app.api_route("/api/version", methods=READ)
    async def version() -> Response:
        return json_response({"version": API_VERSION})

    @app.api_route("/api/tags", methods=READ)
    async def tags() -> Response:
        slots = await models.offered()
        return json_response({"models": await models.aside(_tags, slots)})

    @app.api_route("/api/ps", methods=READ)
    async def loaded() -> Response:
        return json_response(
            {"models": await models.aside(_loaded, permitted(models.residency.loaded))}
        )

    @app.post("/api/show")
    async def show(request: Request) -> Response:
        slot, _ = await models.find(NameBody.parse(await bodies.json(request)).model, "")
        return json_response(await models.aside(_description, slot))

    @app.post("/api/pull")
    async def download(request: Request) -> Response:
        body = NameBody.parse(await bodies.json(request))
        try:
            await models.find(body.model, "")
        except NotFoundError:
            if not models.options.allow_downloads:
                raise HTTPException(
                    403,
                    f"this server does not have {brief(body.model)}, and downloads only with "
                    "--allow-downloads; its operator can run `plancha pull`",
                ) from None
        else:
            return json_response({"status": "success"})
        current().account.check_admin()
        _check_hub_id(body.model)
        if body.stream:
            return StreamingResponse(lines(body.model), media_type=LINES_TYPE)
        async for _ in progress(body.model):
            pass
        return json_response({"status": "success"})

    async def lines(name: str) -> AsyncIterator[bytes]:
        try:
            async with aclosing(progress(name)) as events:
                async for event in events:
                    yield json_line(event)
        except PlanchaError as error:
            yield json_line(ollama_error(error)[1])

    async def progress(name: str) -> AsyncGenerator[Json, None]:
        latest: Json = {"status": "pulling manifest"}
        is_unwanted = threading.Event()

        def hear(file: str, done: int, size: int) -> None:
            nonlocal latest
            if is_unwanted.is_set():
                raise CancelledError
            digest = f"sha256:{hashlib.sha256(file.encode()).hexdigest()}"  # by which bars differ
            latest = {
                "status": f"pulling {file}",
                "digest": digest,
                "total": size,
                "completed": done,
            }

        yield latest
        async with pulling:
            work = asyncio.ensure_future(
                asyncio.to_thread(pull, _hub_id(name), models.download_dir, hear)
            )
            try:
                while not (await asyncio.wait([work], timeout=_PROGRESS_SECONDS))[0]:
                    yield latest
                work.result()
            finally:
                is_unwanted.set()
                work.cancel()
        await models.offered(afresh=True)
        yield latest
        yield {"status": "success"}


def _hub_id(name: str) -> str:
    return name.removeprefix("hf.co/").removesuffix(":latest")


def _check_hub_id(name: str) -> None:
    """Anything else could be taken for a path, or for a link."""
    plain = _hub_id(name)
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:\w[\w.-]*)?", plain, re.ASCII) or os.path.lexists(
        plain
    ):
        raise RequestError(
            f"{brief(name)} is no Hub id, such as ORG/NAME or ORG/NAME-GGUF:Q4_K_M; "
            "Ollama's own library is not downloaded from",
            "model",
        )


def _tags(slots: list[Slot]) -> list[Json]:
    return [
        _tag(slot.offer, name)
        for slot in slots
        for name in slot.offer.names
        if may_use(slot.offer, name)
    ]


def _tag(offer: Offer, name: str) -> Json:
    """Surveying all that is on disk would take too long."""
    if local := offer.local:
        kind = "gguf" if local.is_gguf else "safetensors"
        size, modified = local.size, local.modified
        details = _details(local.config.text("model_type"), kind, local.quant, 0)
    else:
        size, modified, details = (
            offer.survey.weight_bytes,
            offer.created,
            _details_of(offer.survey),
        )
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(modified),
        "size": size,
        "digest": offer.digest,
        "details": details,
    }


def _loaded(slots: list[Slot]) -> list[Json]:
    return [
        _tag(slot.offer, slot.offer.name)
        | {
            "size": slot.size or slot.offer.survey.fixed_bytes,
            "size_vram": 0,
            "context_length": _context(slot),
            "expires_at": timestamp(min(slot.expires, time.time() + _FOR_EVER)),
            "details": _details_of(slot.offer.survey),
            "requests": slot.users,
        }
        for slot in slots
    ]


def _description(slot: Slot) -> Json:
    offer, found = slot.offer, slot.offer.survey
    capabilities = [word for task, word in _CAPABILITIES.items() if task in found.tasks]
    if "generate" in found.tasks and found.template.source:
        capabilities += ["tools"] + ["thinking"] * bool(found.template.dialect.thinking)
    options = offer.local.options if offer.local else {}
    return {
        "modified_at": _tag(offer, offer.name)["modified_at"],
        "modelfile": "",
        "parameters": "\n".join(f"{key} {value}" for key, value in options.items()),
        "template": found.template.source or "",
        "system": offer.local.system if offer.local else "",
        "details": _details_of(found),
        "model_info": {
            "general.architecture": found.architecture,
            "general.parameter_count": found.parameters,
            f"{found.architecture}.context_length": _context(slot),
            f"{found.architecture}.embedding_length": found.width,
        },
        "capabilities": capabilities,
    }


def _context(slot: Slot) -> int:
    service = slot.service
    return service.generator.engine.max_model_len if service else slot.offer.survey.context


def _details_of(found: Survey) -> Json:
    return _details(found.architecture, found.file_format, found.weight_format, found.parameters)


def _details(family: str, file_format: str, quant: str, parameters: int) -> Json:
    return {
        "parent_model": "",
        "format": file_format,
        "family": family,
        "families": [family],
        "parameter_size": format_count(parameters) if parameters else "",
        "quantization_level": quant,
    }
