"""`plancha serve`."""

import gc
import logging
import sys
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import fields, replace
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.listening import bind, check_certificate
from plancha.cli.loading import load_generator
from plancha.cli.options import serve_flags
from plancha.cli.other_servers import CompatibleCommand
from plancha.errors import PlanchaError, brief, first_line
from plancha.files import user_path
from plancha.server.config import ServerConfig

if TYPE_CHECKING:
    from plancha.server.service import Service
    from plancha.text.generator import Generator

logger = logging.getLogger(__name__)

# Once requests have ended, this is for their last bytes to leave.
_FLUSH_SECONDS = 2


@click.command(
    cls=CompatibleCommand,
    epilog="--config FILE reads flags from YAML. "
    "Many flags of vLLM, SGLang and TGI are understood too.",
)
@click.argument("model")
@serve_flags
def serve(model: str, **options: Any) -> None:
    """Serve MODEL (a Hub id, a folder or a GGUF file) over the OpenAI API and others."""
    own = {each.name: options.pop(each.name) for each in fields(ServerConfig) if each.metadata}
    settings = ServerConfig(source=model, **own)
    host, certificate, key = settings.host, settings.ssl_certfile, settings.ssl_keyfile
    check_certificate(certificate, key)
    grpc_port = settings.grpc_port
    if settings.grpc and grpc_port is None:
        grpc_port = settings.port
    if grpc_port is not None:
        if not find_spec("smg_grpc_proto"):
            raise PlanchaError("gRPC needs an extra: pip install 'plancha[grpc]'")
        bind(host, grpc_port).close()
    listeners = [] if settings.grpc else [bind(host, settings.port)]
    is_local = all(ip_address(each.getsockname()[0]).is_loopback for each in listeners)
    settings = replace(settings, is_local=is_local)

    # Start-up makes only objects that stay, so collecting garbage would just delay it.
    gc.disable()
    generator = load_generator(model, **options)
    generator.use_template(None, settings.tool_call_parser, settings.reasoning_parser)
    _set_defaults(generator, settings.generation_config, settings.override_generation_config)

    import uvicorn

    from plancha.server.app import create_app
    from plancha.server.connection import BoundedConnection
    from plancha.server.process import DrainingServer
    from plancha.server.service import Service

    service, address = Service(generator, settings), f"[{host}]" if ":" in host else host
    companion = None
    if grpc_port is not None:
        companion = _grpc(service, address, grpc_port, certificate, key)
    config = uvicorn.Config(
        create_app(service, companion),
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
    for listener in listeners:
        listener.listen(config.backlog)
        scheme = "https" if certificate else "http"
        logger.info("Serving %s at %s://%s:%d", model, scheme, address, listener.getsockname()[1])
    DrainingServer(config, service.runner, settings.shutdown_timeout).run(listeners)


def _set_defaults(generator: "Generator", source: str, overrides: Mapping[str, Any]) -> None:
    from plancha.text.generator import MODEL_DEFAULTS
    from plancha.weights.settings import Settings, parse_settings

    if source not in ("auto", "model"):
        generator.defaults.clear()
    if source not in ("auto", "model", "vllm", "openai"):
        path = user_path(source) / "generation_config.json"
        try:
            generator.override_defaults(parse_settings(str(path), path.read_bytes()))
        except OSError as error:
            raise PlanchaError(f"cannot use --generation-config: {first_line(error)}") from error
    if unknown := overrides.keys() - {*MODEL_DEFAULTS, "max_new_tokens"}:
        known = ", ".join(MODEL_DEFAULTS)
        raise PlanchaError(f"{brief(min(unknown))} has no default; {known} and max_new_tokens do")
    generator.override_defaults(Settings("--override-generation-config", overrides))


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
