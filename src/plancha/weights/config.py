"""The settings that say which model to load, and as what."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Any

from plancha.flags import PartConfig, flag, json_object, size, whole


def size_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(PartConfig):
    revision: str | None = flag(None, "A branch, tag or commit on the Hub.", default_text="main")
    download_dir: str | PathLike[str] | None = flag(
        None, "Where models are kept, in place of `HF_HUB_CACHE`.", default_text="the Hub's cache"
    )
    tokenizer: str | None = flag(
        None, "Another model, whose tokenizer and chat template to use.", default_text="the model's"
    )
    hf_overrides: Mapping[str, Any] | None = flag(
        None, "JSON that replaces keys of the model's config.", parse=json_object
    )
    quantization: str | None = flag(
        None, "Quantise a checkpoint as it loads.", short="-q", metavar="q8|q4|mxfp4|fp8"
    )
    max_model_len: int | None = flag(
        None,
        "Tokens of prompt and output together.",
        parse=size_or_auto,
        metavar="SIZE",
        rule=whole(1, 1 << 30),
        default_text="the model's, if it fits",
    )
    runner: str = flag(
        "auto",
        "`pooling` serves only embeddings and scores. `auto` takes it if a model cannot generate.",
        choices=("auto", "generate", "pooling"),
        page="embeddings.md",
    )
