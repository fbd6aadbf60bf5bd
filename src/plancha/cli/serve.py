"""`plancha serve`."""

import gc
import logging
import sys
from contextlib import AbstractAsyncContextManager
from dataclasses import fields
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from plancha.cli.backend_options import backend_options
from plancha.cli.fleet_options import fleet_options
from plancha.cli.listening import bind, check_certificate
from plancha.cli.model_options import json_object, load_generator, model_options
from plancha.cli.other_servers import CompatibleCommand
from plancha.cli.server_options import server_options
from plancha.engine.options import EngineOptions
from plancha.errors import PlanchaError, brief, first_line
from plancha.files import user_path
from plancha.server.options import ServerOptions

if TYPE_CHECKING:
    from plancha.server.service import Service
    from plancha.text.generator import Generator

logger = logging.getLogger(__name__)

_FILE = click.Path(exists=True, dir_okay=False)
_PORT = click.IntRange(0, 65535)
_LOG_LEVELS = click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False)
# Once requests have ended, this is for their last bytes to leave.
_FLUSH_SECONDS = 2


@click.command(
    cls=CompatibleCommand,
    epilog="--config FILE reads flags from YAML. "
    "Many flags of vLLM, SGLang and TGI are understood too.",
)
@click.option("--host", default="127.0.0.1", help="0.0.0.0 serves every interface.")
@click.option("--port", default=8000, type=_PORT, help="0 picks a free one.")
@click.option("--grpc", is_flag=True, help="Serve gRPC on the port, in place of HTTP.")
@click.option("--grpc-port", type=_PORT, help="Serve gRPC on this port, beside HTTP.")
@click.option("--served-model-name", multiple=True, help="One or more names for the API.")
@click.option("--ssl-certfile", type=_FILE, help="Serve TLS with this certificate.")
@click.option("--ssl-keyfile", type=_FILE, help="Its private key, if that is in another file.")
@click.option(
    "--shutdown-timeout",
    default=25.0,
    type=click.FloatRange(0),
    help="Seconds that requests have to finish after SIGTERM.",
)
@click.option(
    "--generation-config",
    default="auto",
    metavar="auto|vllm|FOLDER",
    help="Sampling defaults: the model's, neutral ones, or a folder's.",
)
@click.option(
    "--override-generation-config",
    type=json_object,
    default={},
    metavar="JSON",
    help="Sampling defaults of your own.",
)
@click.option("--tool-call-parser", help="By default, the one that the chat template implies.")
@click.option("--reasoning-parser", help="The same, or `none` to leave reasoning in the content.")
@click.option(
    "--runner", default="auto", help="`pooling` serves only embeddings, and needs no head."
)
@click.option("--max-loras", default=EngineOptions.max_loras, help="Adapters kept in memory.")
@click.option(
    "--max-logprobs",
    default=EngineOptions.max_logprobs,
    type=click.IntRange(-1),
    help="The most alternatives that a request may ask for with each token. -1 allows all.",
)
@click.option(
    "--scheduling-policy",
    default="fcfs",
    type=click.Choice(["fcfs", "priority", "slo"]),
    help="By arrival, by each request's priority, or by lag behind the two targets.",
)
@click.option("--ttft-target", default=EngineOptions.ttft_target, help="Seconds to a first token.")
@click.option("--tbt-target", default=EngineOptions.tbt_target, help="Seconds between tokens.")
@click.option("--kv-statistics", is_flag=True, help="Gather from traffic for `kv calibrate`.")
@click.option(
    "--enable-log-requests/--no-enable-log-requests", help="Log each request's route and status."
)
@click.option("--uvicorn-log-level", default="warning", type=_LOG_LEVELS)
@server_options
@fleet_options
@backend_options
@model_options
def serve(
    model: str,
    host: str,
    port: int,
    grpc: bool,
    grpc_port: int | None,
    served_model_name: tuple[str, ...],
    ssl_certfile: str | None,
    ssl_keyfile: str | None,
    shutdown_timeout: float,
    generation_config: str,
    override_generation_config: dict[str, Any],
    tool_call_parser: str | None,
    reasoning_parser: str | None,
    enable_log_requests: bool,
    uvicorn_log_level: str,
    **options: Any,
) -> None:
    """Serve MODEL (a Hub id, a folder or a GGUF file) over the OpenAI API and others."""
    own = {
        each.name: options.pop(each.name) for each in fields(ServerOptions) if each.name in options
    }
    check_certificate(ssl_certfile, ssl_keyfile)
    grpc_port = port if grpc and grpc_port is None else grpc_port
    if grpc_port is not None:
        if not find_spec("smg_grpc_proto"):
            raise PlanchaError("gRPC needs an extra: pip install 'plancha[grpc]'")
        bind(host, grpc_port).close()
    listeners = [] if grpc else [bind(host, port)]
    is_local = all(ip_address(each.getsockname()[0]).is_loopback for each in listeners)
    names = served_model_name or [model]
    settings = ServerOptions(names=names, root=model, is_local=is_local, **own)

    # Start-up makes only objects that stay, so collecting garbage would just delay it.
    gc.disable()
    generator = load_generator(model, **options)
    generator.use_template(None, tool_call_parser, reasoning_parser)
    _set_defaults(generator, generation_config, override_generation_config)

    import uvicorn

    from plancha.server.app import create_app
    from plancha.server.connection import BoundedConnection
    from plancha.server.process import DrainingServer
    from plancha.server.service import Service

    service, address = Service(generator, settings), f"[{host}]" if ":" in host else host
    companion = None
    if grpc_port is not None:
        companion = _grpc(service, address, grpc_port, ssl_certfile, ssl_keyfile)
    config = uvicorn.Config(
        create_app(service, companion),
        http=BoundedConnection,
        lifespan="on",
        log_level=uvicorn_log_level,
        access_log=enable_log_requests,
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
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
        scheme = "https" if ssl_certfile else "http"
        logger.info("Serving %s at %s://%s:%d", model, scheme, address, listener.getsockname()[1])
    DrainingServer(config, service.runner, shutdown_timeout).run(listeners)


def _set_defaults(generator: "Generator", source: str, overrides: dict[str, Any]) -> None:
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
        logger.info("Serving %s at grpc://%s:%d", service.options.root, address, bound)

    tls = (
        (Path(key or certificate).read_bytes(), Path(certificate).read_bytes())
        if certificate
        else None
    )
    return serve_grpc(service, f"{address}:{port}", tls, announce)
