"""The server's own settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Most are the flags of `plancha serve` that have the same names."""

    names: Sequence[str]  # in the API
    root: str  # where the model came from
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    is_local: bool = True  # whether HTTP is served on a loopback address
    root_path: str = ""
    max_num_queued_reqs: int = 4096
    max_input_tokens: int | None = None
    lora_modules: Sequence[tuple[str, str]] = ()
    allow_runtime_lora_updating: bool = False
    enable_responses_store: bool = False
    enable_dev_routes: bool = False
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort_map: Mapping[str, str] = field(default_factory=dict)
    trust_request_chat_template: bool = False
    pooler_config: Mapping[str, Any] = field(default_factory=dict)
    return_tokens_as_token_ids: bool = False
    enable_tokenizer_info_endpoint: bool = False
    enable_per_request_metrics: bool = False
    enable_force_include_usage: bool = False
    enable_request_id_headers: bool = False
    sse_keep_alive_interval: float = 0
    disable_log_stats: bool = False
    # Steps aim at two seconds at most, but a large model on a small machine overshoots.
    stall_timeout: float = 120
