"""What a request may ask for."""

import sys
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from enum import Enum
from numbers import Integral, Real
from typing import Any

from plancha.errors import RequestError, brief

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 128
MAX_BAD_WORDS = 1024
MAX_NAMED_TOKENS = 128

_WHOLE_NUMBERS = {
    "n": (1, MAX_CHOICES),
    "top_k": (-1, sys.maxsize),
    "min_tokens": (0, sys.maxsize),
    "seed": (-(2**63), 2**64 - 1),
    "max_tokens": (0, sys.maxsize),
    "logprobs": (-1, sys.maxsize),
    "prompt_logprobs": (-1, sys.maxsize),
}
_OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs")
_NUMBERS = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, 1e30),
}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that the output must take. Exactly one field must be given."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark's notation or in GBNF
    json_object: bool | None = None
    structural_tag: str | None = None  # JSON, with `structures` and `triggers`

    def __post_init__(self) -> None:
        given = {k: v for k, v in vars(self).items() if v is not None and v is not False}
        match given:
            case _ if len(given) != 1:
                problem = f"needs exactly one of {', '.join(vars(self))}"
            case (
                {"json": str() | Mapping()}
                | {"regex": str()}
                | {"grammar": str()}
                | {"structural_tag": str()}
                | {"json_object": True}
            ):
                return
            case {"choice": [_, *_] as options} if all(isinstance(each, str) for each in options):
                return
            case _:
                problem = f"cannot be {brief(given)}"
        raise RequestError(f"structured_outputs {problem}", "structured_outputs")


class RequestOutputKind(Enum):
    """What each output of a stream holds: all so far, what is new, or nothing until the last."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None  # keeps an embedding's first few
    use_activation: bool | None = None  # scaling to length 1, a softmax or a sigmoid
    truncate_prompt_tokens: int | None = None
    prompt_name: str | None = None  # one of sentence-transformers' prefixes


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # nothing is drawn, so it has no effect
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False


@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop, with vLLM's names and defaults.

    A temperature of 0 is greedy. `max_tokens=None` allows the rest of the context, and 0 only
    scores the prompt. With a `seed`, choice i of `n` is the answer that seed + i gives alone.
    -1 `logprobs` or `prompt_logprobs` are those of every token.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprob_token_ids: Sequence[int] | None = None
    repetition_detection: Mapping[str, int] | None = None
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_stops()
        self._check_filters()
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError(
                "structured_outputs must be a StructuredOutputsParams", "structured_outputs"
            )
        if self.structured_outputs and (self.min_tokens or self.ignore_eos):
            raise RequestError(
                "min_tokens and ignore_eos cannot be used with structured outputs, "
                "as those end where their grammar does",
                "structured_outputs",
            )
        if not isinstance(self.logit_bias, Mapping | None):
            raise RequestError("logit_bias must map token ids to numbers", "logit_bias")
        for bias in (self.logit_bias or {}).values():
            _check_range("logit_bias", bias, Real, -100, 100)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def reported_logprobs(self) -> int | None:
        return self.logprobs or 0 if self.logprob_token_ids else self.logprobs

    @property
    def penalises(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)

    def clone(self) -> "SamplingParams":
        """An independent copy, checked again in case a field was changed after construction."""
        return SamplingParams(**deepcopy(vars(self)))

    def for_model(self, vocab_size: int, max_logprobs: int) -> "SamplingParams":
        """These parameters, with each count of logprobs a plain number within the limit."""
        params = self
        for name in ("logprobs", "prompt_logprobs"):
            asked = getattr(self, name)
            if asked and (count := logprob_count(name, asked, vocab_size, max_logprobs)) != asked:
                setattr(params := copy(params), name, count)
        return params

    def _check_numbers(self) -> None:
        for name, bounds in _WHOLE_NUMBERS.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                _check_range(name, getattr(self, name), Integral, *bounds)
        for name, limits in _NUMBERS.items():
            _check_range(name, getattr(self, name), Real, *limits)
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) == 0:
                raise RequestError(f"{name} must be greater than 0", name)
        if self.temperature == 0 and self.n > 1:
            raise RequestError("n must be 1 at temperature 0, as all choices would be alike", "n")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})",
                "min_tokens",
            )

    def _check_stops(self) -> None:
        strings, tokens = self.stop_strings, self.stop_token_ids or []
        if not isinstance(strings, Sequence) or len(strings) > MAX_STOP_STRINGS:
            raise RequestError(f"stop must be at most {MAX_STOP_STRINGS} strings", "stop")
        if not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in strings):
            raise RequestError(
                f"each stop string must have 1 to {MAX_STOP_LENGTH} characters", "stop"
            )
        if strings and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        if not isinstance(tokens, Sequence) or len(tokens) > MAX_STOP_TOKENS:
            raise RequestError(
                f"stop_token_ids must be a list of at most {MAX_STOP_TOKENS} ids", "stop_token_ids"
            )

    def _check_filters(self) -> None:
        limits = {
            "bad_words": MAX_BAD_WORDS,
            "logprob_token_ids": MAX_NAMED_TOKENS,
            "allowed_token_ids": 1 << 20,
        }
        for name, most in limits.items():
            values = getattr(self, name) or []
            if not isinstance(values, list | tuple | range) or len(values) > most:
                raise RequestError(f"{name} must be a list of at most {most}", name)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        for word in self.bad_words or ():
            if not (isinstance(word, str) and word.strip() and len(word) <= MAX_STOP_LENGTH):
                raise RequestError(
                    f"each of bad_words must have 1 to {MAX_STOP_LENGTH} characters", "bad_words"
                )
        rule, keys = (
            self.repetition_detection or {},
            ("min_pattern_size", "max_pattern_size", "min_count"),
        )
        if not isinstance(rule, Mapping) or rule.keys() - set(keys):
            raise RequestError(
                f"repetition_detection takes {', '.join(keys)}", "repetition_detection"
            )
        for key, value in rule.items():
            least = 2 if key == "min_count" and rule.get("max_pattern_size") else 0
            _check_range("repetition_detection", value, Integral, least, 1024)
        if rule.get("min_pattern_size", 0) > rule.get("max_pattern_size", 0):
            raise RequestError(
                "repetition_detection's min_pattern_size is more than its max_pattern_size",
                "repetition_detection",
            )


def logprob_count(name: str, asked: int, vocab_size: int, most: int) -> int:
    """How many of the likeliest tokens a field asks for. -1 asks for them all."""
    if not 0 <= (count := vocab_size if asked == -1 else asked) <= most:
        raise RequestError(
            f"{name} must be from 0 to {most}, which is --max-logprobs, not {brief(asked)}", name
        )
    return min(count, vocab_size)


def _check_range(name: str, value: float, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:
        noun = "a whole number" if kind is Integral else "a number"
        span = f"of at least {low}" if high == sys.maxsize else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {span}, not {brief(value)}", name)
