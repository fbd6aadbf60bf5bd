"""vLLM's `speculative_config`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from plancha.capabilities import Feature, FromBackend, FromPolicy
from plancha.errors import ModelError, brief
from plancha.flags import PartConfig, flag, json_object
from plancha.weights.settings import Settings

MAX_DRAFT_TOKENS = 64

_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "suffix": (
        "suffix_decoding_max_tree_depth",
        "suffix_decoding_max_cached_requests",
        "suffix_decoding_max_spec_factor",
        "suffix_decoding_min_token_prob",
    ),
    "draft_model": ("quantization", "revision", "draft_sample_method"),
    "self": ("draft_sample_method",),
    "mtp": ("revision", "draft_sample_method"),
    "eagle3": ("quantization", "revision", "draft_sample_method"),
    "dflash": ("quantization", "revision", "draft_sample_method"),
}
_SGLANG_NAMES = {"standalone": "draft_model", "nextn": "mtp"}
_WITHOUT_FILES = ("ngram", "suffix", "self")
_TRAINED = ("mtp", "eagle3", "dflash")
# The longest drafts. Nearly all are cut sooner, where a guess stops being worth its row.
_USUAL_TOKENS = {"ngram": 11, "suffix": 24, "draft_model": 5, "forced": 24, "dflash": 16}
_OTHERS_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig(PartConfig):
    speculative_config: Mapping[str, Any] | None = flag(
        None, "How to guess tokens ahead.", parse=json_object, page="speculation.md"
    )
    speculation: bool = flag(
        True,
        "Guess tokens from the request's own text, or with an MTP head. No answer changes.",
        page="speculation.md",
    )

    def __post_init__(self) -> None:
        if self.drafting() and not self.speculation:
            raise ModelError("speculative_config cannot be used with speculation turned off")

    def is_on_by_default(self, features: Iterable[Feature]) -> bool:
        """For when no method is asked for."""
        is_off = not self.speculation or os.getenv("PLANCHA_NO_SPECULATION", "") not in ("", "0")
        is_allowed = any(FromPolicy.ROLLBACK in each.provides for each in features)
        return is_allowed and not is_off

    def drafting(self) -> "Drafting | None":
        return None if (values := self.speculative_config) is None else Drafting.read(values)

    def features(self) -> Iterator[Feature]:
        if drafting := self.drafting():
            yield Feature("speculation", [FromPolicy.ROLLBACK])
            if drafting.method in ("self", *_TRAINED):
                yield Feature(f"the method {drafting.method}", [FromBackend.DRAFTERS])
            if drafting.method in _TRAINED:
                yield Feature(f"the method {drafting.method}", [FromPolicy.PORTABLE_PAGES])


@dataclass(frozen=True)
class Drafting:
    method: str
    settings: Settings

    def tokens(self, method: str) -> int:
        """The most in one draft, of its own method or of one that works beside it."""
        usual = _USUAL_TOKENS.get(method, _OTHERS_TOKENS)
        return self.settings.size("num_speculative_tokens", usual)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Drafting":
        if not isinstance(values, Mapping):
            raise ModelError(f"speculative_config must be a mapping, not {brief(values)}")
        settings = Settings("speculative_config", values)
        model = settings.text("model", "ngram").strip("[]")
        method = settings.text("method", model if model in _KEYS else "draft_model").lower()
        # vLLM also has a name for each family's head, such as deepseek_mtp.
        method = "mtp" if method.endswith("_mtp") else _SGLANG_NAMES.get(method, method)
        if method not in _KEYS:
            raise settings.wrong("method", f"one of {', '.join(_KEYS)}")
        if method in _WITHOUT_FILES and "model" in settings and model != method:
            raise ModelError(f"speculative_config: the method {method} uses no model")
        known = ("method", "model", "num_speculative_tokens", *_KEYS[method])
        if unknown := settings.values.keys() - set(known):
            raise ModelError(
                f"speculative_config has {brief(min(unknown))}, "
                f"but {method} takes {', '.join(known)}"
            )
        settings.expect("draft_sample_method", "greedy", "probabilistic")
        if settings.size("num_speculative_tokens", 1) > MAX_DRAFT_TOKENS:
            raise settings.wrong("num_speculative_tokens", f"at most {MAX_DRAFT_TOKENS}")
        return cls(method, settings)
