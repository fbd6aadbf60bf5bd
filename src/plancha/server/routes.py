"""The routes of the APIs, and those for probes and operators."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from functools import cache, partial
from importlib import metadata

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema
from starlette import routing

from plancha.engine.pooling import PoolingInput
from plancha.errors import PlanchaError, RequestError
from plancha.server.bodies import Bodies
from plancha.server.errors import Json, NotFoundError, UnavailableError
from plancha.server.models import Models
from plancha.server.posts import ADAPTER_ROUTES, ROUTES, Post, Route
from plancha.server.protocols import responses, tei, tgi, tokens
from plancha.server.service import Service
from plancha.server.voices import permitted_voices
from plancha.server.wire import READ, json_response

_GENERATION_PROBE_SECONDS = 20


def add_routes(app: FastAPI, models: Models, bodies: Bodies) -> None:
    options = models.options
    posts = ROUTES | (ADAPTER_ROUTES if options.allow_runtime_lora_updating else {})
    for path in [*posts, "/invocations"]:
        app.router.routes.append(routing.Route(path, Post(models, bodies, path), methods=["POST"]))

    # Each tells of one model, which `?model=` may name.
    descriptions: dict[str, Callable[[Service], Json]] = {"/info": _info}
    if options.enable_tokenizer_info_endpoint:
        descriptions["/tokenizer_info"] = tokens.tokenizer_info
    gets: dict[str, Callable[[], Json]] = {
        "/version": cache(lambda: {"version": metadata.version("plancha")}),
        "/v1/mcp_servers": lambda: {
            "data": [*models.mcp.servers.permitted()] if models.mcp else []
        },
        "/load": lambda: {"server_load": models.admitted},
        "/openapi.json": cache(
            lambda: _describe(posts, ["/v1/models", *gets, *descriptions, "/health", "/metrics"])
        ),
    }

    async def get(read: Callable[[], Json], request: Request) -> Response:
        return json_response(read())

    async def describe(read: Callable[[Service], Json], request: Request) -> Response:
        slot, _ = await models.find(request.query_params.get("model"), "")
        async with models.use(slot) as service:
            return json_response(read(service))

    for path, read in gets.items():
        app.add_route(path, partial(get, read), READ)
    for path, description in descriptions.items():
        app.add_route(path, partial(describe, description), READ)

    @app.api_route("/v1/models", methods=READ)
    async def model_list() -> Response:
        await models.offered()
        return json_response({"object": "list", "data": models.cards()})

    @app.api_route("/v1/models/{name:path}", methods=READ)
    async def model(name: str) -> Response:
        if not name:
            return await model_list()
        voices = (each.names[0] for each in permitted_voices(models.voices) if name in each.names)
        known = next(voices, None) or (await models.find(name, "")).name
        return json_response(next(card for card in models.cards() if card["id"] == known))

    @app.api_route("/health", methods=READ)
    @app.api_route("/ping", methods=[*READ, "POST"])
    async def health() -> Response:
        if trouble := models.trouble:
            raise UnavailableError(trouble)
        return Response()

    @app.api_route("/health_generate", methods=READ)
    async def health_generate() -> Response:
        try:
            async with asyncio.timeout(_GENERATION_PROBE_SECONDS):
                await health()
                for slot in models.residency.loaded[:]:
                    if slot.service and not slot.is_leaving:
                        async with models.use(slot, is_live=False) as service:
                            await _probe(service)
        except (PlanchaError, TimeoutError) as error:
            return json_response({"status": "not_ready", "reason": str(error) or "timed out"}, 503)
        return Response()

    registry = prometheus.CollectorRegistry()
    registry.register(models)
    registry.register(models.reporter)

    @app.api_route("/metrics", methods=READ)
    async def metrics() -> Response:
        return Response(
            prometheus.generate_latest(registry), media_type="text/plain; version=0.0.4"
        )

    @app.get("/v1/responses/{key}")
    async def stored_response(key: str) -> Response:
        return json_response(responses.required(models.responses).get(key)[0])

    @app.post("/v1/responses/{key}/cancel")
    async def cancel_response(key: str) -> Response:
        responses.required(models.responses).get(key)
        raise RequestError("that response has already ended", "response_id")

    fitting = asyncio.Lock()  # a fit takes a while, and would otherwise take every helper

    @app.get("/v1/kv/calibration")
    async def calibration(request: Request) -> Response:
        slot, _ = await models.find(request.query_params.get("model"), "generate")
        async with models.use(slot) as service:
            if not (statistics := service.generator.engine.statistics):
                raise NotFoundError("this server was not started with --kv-statistics")
            async with fitting:
                content = await models.aside(lambda: statistics.fit().to_bytes())
        return Response(content, media_type="application/octet-stream")

    if options.enable_dev_routes:

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            results = []
            for slot in models.residency.loaded[:]:
                async with models.use(slot) as service:
                    results.append(await service.runner.reset_prefix_cache())
            return json_response({"success": all(results)})


def _info(service: Service) -> Json:
    """TGI and TEI have the same path."""
    return tgi.info(service) | (tei.info(service) if service.generator.only_pools else {})


async def _probe(service: Service) -> None:
    runner = service.runner
    if service.generator.hearing:  # its decoder cannot run without sound, which takes seconds
        return
    with runner.room_for(1):
        probes = service.generator.prepare_pooling([PoolingInput([0])], ["lasttoken"])
        runner.metrics.requests.probes.update(probes)
        async with aclosing(runner.stream(probes)) as deltas:
            await anext(deltas)


def _describe(posts: dict[str, Route], gets: list[str]) -> Json:
    """An OpenAPI document for the requests. Replies are as the APIs' owners describe them."""
    references, components = models_json_schema(
        [(kind, "validation") for kind, *_ in posts.values()],
        ref_template="#/components/schemas/{model}",
    )
    replies = {"responses": {"default": {"description": "The reply, or an error."}}}
    paths: Json = {path: {"get": replies} for path in gets}
    for path, (kind, *_) in posts.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, **replies}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Plancha", "version": metadata.version("plancha")},
        "paths": paths,
        "components": {"schemas": components["$defs"]},
    }
