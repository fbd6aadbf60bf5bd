"""What the Python API returns, shaped like vLLM's outputs."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from plancha.weights.formats import Floats


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability and rank (from 1), before any bias, penalty or temperature."""

    logprob: float
    rank: int
    decoded_token: str | None


# One position's token first, then the likeliest tokens in order.
Logprobs = dict[int, Logprob]


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    stop_reason: int | str | None  # the stop string or stop token; None for an end of turn

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingOutput:
    data: Floats  # a vector, or a row for each token


Pooled = TypeVar("Pooled")


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's too, as in `text`
    logprobs: list[Logprobs]
    cum_logprob: float
    text: str
    finish_reason: str


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first
