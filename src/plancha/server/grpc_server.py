"""vLLM's gRPC service, and the standard health service."""

import asyncio
import hashlib
import io
import json
import time
import zipfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as messages
from starlette.exceptions import HTTPException

from plancha.errors import PlanchaError
from plancha.server.accounts import Account
from plancha.server.bodies import MAX_BODY_BYTES
from plancha.server.certificate import Certificate
from plancha.server.errors import openai_error
from plancha.server.models import Models
from plancha.server.protocols.embeddings import EmbeddingBody, EmbeddingReply
from plancha.server.protocols.grpc_messages import GrpcReply
from plancha.server.request_record import RequestRecord

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE = "vllm.grpc.engine.VllmEngine"
_HEALTH = "grpc.health.v1.Health"
_HEALTH_SECONDS = 0.1
_TOKENIZER_CHUNK_BYTES = 1 << 20
_STATUSES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


@asynccontextmanager
async def serve_grpc(
    models: Models,
    address: str,
    certificate: Certificate | None,
    on_listening: Callable[[int], None],
) -> AsyncIterator[None]:
    [service] = models.services
    server = grpc.aio.server(
        interceptors=[_RequireKey(models)],
        options=[("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)],
    )
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(_Engine(models), server)
    health_pb2_grpc.add_HealthServicer_to_server(checks := health.aio.HealthServicer(), server)
    reflection.enable_server_reflection([SERVICE, _HEALTH, reflection.SERVICE_NAME], server)
    if certificate:

        def latest() -> grpc.ServerCertificateConfiguration:
            return grpc.ssl_server_certificate_configuration([certificate.key_and_chain])

        port = server.add_secure_port(
            address, grpc.dynamic_ssl_server_credentials(latest(), latest)
        )
    else:
        port = server.add_insecure_port(address)

    async def report_health() -> None:
        statuses, reported = health_pb2.HealthCheckResponse, None
        while True:
            status = statuses.NOT_SERVING if service.runner.trouble else statuses.SERVING
            if status != reported:
                for name in ("", SERVICE):
                    await checks.set(name, reported := status)
            await asyncio.sleep(_HEALTH_SECONDS)

    reporting = asyncio.create_task(report_health())
    await server.start()
    on_listening(port)
    try:
        yield
    finally:
        reporting.cancel()
        await server.stop(1)


class _RequireKey(grpc.aio.ServerInterceptor):
    def __init__(self, models: Models) -> None:
        self._models = models

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method, headers = (
            handler_call_details.method,
            dict(handler_call_details.invocation_metadata),
        )
        if method.startswith((f"/{_HEALTH}/", f"/{SERVICE}/HealthCheck")):
            return await continuation(handler_call_details)
        record = RequestRecord("GRPC", method, headers)
        try:
            record.account = self._models.accounts.identify(headers)
            if not record.account.may_use(self._models.slots[0].offer.options.names):
                raise HTTPException(403, "this key may not use the model")
            if method.endswith("/FlushCache"):
                record.account.check_admin()
        except HTTPException as error:
            record.fail(refusal := error)
            self._models.reporter.report(record)
        else:
            return await continuation(handler_call_details)

        async def refuse(requests: object, context: Context) -> None:
            await _abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)


async def _abort(context: Context, error: Exception) -> None:
    code, body = openai_error(error)
    await context.abort(_STATUSES.get(code, grpc.StatusCode.INTERNAL), body["error"]["message"])


def _headers(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())


class _Engine(vllm_engine_pb2_grpc.VllmEngineServicer):  # type: ignore[misc]
    """The base class answers the methods that are not here with UNIMPLEMENTED."""

    def __init__(self, models: Models) -> None:
        self._models, [self._service] = models, models.services
        self._runner = self._service.runner
        self._running: dict[GrpcReply, tuple[Account, str]] = {}
        self._last_request = 0.0

    @asynccontextmanager
    async def _recorded(
        self, method: str, request: Any, context: Context
    ) -> AsyncIterator[Account]:
        record = RequestRecord("GRPC", f"/{SERVICE}/{method}", _headers(context)).begin()
        record.id, record.model = request.request_id or record.id, self._service.offer.name
        try:
            record.account = self._models.accounts.identify(record.headers)
            with record.account.request():
                yield record.account
            record.status, record.is_complete = 200, True
        except (PlanchaError, ValueError, HTTPException) as error:
            record.fail(error)
            await _abort(context, error)
        finally:
            self._models.reporter.report(record)

    async def Generate(self, request: Any, context: Context) -> AsyncIterator[Any]:
        self._last_request = time.time()
        async with self._recorded("Generate", request, context) as account:
            with self._runner.room_for(1):
                reply = await self._service.aside(GrpcReply, self._service, request)
            self._running[reply] = account, request.request_id
            try:
                with self._runner.admit(reply.choices, len(reply.choices)):
                    async with aclosing(self._runner.stream(reply.choices)) as deltas:
                        async for delta in deltas:
                            for message in reply.messages(delta):
                                yield message
            finally:
                del self._running[reply]

    async def Embed(self, request: Any, context: Context) -> Any:
        async with self._recorded("Embed", request, context):
            with self._runner.room_for(1):
                body = EmbeddingBody.parse({"input": list(request.tokenized.input_ids)})
                reply = await self._service.aside(EmbeddingReply, self._service, body)
            with self._runner.admit(reply.choices, 1):
                async with aclosing(reply.deltas()) as deltas:
                    await anext(deltas)
        vector = reply.job.result(reply.choices[0]).tolist()
        return messages.EmbedResponse(
            embedding=vector, embedding_dim=len(vector), prompt_tokens=len(body.input)
        )

    async def Abort(self, request: Any, context: Context) -> Any:
        account = self._models.accounts.identify(_headers(context))
        wanted = {(account, name) for name in request.request_ids}
        for reply, name in self._running.items():
            if name in wanted:
                self._runner.abort(reply.choices)
        return messages.AbortResponse()

    async def HealthCheck(self, request: Any, context: Context) -> Any:
        trouble = self._runner.trouble
        return messages.HealthCheckResponse(healthy=not trouble, message=trouble or "healthy")

    async def FlushCache(self, request: Any, context: Context) -> Any:
        success = await self._runner.reset_prefix_cache()
        return common_pb2.FlushCacheResponse(
            success=success, message="" if success else "requests are running"
        )

    async def GetModelInfo(self, request: Any, context: Context) -> Any:
        generator, options = self._service.generator, self._service.options
        engine, special = generator.engine, generator.vocabulary.special_tokens
        ids = {
            f"{role}_token_id": generator.tokenizer.token_id(special.get(f"{role}_token", ""))
            for role in ("bos", "pad")
        }
        architectures = generator.config.get("architectures")
        return messages.GetModelInfoResponse(
            model_path=options.source,
            tokenizer_path=options.source,
            served_model_name=options.names[0],
            is_generation=not generator.only_pools,
            max_context_length=engine.max_model_len,
            max_req_input_len=engine.max_model_len - 1,
            vocab_size=engine.vocab_size,
            model_type=generator.config.get("model_type"),
            architectures=map(str, architectures) if isinstance(architectures, list) else None,
            eos_token_ids=sorted(engine.inputs.end_tokens),
            default_sampling_params_json=json.dumps(generator.defaults),
            **{name: -1 if token is None else token for name, token in ids.items()},
        )

    async def GetServerInfo(self, request: Any, context: Context) -> Any:
        scheduler = self._service.generator.engine.scheduler
        return messages.GetServerInfoResponse(
            active_requests=self._runner.unfinished,
            last_receive_timestamp=self._last_request,
            uptime_seconds=time.time() - self._service.offer.created,
            server_type="vllm-grpc",  # the protocol, by which gateways choose their client
            data_parallel_size=1,
            kv_cache_dtype=self._service.generator.engine.cache.config.kv_cache_dtype,
            block_size=self._service.generator.engine.cache.pool.page_tokens,
            max_num_seqs=scheduler.max_sequences,
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, request: Any, context: Context) -> Any:
        scheduler = self._service.generator.engine.scheduler
        pool, running = scheduler.cache.pool, len(scheduler.running)
        total = max(running, self._runner.unfinished)
        load = messages.SchedulerLoad(
            num_running_reqs=running,
            num_waiting_reqs=total - running,
            num_total_reqs=total,
            num_used_tokens=scheduler.cache.tokens_in(pool.pages - pool.available),
            max_total_num_tokens=min(scheduler.cache.tokens_in(pool.pages), 2**31 - 1),
            token_usage=pool.usage,
            max_running_requests=scheduler.max_sequences,
        )
        return messages.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=metadata.version("plancha"),
            dp_rank_count=1,
            loads=[load],
        )

    async def GetTokenizer(self, request: Any, context: Context) -> AsyncIterator[Any]:
        content = await self._service.aside(self._zip_tokenizer)
        for start in range(0, len(content), _TOKENIZER_CHUNK_BYTES):
            end = start + _TOKENIZER_CHUNK_BYTES
            digest = hashlib.sha256(content).hexdigest() if end >= len(content) else ""
            yield common_pb2.GetTokenizerChunk(data=content[start:end], sha256=digest)

    def _zip_tokenizer(self) -> bytes:
        generator, buffer = self._service.generator, io.BytesIO()
        config = {**generator.vocabulary.special_tokens, "chat_template": generator.template.source}
        files = {
            "tokenizer.json": generator.tokenizer.to_json(),
            "tokenizer_config.json": json.dumps(config),
        }
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, text in files.items():
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()
