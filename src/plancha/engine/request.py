"""One choice of one prompt: what to ask of its logits, and when it is done."""

from collections import abc
from dataclasses import dataclass, replace
from itertools import repeat, takewhile
from typing import Literal, NamedTuple

from plancha.backends.batch import LogitsRequest, Media, Sample, Sampling
from plancha.engine.adapters import Adapter
from plancha.engine.bad_phrases import BadPhrases
from plancha.engine.masks import Masks
from plancha.engine.params import SamplingParams
from plancha.engine.penalties import TokenCounts
from plancha.kv.sequence import Sequence

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    params: SamplingParams
    sampling: Sampling
    prompt_length: int
    max_length: int  # of the prompt and the output together
    stop_tokens: frozenset[int]
    # The scores of the prompt's tokens from the second on. A prompt's choices share the list, so
    # that only one has to compute what the cache could have supplied.
    prompt_scores: list[Sample]
    penalised_prompt: bytes = b""  # its distinct tokens, if repetition is penalised
    output_counts: TokenCounts | None = None  # if anything is penalised
    adapter: Adapter | None = None
    constraint: Masks | None = None
    bad_phrases: BadPhrases | None = None
    second_text: int = 0  # where it begins, if an encoder's input is a pair
    started: float | None = None  # when its first step began, by time.monotonic
    finish_reason: FinishReason | None = None
    failure: str | None = None  # why it could not start

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length < len(self.tokens) <= self.computed + 1

    @property
    def first_wanted(self) -> int:
        if self.params.prompt_logprobs is not None and not self.generated:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    def continued(self, tokens: list[int]) -> list[int]:
        """Its prompt with more tokens, as the prompt of another request."""
        return self.tokens[: self.prompt_length] + tokens

    def chunk_tokens(self, end: int) -> list[int]:
        return self.tokens[self.computed : end]

    def media(self, start: int, end: int) -> Media | None:
        """For the chunk of these positions."""
        return None

    def logits_requests(self, end: int, first_row: int) -> list[LogitsRequest]:
        """What is wanted from the last rows of a chunk that runs up to `end`."""
        wanted, count = [], self.params.prompt_logprobs
        for position in range(max(self.first_wanted, self.computed) + 1, end + 1):
            row = first_row + position - 1 - self.computed
            if position < len(self.tokens):
                wanted.append(LogitsRequest(row, None, self.tokens[position], count))
            else:
                mask = self.constraint.allowed() if self.constraint else b""
                wanted.append(self._next_token(row, mask))
        return wanted

    def draft_requests(
        self, drafts: abc.Sequence[int], row: int, deadline: float
    ) -> list[LogitsRequest]:
        """After the next token's request at `row`, those that would follow each draft token.

        They end at a token that is not allowed or would end the request, or whose mask is late.
        """
        drafts = list(takewhile(lambda token: token not in self.stop_tokens, drafts))
        masks = self.constraint.after_each(drafts, deadline) if self.constraint else repeat(b"")
        wanted, length = [], len(self.tokens)
        for at, (token, mask) in enumerate(zip(drafts, masks, strict=False), 1):
            self.tokens.append(token)
            wanted.append(self._next_token(row + at, mask, drafts[:at]))
        del self.tokens[length:]
        return wanted

    def guess_request(self, row: int, drafts: abc.Sequence[int]) -> LogitsRequest:
        """For a drafter's logits after some drafts. The same rules and seed make it agree most."""
        mask = self.constraint.allowed() if self.constraint and not drafts else b""
        return replace(self._next_token(row, mask, drafts), logprobs=2, named=())

    def accept(self, position: int, sample: Sample) -> "Output | None":
        """Take the sample that decides a position, and return what the caller should hear of it."""
        if sample.token < 0:
            self.finish_reason = "error"
            return self.output(None)
        if position < len(self.tokens):
            if position == len(self.prompt_scores) + 1:
                self.prompt_scores.append(sample)
            return None
        if position == self.max_length:  # no output was asked for
            self.finish_reason = "length"
            return self.output(None)
        self.tokens.append(sample.token)
        if self.output_counts:
            self.output_counts.add(sample.token)
        if sample.token in self.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"
        elif self.params.repetition_detection and self._is_repeating(
            self.params.repetition_detection
        ):
            self.finish_reason = "repetition"
        elif self.constraint:
            self.constraint.accept(sample.token)
        return self.output(sample)

    def output(self, sample: Sample | None) -> "Output":
        return Output(self, sample, self.finish_reason)

    def _next_token(self, row: int, mask: bytes, drafts: abc.Sequence[int] = ()) -> LogitsRequest:
        return LogitsRequest(
            row,
            self.sampling,
            logprobs=self.params.reported_logprobs,
            named=self.params.logprob_token_ids or (),
            allowed=mask,
            banned=self._banned(),
            prompt=self.penalised_prompt,
            output=self.output_counts.packed(drafts) if self.output_counts else b"",
        )

    def _banned(self) -> list[int]:
        banned = list(self.stop_tokens) if self.generated < self.params.min_tokens else []
        if self.bad_phrases:
            banned += self.bad_phrases.banned(self.tokens, self.prompt_length)
        return banned

    def _is_repeating(self, rule: abc.Mapping[str, int]) -> bool:
        tokens, count = self.tokens, rule.get("min_count", 2)
        longest = min(rule.get("max_pattern_size", 0), self.generated // max(count, 1))
        return any(
            all(tokens[-back] == tokens[-back - size] for back in range(1, size * (count - 1) + 1))
            for size in range(rule.get("min_pattern_size") or 1, longest + 1)
        )


class Output(NamedTuple):
    """A request gained a token, finished, or both."""

    request: Request
    sample: Sample | None
    finish_reason: FinishReason | None  # as it was then: a step can give a request several outputs
