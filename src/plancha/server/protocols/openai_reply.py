"""What completions and chat share."""

import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import cache

from fastapi import Response
from pydantic_core import to_json

from plancha.cooperation import checkpoint
from plancha.server.errors import Json
from plancha.server.protocols.reply import Reply, clamped
from plancha.server.protocols.reply_size import check_output_logprobs, check_prompt_logprobs, within
from plancha.server.protocols.schemas import GenerationBody, StreamOptions
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import Logprobs

# vLLM sends these as null, and clients that read an absent one raise.
_ABSENT_FROM_WHOLE = dict.fromkeys(("service_tier", "system_fingerprint", "ec_transfer_params"))
_ABSENT_FROM_DETAILS = dict.fromkeys(("created_cache_tokens", "multimodal_tokens"))


class OpenAiReply(Reply):
    last_frame = b"data: [DONE]\n\n"
    body: GenerationBody
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self,
        service: Service,
        body: GenerationBody,
        choices: Sequence[Choice],
        scored: Sequence[Choice],
    ) -> None:
        """`scored` has a choice for each time that the reply would give a prompt's logprobs."""
        super().__init__(service, body, choices)
        self._room = check_prompt_logprobs(service, scored)
        check_output_logprobs(choices, self._room, body.stream_interval if body.stream else None)
        self.tokenizer = service.generator.tokenizer
        self.indices = {choice: index for index, choice in enumerate(choices)}
        self._one_for_each_prompt = choices[:: choices[0].params.n]
        self._created = int(time.time())
        self._options = body.stream_options or StreamOptions()
        if service.options.enable_force_include_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._is_counted = self._options.include_usage and self._options.continuous_usage_stats
        if (spells_ids := body.return_tokens_as_token_ids) is None:
            spells_ids = service.options.return_tokens_as_token_ids
        self.spell: Callable[[int], str] = cache(
            "token_id:{}".format if spells_ids else self.tokenizer.token_text
        )
        self._unsent: dict[Choice, list[Delta]] = {}  # of the choices that have begun
        self._unfinished = len(choices)
        self._tokens = dict.fromkeys(choices, 0)

    @abstractmethod
    def whole_fields(self, deltas: list[list[Delta]]) -> Json:
        """The response's `choices`, and whatever else depends on the protocol."""

    def opening_fields(self, choice: Choice) -> Json | None:
        """The fields of the chunk that comes before a choice's first token, if there is one."""
        return None

    @abstractmethod
    def chunk_choice(self, deltas: list[Delta], *, is_first: bool) -> Json:
        """A chunk's entry in `choices`, for some deltas of one choice."""

    def deltas(self) -> AsyncGenerator[Delta, None]:
        return super().deltas() if self.is_streamed else within(self._room, super().deltas())

    def whole(self, deltas: list[Delta]) -> Json | Response:
        by_choice: list[list[Delta]] = [[] for _ in self.indices]
        for delta in deltas:
            by_choice[self.indices[delta.choice]].append(delta)
            self._tokens[delta.choice] += delta.token is not None
        usage = self._total_usage()
        usage["completion_tokens_details"] = None
        usage["prompt_tokens_details"] |= _ABSENT_FROM_DETAILS
        if timings := self.service.timings(self.choices):
            timings["time_to_first_content_token_ms"] = None  # only a stream's client has one
        fields = {"usage": usage, "kv_transfer_params": self.handshake(), "metrics": timings}
        envelope = self._envelope(self.whole_object)
        content = envelope | self.whole_fields(by_choice) | fields | _ABSENT_FROM_WHOLE
        params = self.choices[0].params
        if params.reported_logprobs is None and params.prompt_logprobs is None:
            return content
        # This is several times as fast with floats, and the GIL is held until it is done.
        return Response(to_json(content), media_type="application/json")

    def events(self, delta: Delta) -> Iterator[Json]:
        choice = delta.choice
        is_first = choice not in self._unsent
        if is_first and (opening := self.opening_fields(choice)):
            yield self._chunk(choice, opening)
        self._tokens[choice] += delta.token is not None
        self._unfinished -= delta.finish_reason is not None
        unsent = self._unsent.setdefault(choice, [])
        unsent.append(delta)
        if not (is_first or delta.finish_reason or len(unsent) >= self.body.stream_interval):
            return
        fields = {
            "choices": [self.chunk_choice(unsent, is_first=is_first)],
            "kv_transfer_params": delta.finish_reason and self.handshake(),
        }
        yield self._chunk(choice, fields)
        unsent.clear()
        if self._options.include_usage and not self._unfinished:
            last = self._envelope(self.chunk_object) | {"choices": [], "usage": self._total_usage()}
            if timings := self.service.timings(self.choices):
                last["metrics"] = {name: each for name, each in timings.items() if each is not None}
            yield last

    def choice_fields(self, deltas: Sequence[Delta]) -> Json:
        last, tokens = deltas[-1], None
        if self.body.return_token_ids:
            tokens = [delta.token for delta in deltas if delta.token is not None]
        return {
            "index": self.indices[last.choice],
            "finish_reason": last.finish_reason,
            "stop_reason": last.stop_reason,
            "logprobs": None,
            "token_ids": tokens,
            "weight_versions": None,
        }

    def prompt_fields(self, choice: Choice) -> Json:
        tokens = choice.prompt_token_ids if self.body.return_token_ids else None
        fields: Json = {"prompt_token_ids": tokens}
        if (count := self.body.prompt_logprobs) is not None:
            positions = choice.prompt_logprobs() or []
            fields["prompt_logprobs"] = [each and _position(each, count) for each in positions]
        return fields

    def _envelope(self, kind: str) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": kind,
            "created": self._created,
            "model": self.model,
        }

    def _chunk(self, choice: Choice, fields: Json) -> Json:
        chunk = self._envelope(self.chunk_object) | fields
        if self._is_counted:
            chunk["usage"] = _usage([choice], self._tokens[choice])
        return chunk

    def _total_usage(self) -> Json:
        return _usage(self._one_for_each_prompt, sum(self._tokens.values()))


def _position(scores: Logprobs, count: int) -> dict[int, Json]:
    """One position of `prompt_logprobs`: the prompt's own token, and the likeliest there."""
    checkpoint()
    return {
        token: {"logprob": clamped(each), "rank": each.rank, "decoded_token": each.decoded_token}
        for at, (token, each) in enumerate(scores.items())
        if at == 0 or count == -1 or each.rank <= count
    }


def _usage(prompts: Sequence[Choice], generated: int) -> Json:
    prompt_tokens = sum(each.request.prompt_length for each in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }
