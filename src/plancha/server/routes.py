"""Which protocol answers which path, and the routes for probes and operators."""

import asyncio
import base64
import hashlib
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing
from functools import cache, partial
from importlib import metadata, resources
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic.json_schema import models_json_schema

from plancha.errors import PlanchaError, RequestError
from plancha.server.bodies import Bodies, parse_json
from plancha.server.errors import Json, NotFoundError, UnavailableError
from plancha.server.protocols import anthropic, responses, tgi, tokens
from plancha.server.protocols.chat import ChatReply
from plancha.server.protocols.completions import CompletionReply
from plancha.server.protocols.embeddings import EmbeddingBody, EmbeddingReply
from plancha.server.protocols.reply import Reply
from plancha.server.protocols.schemas import Body, ChatBody, CompletionBody
from plancha.server.service import Service
from plancha.server.wire import Answer, json_response, while_connected

# It runs on a helper thread, and returns a reply to generate, text, or JSON.
Handler = Callable[[Service, Any], Reply | str | Json]
Posts = dict[str, tuple[type[Body], Handler]]

_GENERATION_PROBE_SECONDS = 20


class UnloadBody(Body):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False


def _load_adapter(service: Service, body: LoadBody) -> str:
    service.load_adapter(body.lora_name, body.lora_path, replace=body.load_inplace)
    return f"Success: LoRA adapter {body.lora_name!r} added."


def _unload_adapter(service: Service, body: UnloadBody) -> str:
    service.unload_adapter(body.lora_name)
    return f"Success: LoRA adapter {body.lora_name!r} removed."


_POSTS: Posts = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/embeddings": (EmbeddingBody, EmbeddingReply),
    "/v1/responses": (responses.ResponsesBody, responses.ResponsesReply),
    "/v1/responses/input_tokens": (responses.ResponsesBody, responses.count_tokens),
    "/v1/messages": (anthropic.MessagesBody, anthropic.MessagesReply),
    "/v1/messages/count_tokens": (anthropic.CountBody, anthropic.count_tokens),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
    "/": (tgi.GenerateBody, tgi.GenerateReply),
    "/generate": (tgi.GenerateBody, partial(tgi.GenerateReply, stream=False)),
    "/generate_stream": (tgi.GenerateBody, partial(tgi.GenerateReply, stream=True)),
}
_ADAPTER_POSTS: Posts = {
    "/v1/load_lora_adapter": (LoadBody, _load_adapter),
    "/v1/unload_lora_adapter": (UnloadBody, _unload_adapter),
}
# SageMaker sends everything to one path, so the body's own field says what it is.
_INVOCATIONS = {"messages": "/v1/chat/completions", "input": "/v1/embeddings", "inputs": "/"}
# Routers set these fields of a body by headers.
_HEADERS = {
    "x-request-id": "request_id",
    "x-vllm-priority": "priority",
    "x-amzn-sagemaker-adapter-identifier": "model",
}
_READ = ["GET", "HEAD"]


