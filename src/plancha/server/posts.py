"""Which protocol answers which POST, and taking a request from its body to its response."""

from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from plancha.errors import RequestError, brief
from plancha.server.bodies import Bodies, parse_json
from plancha.server.errors import Json
from plancha.server.mcp.host import McpHost
from plancha.server.mcp.routing import tool_loop
from plancha.server.models import Found, Models
from plancha.server.protocols import (
    anthropic,
    cohere,
    embeddings,
    responses,
    scores,
    tei,
    tgi,
    tokens,
)
from plancha.server.protocols.chat import ChatReply
from plancha.server.protocols.completions import CompletionReply
from plancha.server.protocols.ollama import reply as ollama
from plancha.server.protocols.ollama import request as ollama_request
from plancha.server.protocols.pooling import InputBody
from plancha.server.protocols.reply import Reply
from plancha.server.protocols.schemas import Body, ChatBody, CompletionBody
from plancha.server.request_record import current
from plancha.server.service import Service
from plancha.server.wire import Answer, json_response, while_connected
from plancha.text.generator import Generator


class Route(NamedTuple):
    body: type[Body]
    # It runs on a helper thread, and returns a reply to generate, text, or JSON.
    handler: Callable[[Service, Any], Reply | str | Json]
    task: str = "generate"  # which chooses the model, if the request names none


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


_RERANK = Route(scores.RerankBody, scores.RerankReply, "score")
_SCORE = Route(scores.ScoreBody, scores.ScoreReply, "score")
_TEI_RERANK = Route(tei.RerankBody, tei.RerankReply, "score")
ROUTES = {
    "/v1/chat/completions": Route(ChatBody, ChatReply),
    "/v1/completions": Route(CompletionBody, CompletionReply),
    "/v1/embeddings": Route(embeddings.EmbeddingBody, embeddings.EmbeddingReply, "embed"),
    "/v1/responses": Route(responses.ResponsesBody, responses.ResponsesReply),
    "/v1/responses/input_tokens": Route(responses.ResponsesBody, responses.count_tokens),
    "/v1/messages": Route(anthropic.MessagesBody, anthropic.MessagesReply),
    "/v1/messages/count_tokens": Route(anthropic.CountBody, anthropic.count_tokens),
    "/tokenize": Route(tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": Route(tokens.DetokenizeBody, tokens.detokenize),
    "/": Route(tgi.GenerateBody, tgi.GenerateReply),
    "/generate": Route(tgi.GenerateBody, partial(tgi.GenerateReply, stream=False)),
    "/generate_stream": Route(tgi.GenerateBody, partial(tgi.GenerateReply, stream=True)),
    "/pooling": Route(embeddings.PoolingRouteBody, embeddings.PoolingRouteReply, "pool"),
    "/classify": Route(InputBody, embeddings.ClassifyReply, "classify"),
    **dict.fromkeys(("/score", "/v1/score"), _SCORE),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _RERANK),
    "/v2/embed": Route(cohere.EmbedBody, cohere.EmbedReply, "embed"),
    "/embed": Route(tei.InputsBody, tei.EmbedReply, "embed"),
    "/predict": Route(tei.InputsBody, tei.PredictReply, "classify"),
    "/api/chat": Route(ollama_request.ChatBody, ollama.ChatReply),
    "/api/generate": Route(ollama_request.GenerateBody, ollama.GenerateReply),
    "/api/embed": Route(ollama.EmbedBody, ollama.EmbedReply, "embed"),
    "/api/embeddings": Route(ollama.EmbeddingsBody, ollama.EmbeddingsReply, "embed"),
}
ADAPTER_ROUTES = {
    "/v1/load_lora_adapter": Route(LoadBody, _load_adapter),
    "/v1/unload_lora_adapter": Route(UnloadBody, _unload_adapter),
}
# SageMaker sends everything to one path, so the body's own field says what it is.
_INVOCATIONS = {
    "messages": "/v1/chat/completions",
    "input": "/v1/embeddings",
    "query": "/rerank",
    "inputs": "/",
}
# Routers set these fields of a body by headers.
_HEADERS = {
    "x-request-id": "request_id",
    "x-vllm-priority": "priority",
    "x-amzn-sagemaker-adapter-identifier": "model",
}
# To Ollama, a request with nothing in this field only loads or unloads its model.
_OLLAMA_FIELDS: dict[str, tuple[str, Json]] = {
    "/api/chat": ("messages", {"message": {"role": "assistant", "content": ""}}),
    "/api/generate": ("prompt", {"response": ""}),
    "/api/embed": ("input", {"embeddings": []}),
    "/api/embeddings": ("prompt", {"embedding": []}),
}
# A body this small is parsed sooner than a helper thread could be woken.
_SMALL_BYTES = 16 << 10


