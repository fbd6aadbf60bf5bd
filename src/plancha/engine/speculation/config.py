"""vLLM's `speculative_config`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from plancha.capabilities import Feature, FromPolicy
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
    "draft_model": ("quantization", "revision"),
}
_USUAL_TOKENS = {"ngram": 11, "suffix": 24, "draft_model": 5}


@dataclass(frozen=True, kw_only=True)
class SpeculationConfig(PartConfig):
    speculative_config: Mapping[str, Any] | None = flag(
        None, "How to guess tokens ahead.", parse=json_object, page="speculation.md"
    )
    speculation: bool = flag(
        True,
        "Guess tokens from the request's own text, where the set-up allows it. No answer changes.",
        page="speculation.md",
    )

    def __post_init__(self) -> None:
        if self.drafting() and not self.speculation:
            raise ModelError("speculative_config cannot be used with speculation turned off")

    def default_drafting(self, features: Iterable[Feature]) -> "Drafting | None":
        """For when none is asked for."""
        is_off = not self.speculation or os.getenv("PLANCHA_NO_SPECULATION", "") not in ("", "0")
        is_allowed = any(FromPolicy.ROLLBACK in each.provides for each in features)
        return Drafting.read({"method": "ngram"}) if is_allowed and not is_off else None

    def drafting(self) -> "Drafting | None":
        return None if (values := self.speculative_config) is None else Drafting.read(values)

    def features(self) -> Iterator[Feature]:
        if self.speculative_config is not None:
            yield Feature("speculation", [FromPolicy.ROLLBACK])


@dataclass(frozen=True)
class Drafting:
    method: str
    tokens: int  # the most in one draft
    settings: Settings

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Drafting":
        if not isinstance(values, Mapping):
            raise ModelError(f"speculative_config must be a mapping, not {brief(values)}")
        settings = Settings("speculative_config", values)
        model = settings.text("model", "ngram").strip("[]")
        method = settings.text("method", model if model in _KEYS else "draft_model").lower()
        method = "draft_model" if method == "standalone" else method  # SGLang's name
        if method not in _KEYS:
            raise settings.wrong("method", f"one of {', '.join(_KEYS)}")
        if method != "draft_model" and "model" in settings and model != method:
            raise ModelError(f"speculative_config: the method {method} uses no model")
        known = ("method", "model", "num_speculative_tokens", *_KEYS[method])
        if unknown := settings.values.keys() - set(known):
            raise ModelError(
                f"speculative_config has {brief(min(unknown))}, "
                f"but {method} takes {', '.join(known)}"
            )
        tokens = settings.size("num_speculative_tokens", _USUAL_TOKENS[method])
        if tokens > MAX_DRAFT_TOKENS:
            raise settings.wrong("num_speculative_tokens", f"at most {MAX_DRAFT_TOKENS}")
        return cls(method, tokens, settings)
