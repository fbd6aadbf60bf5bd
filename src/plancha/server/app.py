"""Putting the HTTP server together."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from plancha.errors import PlanchaError
from plancha.files import user_path
from plancha.server.audio_routes import add_audio_routes
from plancha.server.batches.jobs import Batches
from plancha.server.batches.routes import add_batch_routes
from plancha.server.bodies import Bodies
from plancha.server.middleware import (
    EchoRequestId,
    RecordRequests,
    RefuseOtherSites,
    RequireHost,
    RequireKey,
    SetRootPath,
    route_path,
)
from plancha.server.models import Models
from plancha.server.ollama_routes import add_ollama_routes
from plancha.server.page import add_page
from plancha.server.routes import add_routes
from plancha.server.wire import error_response


def create_app(
    models: Models, companion: AbstractAsyncContextManager[None] | None = None
) -> FastAPI:
    """The companion, such as a gRPC server, lives for as long as the app does."""
    options = models.options
    batches = Batches(models, user_path(options.batch_dir)) if options.batch_dir else None

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(models.running())
            if batches:
                await stack.enter_async_context(batches.running())
            if companion:
                await stack.enter_async_context(companion)
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    bodies = Bodies()
    add_routes(app, models, bodies)
    add_audio_routes(app, models, bodies)
    add_ollama_routes(app, models, bodies)
    add_batch_routes(app, models, batches, bodies)
    add_page(app)
    for kind in (PlanchaError, ValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(RequireKey, accounts=models.accounts)
    app.add_middleware(RefuseOtherSites, origins=options.allowed_origins)
    if "*" not in options.allowed_hosts and (
        options.allowed_hosts or (options.is_local and not models.accounts.needs_key)
    ):
        app.add_middleware(RequireHost, names=options.allowed_hosts)
    paths = {getattr(route, "path", "") for route in app.routes}
    app.add_middleware(RecordRequests, reporter=models.reporter, paths=paths)
    if options.root_path:
        app.add_middleware(SetRootPath, root_path=options.root_path)
    if options.enable_request_id_headers:
        app.add_middleware(EchoRequestId)
    # Added last, it runs first: a browser's preflight carries no key.
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return error_response(route_path(request.scope), error)