async def find_model(models: Models, path: str, values: Json) -> Found:
    """It also gives the body's `model` the name that its server knows."""
    asked = values.get("model")
    match values:
        case {"parameters": {"adapter_id": str(adapter)}} if "inputs" in values:
            asked = adapter
        case {"lora_name": str(name)} if path in ADAPTER_ROUTES:
            owners = [slot.offer.name for slot in models.slots if name in slot.offer.names]
            asked = asked or next(iter(owners), None)
            if owners and (await models.find(asked, "generate")).slot.offer.name != owners[0]:
                raise RequestError(f"the name {brief(name)} is already in use", "lora_name")
    found = await models.find(asked, _route(path, values).task)
    values["model"] = current().model = found.name
    return found


def prepare(
    service: Service, path: str, values: Json, mcp: McpHost | None = None
) -> Reply | Response:
    if mcp and (loop := tool_loop(mcp, service, path, values)):
        return loop
    route = _route(path, values, service.generator)
    result = route.handler(service, route.body.parse(values))
    if isinstance(result, Reply):
        return result
    return PlainTextResponse(result) if isinstance(result, str) else json_response(result)


def _route(path: str, values: Json, generator: Generator | None = None) -> Route:
    """Some paths stand for several, which the body and the model tell apart."""
    pooler = generator.pooler if generator and generator.only_pools else None
    if path == "/invocations":
        path = next((to for key, to in _INVOCATIONS.items() if key in values), "/v1/completions")
        if pooler and path.startswith("/v1/"):
            path = "/classify" if pooler.labels else "/v1/embeddings"
    if path in ("/", "/rerank") and "query" in values and "texts" in values:
        return _TEI_RERANK
    if path == "/" and pooler:  # TEI's root does what its model is for
        path = "/predict" if pooler.labels else "/embed"
    return ROUTES.get(path) or ADAPTER_ROUTES[path]


class Post:
    """An ASGI endpoint, so that it holds its model until the response has been sent."""

    def __init__(self, models: Models, bodies: Bodies, path: str) -> None:
        self._models, self._bodies, self._path = models, bodies, path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        async with AsyncExitStack() as held:
            async with self._bodies.read(request) as content:
                response = await while_connected(
                    receive, self._respond(content, request.headers, held)
                )
            await response(scope, receive, send)

    async def _respond(
        self, content: bytearray, headers: Mapping[str, str], held: AsyncExitStack
    ) -> Response:
        models, path = self._models, self._path
        is_small = len(content) <= _SMALL_BYTES
        values = parse_json(content) if is_small else await models.aside(parse_json, content)
        values |= {field: headers[name] for name, field in _HEADERS.items() if headers.get(name)}
        slot, name = await find_model(models, path, values)
        held.enter_context(current().account.request())
        if path in _OLLAMA_FIELDS:
            models.keep(slot, ollama_request.KeepAlive.model_validate(values).keep_alive)
            if not values.get(_OLLAMA_FIELDS[path][0]):
                return await self._load_or_unload(Found(slot, name))
        service = await held.enter_async_context(models.use(slot))
        # Held while it is prepared, so that a flood cannot pile up before the queue.
        with service.runner.room_for(1):
            result = await models.aside(prepare, service, path, values, models.mcp)
        return Answer(result) if isinstance(result, Reply) else result

    async def _load_or_unload(self, found: Found) -> Response:
        slot, name = found
        if slot.keep_alive or slot.service:
            async with self._models.use(slot):
                pass
        reason = "load" if slot.keep_alive else "unload"
        fields = {
            "model": name,
            "created_at": ollama.timestamp(),
            "done": True,
            "done_reason": reason,
        }
        return json_response(fields | _OLLAMA_FIELDS[self._path][1])
