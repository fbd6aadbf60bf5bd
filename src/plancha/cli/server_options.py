"""The flags of `plancha serve` that become its `ServerOptions`."""

import json
import os
from collections.abc import Callable
from typing import Any

import click

from plancha.cli.model_options import json_object, with_parameters
from plancha.server.options import ServerOptions

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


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
    allowed = {"pooling_type": ("LAST", "MEAN"), "normalize": (True, False)}
    if any(value not in allowed.get(key, ()) for key, value in settings.items()):
        raise ValueError("it takes a pooling_type of LAST or MEAN, and normalize")
    return settings


def effort_map(text: str | dict[str, Any]) -> dict[str, Any]:
    efforts = json_object(text)
    if any(key not in _EFFORTS or not isinstance(value, str) for key, value in efforts.items()):
        raise ValueError(f"it must map some of {', '.join(_EFFORTS)} to text")
    return efforts


class Key(click.types.StringParamType):
    name = "key"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return value.strip() or self.fail("a key must not be empty", param, ctx)


class KeyOption(click.Option):
    def value_from_envvar(self, ctx: click.Context) -> list[str] | None:
        """Click would take an empty variable for no key, and each word of a phrase for one."""
        return None if (key := os.environ.get(str(self.envvar))) is None else [key]


def _switch(flag: str, meaning: str, variable: str | None = None) -> Callable[..., Any]:
    names = f"{flag}/--no-{flag[2:]}"
    return click.option(names, envvar=variable, show_envvar=bool(variable), help=meaning)


_PARAMETERS = [
    click.option(
        "--api-key",
        cls=KeyOption,
        type=Key(),
        multiple=True,
        envvar="VLLM_API_KEY",
        show_envvar=True,
        help="One or more keys, of which requests must have one.",
    ),
    click.option(
        "--allowed-origins", multiple=True, help="Web origins that may call the API, or *."
    ),
    click.option(
        "--allowed-hosts",
        multiple=True,
        help="Host names that a server on loopback with no key answers to, beside localhost, or *.",
    ),
    click.option("--root-path", default="", help="The prefix that a proxy puts before every path."),
    click.option(
        "--max-num-queued-reqs",
        default=ServerOptions.max_num_queued_reqs,
        type=click.IntRange(1),
        help="Sequences waiting and running, beyond which requests get a 503.",
    ),
    click.option("--max-input-tokens", type=click.IntRange(1), help="A limit on prompts alone."),
    click.option(
        "--stall-timeout",
        default=ServerOptions.stall_timeout,
        type=click.FloatRange(0, min_open=True),
        help="Seconds that a step may take before /health fails.",
    ),
    click.option(
        "--lora-modules",
        type=adapter,
        multiple=True,
        metavar="NAME=PATH",
        help="One or more adapters to serve.",
    ),
    _switch(
        "--allow-runtime-lora-updating",
        "Let clients load and unload adapters.",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    ),
    _switch(
        "--enable-responses-store",
        "Keep responses in memory, for previous_response_id.",
        "VLLM_ENABLE_RESPONSES_API_STORE",
    ),
    _switch("--enable-dev-routes", "Add /reset_prefix_cache.", "VLLM_SERVER_DEV_MODE"),
    click.option(
        "--default-chat-template-kwargs",
        type=json_object,
        default={},
        metavar="JSON",
        help="Variables for the chat template, which a request may override.",
    ),
    click.option(
        "--reasoning-effort-map",
        type=effort_map,
        default={},
        metavar="JSON",
        help="What the chat template is told for each reasoning effort of a request.",
    ),
    _switch("--trust-request-chat-template", "Let a request bring its own chat template."),
    click.option(
        "--pooler-config",
        type=pooler,
        default={},
        metavar="JSON",
        help="How embeddings are pooled.",
    ),
    _switch("--return-tokens-as-token-ids", "Write each token of logprobs as token_id:N."),
    _switch("--enable-tokenizer-info-endpoint", "Add /tokenizer_info, which shows the template."),
    _switch("--enable-per-request-metrics", "Put a request's timings in its reply."),
    _switch("--enable-force-include-usage", "Put usage in every chunk of a stream."),
    _switch("--enable-request-id-headers", "Send X-Request-Id with every response."),
    click.option(
        "--sse-keep-alive-interval",
        default=0.0,
        type=click.FloatRange(0),
        help="Seconds between comment lines in a stream. 0 sends none.",
    ),
    _switch("--disable-log-stats", "Do not log throughput while busy."),
]


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    return with_parameters(_PARAMETERS, command)
