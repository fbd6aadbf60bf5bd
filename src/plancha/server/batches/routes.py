"""OpenAI's /v1/files and /v1/batches."""

import shutil
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException

from plancha.errors import RequestError, brief
from plancha.server.batches.jobs import CONTENT, Batches
from plancha.server.batches.lines import ENDPOINTS
from plancha.server.bodies import Bodies
from plancha.server.errors import Json, NotFoundError, UnavailableError
from plancha.server.models import Models
from plancha.server.request_record import current
from plancha.server.uploads import SPARE_DISK_BYTES, Uploads
from plancha.server.wire import json_response

MAX_FILE_BYTES = 200 << 20  # as at OpenAI
_Short = Annotated[str, Field(max_length=512)]


class BatchBody(BaseModel):
    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: dict[_Short, _Short] | None = Field(None, max_length=16)
    output_expires_after: None = Field(None, exclude=True)


class Paging(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None

    def page(self, records: Iterable[Json]) -> Json:
        is_rising = self.order == "asc"
        kept = [
            each
            for each in sorted(records, key=lambda each: each["id"], reverse=not is_rising)
            if self.purpose in (None, each.get("purpose"))
            and (
                not self.after
                or (each["id"] > self.after if is_rising else each["id"] < self.after)
            )
        ]
        data = kept[: self.limit]
        ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
        return {"object": "list", "data": data, "has_more": len(kept) > len(data)} | ends


def add_batch_routes(app: FastAPI, models: Models, batches: Batches | None, bodies: Bodies) -> None:
    uploads = Uploads(MAX_FILE_BYTES)

    def store() -> Batches:
        if not batches:
            raise NotFoundError("files and batches are served only with --batch-dir")
        return batches

    async def hold(request: Request) -> AsyncIterator[None]:
        await store().is_open.wait()
        if models.retired.is_set():  # this connection closes, so the client finds the next server
            place = f"{request.url.path}?{request.url.query}".removesuffix("?")
            raise HTTPException(307, "another process has taken over", {"location": place})
        store().users += 1
        try:
            yield
        finally:
            store().users -= 1

    router = APIRouter(dependencies=[Depends(hold)])

    @router.post("/v1/files")
    async def upload(request: Request) -> Response:
        store().files.check_room()
        size = int(request.headers.get("content-length", 0))
        # Results have still to be written there.
        if shutil.disk_usage(store().folder).free < min(size, MAX_FILE_BYTES) + SPARE_DISK_BYTES:
            raise UnavailableError("there is no room for an upload now")
        async with uploads.form(request) as form:
            if not isinstance(file := form.get("file"), UploadFile):
                raise RequestError("the form must have a file", "file")
            if form.get("purpose") != "batch":
                raise RequestError(
                    f"purpose must be batch, not {brief(form.get('purpose'))}", "purpose"
                )
            if any(key.startswith("expires_after") for key in form):
                raise RequestError("expires_after is not supported", "expires_after")
            pieces = iter(partial(file.file.read, 1 << 20), b"")
            return json_response(
                await store().add_file(
                    (file.filename or "")[:255], "batch", pieces, current().account.key.name
                )
            )

    @router.get("/v1/files")
    async def files(request: Request) -> Response:
        paging = Paging.model_validate({"limit": 10_000, **request.query_params})
        return json_response(paging.page(store().files.visible()))

    @router.get("/v1/files/{key}")
    async def file(key: str) -> Response:
        return json_response(store().files.get(key))

    @router.get("/v1/files/{key}/content")
    async def content(key: str) -> Response:
        path = store().files.path(store().files.get(key)["id"], CONTENT)
        headers = {"x-content-type-options": "nosniff"}
        return FileResponse(path, media_type="application/octet-stream", headers=headers)

    @router.delete("/v1/files/{key}")
    async def delete(key: str) -> Response:
        store().delete_file(key)
        return json_response({"id": key, "object": "file", "deleted": True})

    @router.post("/v1/batches")
    async def create(request: Request) -> Response:
        create = store().create
        if (body := BatchBody.model_validate(await bodies.json(request))).endpoint not in ENDPOINTS:
            raise RequestError(f"endpoint must be one of {', '.join(ENDPOINTS)}", "endpoint")
        return json_response(create(body.model_dump()))

    @router.get("/v1/batches")
    async def listing(request: Request) -> Response:
        paging = Paging.model_validate({**request.query_params})
        return json_response(paging.page(store().records.visible()))

    @router.get("/v1/batches/{key}")
    async def batch(key: str) -> Response:
        return json_response(store().records.get(key))

    @router.post("/v1/batches/{key}/cancel")
    async def cancel(key: str) -> Response:
        return json_response(store().cancel(key))

    app.include_router(router)
