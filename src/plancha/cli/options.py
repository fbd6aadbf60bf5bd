"""The configs' fields as flags, and which commands have which."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any

import click

from plancha.config import PARTS
from plancha.flags import Flag, PartConfig, flag, json_object
from plancha.server.config import ServerConfig

Command = Callable[..., None]


@dataclass(frozen=True)
class CommandConfig(PartConfig):
    """What only the commands take. It applies to the chat template."""

    chat_template: str | None = flag(
        None, "A Jinja template, or the path of one.", default_text="the model's"
    )
    chat_template_date: str | None = flag(
        None,
        "The date that the template sees. Without it, answers may change daily.",
        parse=click.DateTime(["%Y-%m-%d"]),
        metavar="YYYY-MM-DD",
        default_text="today",
        page="determinism.md#the-date",
    )


FIELDS = {
    each.name: each
    for part in (*PARTS.values(), CommandConfig, ServerConfig)
    for each in fields(part)
    if each.metadata
}
# Which weights to run, and on what.
_LOADING = {
    *("revision", "download_dir", "tokenizer", "hf_overrides", "quantization"),
    *("threads", "instruction_set"),
}
_RUNNING = _LOADING | {
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "seed", "schedule"),
    *("kv_cache_memory_bytes", "gpu_memory_utilization", "enable_prefix_caching"),
    *("kv_cache_dtype", "kv_calibration", "kv_policy", "kv_budget", "kv_disk_dir", "kv_disk_bytes"),
    *("speculation", "speculative_config", "chat_template", "chat_template_date"),
}
_IMAGES = {"language_model_only", "mmproj", "mm_processor_kwargs", "max_image_pixels"}
# Commands without these measure the CPU.
_GPU = {"backend", "device", "dtype", "enforce_eager", "kv_host_bytes"}
# What only a server that listens has.
_LISTENING = {
    *("host", "port", "grpc", "grpc_port", "root_path", "api_key", "ssl_certfile", "ssl_keyfile"),
    *("allowed_origins", "allowed_hosts", "shutdown_timeout", "allow_downloads", "batch_dir"),
    *("enable_request_id_headers", "enable_dev_routes", "enable_log_requests", "uvicorn_log_level"),
    *("allow_runtime_lora_updating", "enable_responses_store", "enable_tokenizer_info_endpoint"),
    *("keep_alive", "uds", "handover_socket", "keys_file", "share_prefix_cache"),
    *("log_format", "otlp_traces_endpoint", "max_audio_bytes", "mcp_servers_config"),
}
# Those that are the process's, and so cannot differ from model to model.
PROCESS_FIELDS = _LISTENING | {"threads", "download_dir", "memory_budget", "models_dir"}


class _WholeVariableOption(click.Option):
    def value_from_envvar(self, ctx: click.Context) -> list[str] | None:
        """Click would take an empty variable for no value, and each word of a phrase for one."""
        return None if (value := os.environ.get(str(self.envvar))) is None else [value]


def default_of(field: Field[Any]) -> Any:
    return {} if field.default is MISSING else field.default


def _option(field: Field[Any]) -> Callable[[Command], Command]:
    about: Flag = field.metadata["flag"]
    name, default = field.name.replace("_", "-"), default_of(field)
    is_list = isinstance(default, tuple)
    return click.option(
        f"--{name}/--no-{name}" if isinstance(default, bool) else f"--{name}",
        *filter(None, [about.short]),
        cls=_WholeVariableOption if is_list and about.variable else click.Option,
        type=click.Choice(about.choices, case_sensitive=False) if about.choices else about.parse,
        default=default,
        multiple=is_list,
        metavar="JSON" if about.parse is json_object else about.metavar,
        envvar=about.variable,
        show_envvar=bool(about.variable),
        show_default=about.default_text,
        help=about.help,
    )


def with_parameters(parameters: Sequence[Callable[..., Any]], command: Command) -> Command:
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def _flags(names: Collection[str]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        return with_parameters([_option(FIELDS[each]) for each in FIELDS if each in names], command)

    return add


device_flags = _flags({"backend", "device", "dtype", "threads", "instruction_set"})
loading_flags = _flags(_LOADING)
running_flags = _flags(_RUNNING)
chat_flags = _flags(_RUNNING | _GPU | _IMAGES | {"models_dir"})
batch_flags = _flags(FIELDS.keys() - _LISTENING)
store_flags = _flags({"download_dir", "models_dir"})
pull_flags = _flags({"download_dir", "revision", "quantization"})
show_flags = _flags(
    {"download_dir", "models_dir", "quantization", "max_model_len", "kv_cache_dtype"}
)
transcribe_flags = _flags(_LOADING - {"tokenizer"} | {"models_dir"})
serve_flags = _flags(FIELDS)
