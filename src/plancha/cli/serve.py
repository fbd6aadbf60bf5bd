"""`plancha serve`."""

import gc
import logging
import sys
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click

from plancha.cli import listening
from plancha.cli.offering import model_arguments, open_models, server_config, use_download_dir
from plancha.cli.options import serve_flags
from plancha.cli.other_servers import CompatibleCommand
from plancha.errors import PlanchaError
from plancha.files import user_path
from plancha.server import logs
from plancha.server.certificate import Certificate
from plancha.server.config import ServerConfig
from plancha.server.hangups import Hangups

if TYPE_CHECKING:
    from plancha.server.handover import Handover
    from plancha.server.models import Models

logger = logging.getLogger(__name__)

# Once requests have ended, this is for their last bytes to leave.
_FLUSH_SECONDS = 2


@click.command(
    cls=CompatibleCommand,
    epilog="--config FILE reads flags from YAML. "
    "Many flags of vLLM, SGLang, TGI and llama-server are understood too.",
)
@model_arguments
@serve_flags
def serve(models: tuple[str, ...], entries: tuple[str, ...], **options: Any) -> None:
    """Serve MODELS (Hub ids, folders or GGUF files) over the OpenAI API and others.

    With none, it offers all that are on disk, and loads each when it is asked for.
    """
    settings = server_config("", options)
    use_download_dir(options["download_dir"])
    if settings.log_format == "json":
        logs.use_json()
    hangups = Hangups()
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise PlanchaError("--ssl-keyfile needs --ssl-certfile")
    chain = settings.ssl_certfile
    certificate = Certificate(chain, settings.ssl_keyfile) if chain else None
    grpc_port = _grpc_port(settings, len(models) + len(entries))
    # Start-up makes only objects that stay, so collecting garbage would just delay it.
    gc.disable()
    activated, handover = listening.from_systemd(), _handover(settings, options, grpc_port)
    inherited = handover.inherited if handover else []
    if inherited and not activated:
        listening.check_inherited(inherited, settings)
    listeners = (
        activated or inherited or ([] if settings.grpc else [listening.own_socket(settings)])
    )
    facts = {
        "is_local": all(map(listening.is_loopback, listeners)),
        "is_successor": bool(inherited),
    }
    served = open_models(models, entries, options | facts)

    import uvicorn

    from plancha.server.app import create_app
    from plancha.server.connection import BoundedConnection
    from plancha.server.process import DrainingServer

    companion = None if grpc_port is None else _grpc(served, grpc_port, certificate)
    config = uvicorn.Config(
        create_app(served, companion),
        http=BoundedConnection,
        lifespan="on",
        log_config=None if settings.log_format == "json" else uvicorn.config.LOGGING_CONFIG,
        log_level=settings.uvicorn_log_level,
        access_log=False,
        ssl_certfile=chain and user_path(chain),
        ssl_keyfile=settings.ssl_keyfile and user_path(settings.ssl_keyfile),
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    config.load()
    gc.freeze()
    gc.enable()
    # A helper thread would otherwise keep the engine waiting for the GIL for 5 ms at a time.
    sys.setswitchinterval(0.001)
    sources = [slot.offer.options.source for slot in served.slots]
    names = ", ".join(sources + [each.source for each in served.voices]) or "the models on disk"
    for listener in listeners:
        listener.listen(config.backlog)
        address = listening.address_of(listener, "https" if certificate else "http")
        logger.info("Serving %s at %s", names, address)
    DrainingServer(
        config, served, hangups, certificate, handover, is_activated=bool(activated)
    ).run(listeners)


def _grpc_port(settings: ServerConfig, model_count: int) -> int | None:
    port = settings.port if settings.grpc and settings.grpc_port is None else settings.grpc_port
    if port is not None:
        if model_count != 1:
            raise PlanchaError("gRPC's requests name no model, so it serves exactly one")
        if settings.grpc and settings.uds:
            raise PlanchaError("--uds is for HTTP; --grpc-port serves gRPC beside it")
        if not find_spec("smg_grpc_proto"):
            raise PlanchaError("gRPC needs an extra: pip install 'plancha[grpc]'")
        listening.bind(settings.host, port).close()
    return port


def _handover(
    settings: ServerConfig, options: dict[str, Any], grpc_port: int | None
) -> "Handover | None":
    if not settings.handover_socket:
        return None
    if grpc_port is not None or options["kv_peer_address"] or options["kv_events_config"]:
        raise PlanchaError("--handover-socket cannot pass on the ports of gRPC, peers or KV events")

    from plancha.server.handover import Handover

    return Handover(user_path(settings.handover_socket))


def _grpc(
    models: "Models", port: int, certificate: Certificate | None
) -> AbstractAsyncContextManager[None]:
    from plancha.server.grpc_server import serve_grpc

    if models.voices:
        raise PlanchaError("gRPC cannot serve a voice")
    host = models.options.host
    address = f"[{host}]" if ":" in host else host

    def announce(bound: int) -> None:
        logger.info(
            "Serving %s at grpc://%s:%d", models.slots[0].offer.options.source, address, bound
        )

    return serve_grpc(models, f"{address}:{port}", certificate, announce)
