"""`plancha serve`."""

import gc
import logging
import sys
from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.listening import bind, check_certificate
from plancha.cli.offering import model_arguments, open_models, server_config
from plancha.cli.options import serve_flags
from plancha.cli.other_servers import CompatibleCommand
from plancha.errors import PlanchaError

if TYPE_CHECKING:
    from plancha.server.service import Service

logger = logging.getLogger(__name__)

# Once requests have ended, this is for their last bytes to leave.
_FLUSH_SECONDS = 2


@click.command(
    cls=CompatibleCommand,
    epilog="--config FILE reads flags from YAML. "
    "Many flags of vLLM, SGLang and TGI are understood too.",
)
@model_arguments
@serve_flags
def serve(models: tuple[str, ...], entries: tuple[str, ...], **options: Any) -> None:
    """Serve MODELS (Hub ids, folders or GGUF files) over the OpenAI API and others.

    With none, it offers all that are on disk, and loads each when it is asked for.
    """
    settings = server_config("", options)
    host, certificate, key = settings.host, settings.ssl_certfile, settings.ssl_keyfile
    check_certificate(certificate, key)
    grpc_port = settings.grpc_port
    if settings.grpc and grpc_port is None:
        grpc_port = settings.port
    if grpc_port is not None:
        if len(models) + len(entries) != 1:
            raise PlanchaError("gRPC's requests name no model, so it serves exactly one")
        if not find_spec("smg_grpc_proto"):
            raise PlanchaError("gRPC needs an extra: pip install 'plancha[grpc]'")
        bind(host, grpc_port).close()
    listeners = [] if settings.grpc else [bind(host, settings.port)]
    is_local = all(ip_address(each.getsockname()[0]).is_loopback for each in listeners)

    # Start-up makes only objects that stay, so collecting garbage would just delay it.
    gc.disable()
    served = open_models(models, entries, options | {"is_local": is_local})

    import uvicorn

    from plancha.server.app import create_app
    from plancha.server.connection import BoundedConnection
    from plancha.server.process import DrainingServer

    address = f"[{host}]" if ":" in host else host
    companion = None
    if grpc_port is not None:
        companion = _grpc(served.services[0], address, grpc_port, certificate, key)
    config = uvicorn.Config(
        create_app(served, companion),
        http=BoundedConnection,
        lifespan="on",
        log_level=settings.uvicorn_log_level,
        access_log=settings.enable_log_requests,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    logging.getLogger("uvicorn.access").setLevel(logging.INFO)
    config.load()
    gc.freeze()
    gc.enable()
    # A helper thread would otherwise keep the engine waiting for the GIL for 5 ms at a time.
    sys.setswitchinterval(0.001)
    names = ", ".join(slot.offer.options.source for slot in served.slots) or "the models on disk"
    for listener in listeners:
        listener.listen(config.backlog)
        scheme = "https" if certificate else "http"
        logger.info("Serving %s at %s://%s:%d", names, scheme, address, listener.getsockname()[1])
    DrainingServer(config, served, settings.shutdown_timeout).run(listeners)


def _grpc(
    service: "Service", address: str, port: int, certificate: str | None, key: str | None
) -> AbstractAsyncContextManager[None]:
    from plancha.server.grpc_server import serve_grpc

    def announce(bound: int) -> None:
        logger.info("Serving %s at grpc://%s:%d", service.options.source, address, bound)

    tls = (
        (Path(key or certificate).read_bytes(), Path(certificate).read_bytes())
        if certificate
        else None
    )
    return serve_grpc(service, f"{address}:{port}", tls, announce)
