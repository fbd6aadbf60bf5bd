"""The settings that say which model to load, and as what."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

from plancha.flags import PartConfig, Rule, flag, json_object, size, whole

_IMAGES_PAGE = "images.md"
_MOST_IMAGES = 100


def size_or_auto(text: str) -> int | None:
    return None if text in ("auto", "-1") else size(text)


def _limits_images(limits: Any) -> bool:
    return (
        isinstance(limits, Mapping) and type(count := limits.get("image", 0)) is int and count >= 0
    )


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
    language_model_only: bool = flag(False, "Leave out the model's image tower.", page=_IMAGES_PAGE)
    mmproj: str | PathLike[str] | None = flag(
        None, "A GGUF model's image tower.", metavar="FILE", default_text="one in its folder"
    )
    mm_processor_kwargs: Mapping[str, Any] | None = flag(
        None,
        "JSON that changes the size at which images are seen.",
        parse=json_object,
        page=_IMAGES_PAGE,
    )
    limit_mm_per_prompt: Mapping[str, Any] | None = flag(
        None,
        "The most images in a conversation.",
        parse=json_object,
        rule=Rule('JSON such as {"image": 4}', _limits_images),
        default_text=f'{{"image": {_MOST_IMAGES}}}',
    )
    max_image_pixels: int = flag(
        64 << 20,
        "Of an image, as it is sent.",
        parse=size,
        metavar="SIZE",
        rule=whole(1),
        default_text="64M",
    )
    allowed_media_domains: Sequence[str] = flag(
        (), "Hosts from which images may be fetched.", page=_IMAGES_PAGE
    )
    allowed_local_media_path: str | PathLike[str] | None = flag(
        None, "A folder from which images may be read.", metavar="FOLDER"
    )

    @property
    def max_images(self) -> int:
        limits = self.limit_mm_per_prompt or {}
        return 0 if self.language_model_only else int(limits.get("image", _MOST_IMAGES))