def add_routes(app: FastAPI, service: Service) -> None:
    runner, options, bodies = service.runner, service.options, Bodies()
    posts = _POSTS | (_ADAPTER_POSTS if options.allow_runtime_lora_updating else {})

    def handle(path: str, content: bytearray, headers: Mapping[str, str]) -> Response:
        values = parse_json(content)
        if path == "/invocations" and service.generator.only_pools:
            path = "/v1/embeddings"
        elif path == "/invocations":
            path = next(
                (to for key, to in _INVOCATIONS.items() if key in values), "/v1/completions"
            )
        kind, handler = posts[path]
        values |= {field: headers[name] for name, field in _HEADERS.items() if headers.get(name)}
        body = kind.parse(values)
        result = handler(service, body)
        if isinstance(result, Reply):
            return Answer(result)
        return PlainTextResponse(result) if isinstance(result, str) else json_response(result)

    async def post(path: str, request: Request) -> Response:
        async with bodies.read(request) as content:
            # Held while it is prepared, so that a flood cannot pile up before the queue.
            with runner.room_for(1):
                preparing = service.aside(handle, path, content, request.headers)
                return await while_connected(request.receive, preparing)

    for path in [*posts, "/invocations"]:
        app.add_route(path, partial(post, path), ["POST"])

    gets: dict[str, Callable[[], Json]] = {
        "/v1/models": lambda: {"object": "list", "data": service.model_cards()},
        "/version": cache(lambda: {"version": metadata.version("plancha")}),
        "/load": lambda: {"server_load": runner.admitted},
        "/info": cache(lambda: tgi.info(service)),
        "/openapi.json": cache(lambda: _describe(posts, [*gets, "/health", "/metrics"])),
    }
    if options.enable_tokenizer_info_endpoint:
        gets["/tokenizer_info"] = lambda: tokens.tokenizer_info(service)

    async def get(read: Callable[[], Json], request: Request) -> Response:
        return json_response(read())

    for path, read in gets.items():
        app.add_route(path, partial(get, read), _READ)

    @app.api_route("/v1/models/{name:path}", methods=_READ)
    async def model(name: str) -> Response:
        return json_response(service.model_card(name) if name else gets["/v1/models"]())

    @app.api_route("/health", methods=_READ)
    @app.api_route("/ping", methods=[*_READ, "POST"])
    async def health() -> Response:
        if trouble := runner.trouble:
            raise UnavailableError(trouble)
        return Response()

    @app.api_route("/health_generate", methods=_READ)
    async def health_generate() -> Response:
        try:
            async with asyncio.timeout(_GENERATION_PROBE_SECONDS):
                with runner.room_for(1):
                    probe = service.generator.prepare_pooling([0], mean=False)
                    runner.metrics.requests.probes.add(probe)
                    async with aclosing(runner.stream([probe])) as deltas:
                        await anext(deltas)
        except (PlanchaError, TimeoutError) as error:
            return json_response({"status": "not_ready", "reason": str(error) or "timed out"}, 503)
        return Response()

    @app.api_route("/metrics", methods=_READ)
    async def metrics() -> Response:
        return Response(runner.metrics.render(), media_type="text/plain; version=0.0.4")

    @app.api_route("/", methods=_READ)
    async def page() -> Response:
        html, policy = _page()
        return HTMLResponse(html, headers={"content-security-policy": policy})

    @app.get("/v1/responses/{key}")
    async def stored_response(key: str) -> Response:
        return json_response(responses.store_of(service).get(key)[0])

    @app.post("/v1/responses/{key}/cancel")
    async def cancel_response(key: str) -> Response:
        responses.store_of(service).get(key)
        raise RequestError("that response has already ended", "response_id")

    fitting = asyncio.Lock()  # a fit takes a while, and would otherwise take every helper

    @app.get("/v1/kv/calibration")
    async def calibration() -> Response:
        if not (statistics := service.generator.engine.statistics):
            raise NotFoundError("this server was not started with --kv-statistics")
        async with fitting:
            content = await service.aside(lambda: statistics.fit().to_bytes())
        return Response(content, media_type="application/octet-stream")

    if options.enable_dev_routes:

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            return json_response({"success": await runner.reset_prefix_cache()})


@cache
def _page() -> tuple[str, str]:
    """The page, and a policy that lets it run its own script and style and load nothing."""
    html = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy


def _describe(posts: Posts, gets: list[str]) -> Json:
    """An OpenAPI document for the requests. Replies are as the APIs' owners describe them."""
    references, components = models_json_schema(
        [(kind, "validation") for kind, _ in posts.values()],
        ref_template="#/components/schemas/{model}",
    )
    replies = {"responses": {"default": {"description": "The reply, or an error."}}}
    paths: Json = {path: {"get": replies} for path in gets}
    for path, (kind, _) in posts.items():
        content = {"application/json": {"schema": references[kind, "validation"]}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, **replies}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Plancha", "version": metadata.version("plancha")},
        "paths": paths,
        "components": {"schemas": components["$defs"]},
    }
