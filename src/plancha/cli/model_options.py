"""The argument and flags of every command that loads a model."""

import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import click

from plancha.backends.kv_layout import KV_FORMATS, KV_POLICIES
from plancha.engine.options import EngineOptions
from plancha.errors import ModelError
from plancha.files import user_path

if TYPE_CHECKING:
    from plancha.text.generator import Generator


def size(text: str | int) -> int:
    """A number as vLLM reads it: 1k is 1000 and 1K is 1024, and so on for m and g."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])|\d+(?:_\d+)*", str(text))
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 8k or 2G")
    if not match[2]:
        return int(text)
    base: int = 1024 if match[2].isupper() else 1000
    return int(Decimal(match[1]) * base ** ("kmg".index(match[2].lower()) + 1))


def size_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def budget(text: str | float) -> float:
    """Tokens, or a share such as 20% or 0.2."""
    if str(text).endswith("%"):
        return float(str(text)[:-1]) / 100
    return float(text) if re.fullmatch(r"\d*\.\d+", str(text)) else size(str(text))


def json_object(text: str | dict[str, Any]) -> dict[str, Any]:
    if not isinstance(value := json.loads(text) if isinstance(text, str) else text, dict):
        raise ValueError("it must be a JSON object")
    return value


_LOADING = [
    click.option("--download-dir", help="The Hub's cache, in place of HF_HUB_CACHE."),
    click.option("--tokenizer", help="Another model, whose tokenizer and chat template to use."),
    click.option("--hf-overrides", type=json_object, metavar="JSON", help="Changes to the config."),
    click.option("--revision", help="A branch, tag or commit on the Hub."),
    click.option(
        "--quantization", "-q", metavar="q8|q4|mxfp4|fp8", help="Quantise a checkpoint as it loads."
    ),
    click.option("--threads", type=int, help="By default, as many as affinity and quota allow."),
    click.option("--instruction-set", metavar="NAME", help="By default, the best this CPU has."),
]
_PARAMETERS = [
    click.option(
        "--max-model-len",
        type=size_or_auto,
        metavar="SIZE",
        help="Tokens of prompt and output together. By default the model's limit, if it fits.",
    ),
    click.option(
        "--max-num-seqs", default=EngineOptions.max_num_seqs, help="Sequences that run at once."
    ),
    click.option(
        "--max-num-batched-tokens",
        type=size,
        help="Tokens computed in one step. By default 256, or 2048 on CUDA.",
    ),
    click.option(
        "--kv-cache-memory-bytes",
        type=size,
        help="The size of the KV cache. By default half of the memory that the weights leave.",
    ),
    click.option(
        "--gpu-memory-utilization",
        type=float,
        metavar="SHARE",
        help="Or the share of available RAM, or of a GPU's memory, for the weights and the cache.",
    ),
    click.option(
        "--enable-prefix-caching/--no-enable-prefix-caching",
        default=EngineOptions.enable_prefix_caching,
        help="Reuse what earlier requests computed.",
    ),
    click.option(
        "--kv-cache-dtype",
        default="auto",
        type=click.Choice(list(KV_FORMATS), case_sensitive=False),
        help="How keys and values are stored.",
    ),
    click.option("--kv-calibration", metavar="FILE", help="From `plancha kv calibrate`."),
    click.option(
        "--kv-policy",
        default="full",
        type=click.Choice(KV_POLICIES, case_sensitive=False),
        help="Which tokens are kept or read. All but full are lossy.",
    ),
    click.option(
        "--kv-budget",
        type=budget,
        metavar="TOKENS|SHARE",
        help="For that policy: 512, say, or 20%.",
    ),
    click.option("--kv-disk-dir", metavar="FOLDER", help="Keep pages here too, across restarts."),
    click.option("--kv-disk-bytes", type=size, default="8G", help="The most that it may hold."),
    click.option("--seed", type=int, help="Seeds the requests that bring no seed of their own."),
    click.option(
        "--schedule",
        default="auto",
        metavar="auto|default|FILE",
        help="auto takes what `plancha tune` has saved.",
    ),
    click.option(
        "--speculative-config", type=json_object, metavar="JSON", help="How to guess tokens ahead."
    ),
    click.option("--chat-template", help="A Jinja template, or its file, in place of the model's."),
    click.option(
        "--chat-template-date",
        type=click.DateTime(["%Y-%m-%d"]),
        metavar="YYYY-MM-DD",
        help="The date that the template sees. By default today's, so answers may change daily.",
    ),
]


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    return click.argument("model")(loading_options(with_parameters(_PARAMETERS, command)))


def loading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Only those that say which weights to run, and on what."""
    return with_parameters(_LOADING, command)


def with_parameters(
    parameters: Sequence[Callable[..., Any]], command: Callable[..., None]
) -> Callable[..., None]:
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


def load_generator(
    model: str,
    download_dir: str | None,
    chat_template: str | None = None,
    **options: Any,
) -> "Generator":
    if download_dir:
        os.environ["HF_HUB_CACHE"] = download_dir  # read when the Hub's client is first imported

    from plancha.text.generator import Generator
    from plancha.weights.settings import read_text

    if chat_template and "{" not in chat_template:
        try:
            chat_template = read_text(user_path(chat_template))
        except OSError as error:
            raise ModelError(f"cannot read the chat template: {error}") from error
    date = options.pop("chat_template_date", None)
    options.setdefault("backend", "cpu")
    generator = Generator.load(model, EngineOptions(**options))
    if chat_template:
        generator.use_template(chat_template)
    generator.template = replace(generator.template, date=date)
    return generator
