"""The server's own settings."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from plancha.flags import SECONDS, PartConfig, flag, json_object, number, size, whole

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_PORT = whole(0, 65535)
_WAIT = number("a number of seconds from 0 up", lambda seconds: seconds >= 0)
_ACCESS_PAGE = "operations.md#keys-tls-and-browsers"
_MODELS_PAGE = "many-models.md"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
POOLING_TYPES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


def duration(given: str | float) -> float:
    """Seconds, from a number or as Ollama has them: 5m or 1h30m. Below zero is for ever."""
    text, part = str(given), r"(\d+(?:\.\d*)?)([num]?s|m|h)"
    if len(text) < 64 and re.fullmatch(rf"-?({part})+", text):
        seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(part, text))
        return math.inf if text.startswith("-") and seconds else seconds
    if not re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?|inf", text):
        raise ValueError("it must be a number of seconds, or a time such as 5m")
    return math.inf if float(text) < 0 else float(text)


def adapter(text: str) -> tuple[str, str]:
    match json.loads(text) if text.startswith("{") else text.split("=", 1):
        case {"name": str(name), "path": str(path)} | [str(name), str(path)]:
            return name, path
        case [str(path)]:
            return path, path
    raise ValueError("it must be NAME=PATH, or JSON with a name and a path")


def pooler(text: str | dict[str, Any]) -> dict[str, Any]:
    names = {"seq_pooling_type": "pooling_type", "use_activation": "normalize"}  # vLLM's newer ones
    settings = {names.get(key, key): value for key, value in json_object(text).items()}
    allowed = {"pooling_type": tuple(POOLING_TYPES), "normalize": (True, False)}
    if any(value not in allowed.get(key, ()) for key, value in settings.items()):
        raise ValueError("it takes a pooling_type of CLS, LAST or MEAN, and normalize")
    return settings


def effort_map(text: str | dict[str, Any]) -> dict[str, Any]:
    efforts = json_object(text)
    if any(key not in _EFFORTS or not isinstance(value, str) for key, value in efforts.items()):
        raise ValueError(f"it must map some of {', '.join(_EFFORTS)} to text")
    return efforts


def key(text: str) -> str:
    if not text.strip():
        raise ValueError("a key must not be empty")
    return text.strip()


@dataclass(frozen=True, kw_only=True)
class ServerConfig(PartConfig):
    source: str  # where the model came from
    is_local: bool = True  # whether HTTP is served on a loopback address
    is_successor: bool = False  # whether it takes over from a server that is still running

    host: str = flag("127.0.0.1", "`0.0.0.0` serves every interface.")
    port: int = flag(8000, "0 picks a free port.", rule=_PORT)
    uds: str | None = flag(
        None, "Listen on this Unix socket, in place of the host and port.", metavar="PATH"
    )
    handover_socket: str | None = flag(
        None,
        "Take over from the server that has this path, and leave it for the next.",
        metavar="PATH",
        page="operations.md#upgrading",
    )
    grpc: bool = flag(False, "Serve gRPC on the port, in place of HTTP.", page="http-api.md#grpc")
    grpc_port: int | None = flag(
        None, "Serve gRPC on this port, beside HTTP.", parse=int, rule=_PORT
    )
    served_model_name: Sequence[str] = flag(
        (), "One or more names in the API.", default_text="MODEL"
    )
    root_path: str = flag("", "The prefix that a proxy puts before every path.")
    api_key: Sequence[str] = flag(
        (),
        "One or more keys, of which requests must have one.",
        parse=key,
        variable="VLLM_API_KEY",
        is_secret=True,
        page=_ACCESS_PAGE,
    )
    keys_file: str | None = flag(
        None,
        "Named keys, from `plancha keys`.",
        metavar="FILE",
        variable="PLANCHA_KEYS_FILE",
        page="keys.md",
    )
    share_prefix_cache: bool = flag(
        False, "Let named keys reuse, and so detect, each other's prompts.", page="keys.md#privacy"
    )
    ssl_certfile: str | None = flag(
        None, "Serve TLS with this certificate.", metavar="FILE", page=_ACCESS_PAGE
    )
    ssl_keyfile: str | None = flag(
        None, "Its private key, if that is in another file.", metavar="FILE"
    )
    allowed_origins: Sequence[str] = flag(
        (), "Web origins that may call the API, or `*`.", page=_ACCESS_PAGE
    )
    allowed_hosts: Sequence[str] = flag(
        (), "Host names that a server on loopback with no key answers to, beside localhost, or `*`."
    )

    memory_budget: int | None = flag(
        None,
        "The memory that the process may take with all its models.",
        parse=size,
        metavar="SIZE",
        rule=whole(1),
        default_text="80% of what is available, for several models",
        page=_MODELS_PAGE,
    )
    models_dir: str | None = flag(
        None,
        "A folder of your own with models in it.",
        metavar="FOLDER",
        variable="PLANCHA_MODELS_DIR",
        page=_MODELS_PAGE,
    )
    keep_alive: float = flag(
        300.0,
        "How long a model that was found on disk stays loaded while idle. -1 is for ever.",
        parse=duration,
        metavar="TIME",
        default_text="5m",
    )
    allow_downloads: bool = flag(False, "Let clients download models from the Hub, by `/api/pull`.")
    batch_dir: str | None = flag(
        None,
        "Serve `/v1/files` and `/v1/batches` from this folder.",
        metavar="FOLDER",
        page="batches.md",
    )

    mcp_servers_config: str | None = flag(
        None, "MCP servers whose tools this one may run.", metavar="FILE", page="mcp.md"
    )

    max_num_queued_reqs: int = flag(
        4096, "Sequences waiting and running, beyond which requests get a 503.", rule=whole(1)
    )
    max_input_tokens: int | None = flag(None, "A limit on prompts alone.", parse=int, rule=whole(1))
    max_audio_bytes: int = flag(
        256 << 20,
        "The largest recording that may be uploaded.",
        parse=size,
        metavar="SIZE",
        rule=whole(1),
        default_text="256M",
        page="audio.md#limits",
    )
    max_audio_seconds: float = flag(14_400.0, "The longest, once it is decoded.", rule=SECONDS)
    # Steps aim at two seconds at most, but a large model on a small machine overshoots.
    stall_timeout: float = flag(
        120.0, "Seconds that a step may take before `/health` fails.", rule=SECONDS
    )
    shutdown_timeout: float = flag(
        25.0, "Seconds that requests have to finish after SIGTERM.", rule=_WAIT
    )

    generation_config: str = flag(
        "auto",
        "Sampling defaults: the model's, neutral ones, or a folder's.",
        metavar="auto|vllm|FOLDER",
    )
    override_generation_config: Mapping[str, Any] = flag(
        {},
        "Sampling defaults as JSON. Here or in a folder, `max_new_tokens` is also a ceiling.",
        parse=json_object,
    )
    tool_call_parser: str | None = flag(
        None, "How tool calls are written.", default_text="the template's", page="agents.md"
    )
    reasoning_parser: str | None = flag(
        None,
        "How reasoning is written, or `none` to leave it in the content.",
        default_text="the template's",
    )
    default_chat_template_kwargs: Mapping[str, Any] = flag(
        {}, "JSON variables for the chat template. A request's own win.", parse=json_object
    )
    reasoning_effort_map: Mapping[str, str] = flag(
        {},
        'Renames requests\' efforts for the template, as in `{"xhigh": "high"}`.',
        parse=effort_map,
        metavar="JSON",
    )
    trust_request_chat_template: bool = flag(
        False, "Let a request bring a template, which could keep a thread busy without end."
    )
    lora_modules: Sequence[tuple[str, str]] = flag(
        (), "One or more adapters to serve.", parse=adapter, metavar="NAME=PATH", page="adapters.md"
    )
    allow_runtime_lora_updating: bool = flag(
        False, "Let clients load and unload adapters.", variable="VLLM_ALLOW_RUNTIME_LORA_UPDATING"
    )
    pooler_config: Mapping[str, Any] = flag(
        {},
        "How embeddings are pooled.",
        parse=pooler,
        metavar="JSON",
        page="embeddings.md",
    )
    auto_truncate: bool = flag(
        False, "Cut a text to embed or score that is too long, unless its request says not to."
    )

    enable_responses_store: bool = flag(
        False,
        "Keep responses in memory, for `previous_response_id`.",
        variable="VLLM_ENABLE_RESPONSES_API_STORE",
        page="coding-agents.md#responses",
    )
    return_tokens_as_token_ids: bool = flag(
        False, "Write tokens in logprobs as `token_id:N`, unless a request says otherwise."
    )
    enable_per_request_metrics: bool = flag(
        False, "Put a request's timings in its reply.", page="http-api.md#chat-and-completions"
    )
    enable_tokenizer_info_endpoint: bool = flag(
        False, "Add `GET /tokenizer_info`, which shows the template."
    )
    enable_force_include_usage: bool = flag(False, "Put usage in every chunk of a stream.")
    sse_keep_alive_interval: float = flag(
        0.0,
        "Seconds between comment lines in a stream, for proxies that time out. 0 sends none.",
        rule=_WAIT,
    )
    enable_request_id_headers: bool = flag(False, "Send `X-Request-Id` with every response.")
    enable_dev_routes: bool = flag(
        False, "Add `POST /reset_prefix_cache`.", variable="VLLM_SERVER_DEV_MODE"
    )
    enable_log_requests: bool = flag(
        False, "Log a line for each request.", page="operations.md#logs"
    )
    log_format: str = flag("text", "Of all the log's lines.", choices=("text", "json"))
    otlp_traces_endpoint: str | None = flag(
        None, "Send OpenTelemetry's spans here.", metavar="URL", page="operations.md#traces"
    )
    disable_log_stats: bool = flag(False, "Do not log throughput while busy.")
    uvicorn_log_level: str = flag(
        "warning",
        "Of the HTTP server's own log.",
        choices=("debug", "info", "warning", "error", "critical"),
    )

    @property
    def names(self) -> Sequence[str]:
        return self.served_model_name or [self.source]
