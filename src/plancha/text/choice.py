"""One answer to one prompt, as text."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from plancha.backends.batch import Sample
from plancha.engine.request import FinishReason, Output, Request
from plancha.errors import PlanchaError, RequestError
from plancha.text.detokenizer import Detokenizer
from plancha.text.outputs import Logprob, Logprobs
from plancha.text.reasoning_span import ReasoningSpan
from plancha.text.reply_parser import Part, ReplyParser
from plancha.text.tokenizer import Tokenizer
from plancha.text.tools import ReplyForm


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to a choice."""

    choice: "Choice"
    text: str
    token: int | None
    offset: int  # where the token's text begins in the whole answer
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    parts: Sequence[Part] = ()  # the text, sorted

    def raise_if_failed(self) -> None:
        if self.finish_reason != "error":
            return
        if failure := self.choice.failure or self.choice.request.failure:
            raise PlanchaError(failure)
        constraint = self.choice.request.constraint
        if constraint and constraint.failure:
            raise RequestError(
                f"the output's grammar could not be followed: {constraint.failure}",
                "structured_outputs",
            )
        raise PlanchaError(
            "there was no token to choose: the model's logits were not finite, "
            "or the request ruled out every token"
        )


class Choice:
    def __init__(
        self, request: Request, tokenizer: Tokenizer, form: ReplyForm | None = None
    ) -> None:
        self.request = request
        self.params = request.params
        self.arrived = time.monotonic()
        self.generated = 0  # the request may have run on past a stop string
        self.failure: str | None = None
        self._tokenizer = tokenizer
        self._parser = None
        if form and (form.functions or form.dialect.thinking):
            wanted = self.params.structured_outputs
            expects_json = bool(wanted and (wanted.json_object or wanted.json is not None))
            self._parser = ReplyParser(form, expects_json=expects_json)
        self._markup = form.dialect.markup(with_calls=bool(form.functions)) if form else ""
        stops = self.params.stop_strings
        span = None
        if stops and form and (thinking := form.dialect.thinking) and form.start != "answer":
            span = ReasoningSpan(
                thinking,
                is_open=form.start == "thinking",
                ends_before_closing=thinking.closing in stops,
            )
        self._detokenizer = Detokenizer(
            stops,
            include_stop=self.params.include_stop_str_in_output,
            exempt=span.divide if span else None,
        )

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.request.tokens[: self.request.prompt_length]

    @property
    def cached_tokens(self) -> int:
        return self.request.cached or 0

    @property
    def has_calls(self) -> bool:
        return bool(self._parser and self._parser.calls)

    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        """Complete from the first delta on."""
        if self.params.prompt_logprobs is None:
            return None
        return [None, *map(self._logprobs, self.request.prompt_scores)]

    def advance(self, output: Output) -> Delta:
        params, sample, finish_reason = self.params, output.sample, output.finish_reason
        token = sample.token if sample else None
        self.generated += sample is not None
        offset = self._detokenizer.length
        text = self._detokenizer.feed(
            self._bytes(token, is_stop=finish_reason == "stop"),
            final=finish_reason is not None,
            may_stop=self.generated > params.min_tokens,
            is_hidden=token is not None and self._is_hidden(token),
        )
        is_cut = finish_reason != "stop" or bool(self._detokenizer.stopped_by)
        stop_reason: int | str | None = self._detokenizer.stopped_by
        if stop_reason:
            finish_reason = "stop"
        elif finish_reason == "stop" and token in (params.stop_token_ids or ()):
            stop_reason = token
        logprobs = (
            self._logprobs(sample) if sample and params.reported_logprobs is not None else None
        )
        if self._parser:
            parts = self._parser.feed(text, final=finish_reason is not None, is_cut=is_cut)
        else:
            parts = [Part("content", text)] if text else []
        return Delta(self, text, token, offset, logprobs, finish_reason, stop_reason, parts)

    def fail(self, reason: str) -> Delta:
        self.failure = reason
        return Delta(self, "", None, self._detokenizer.length, None, "error", None)

    def _bytes(self, token: int | None, *, is_stop: bool) -> bytes:
        params = self.params
        if token is None or not params.detokenize:
            return b""
        if is_stop and not params.include_stop_str_in_output:
            return b""
        return self._tokenizer.token_bytes(token)

    def _is_hidden(self, token: int) -> bool:
        if not (self.params.skip_special_tokens and token in self._tokenizer.special_ids):
            return False
        return self._tokenizer.token_text(token) not in self._markup

    def _logprobs(self, sample: Sample) -> Logprobs:
        ranked = [(sample.rank, (sample.token, sample.logprob)), *enumerate(sample.top, start=1)]
        ranked += [(rank, (token, logprob)) for token, logprob, rank in sample.named]
        spell = self._tokenizer.token_text if self.params.detokenize else lambda token: None
        return {token: Logprob(logprob, rank, spell(token)) for rank, (token, logprob) in ranked}
