"""Text Generation Inference's /generate, /generate_stream and /info."""

from collections.abc import AsyncGenerator, Iterator
from importlib import metadata
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from plancha.engine.params import MAX_STOP_STRINGS
from plancha.server.errors import Json, tgi_error
from plancha.server.protocols.prompts import prepare
from plancha.server.protocols.reply import Reply, clamped
from plancha.server.protocols.reply_size import check_prompt_logprobs, within
from plancha.server.protocols.schemas import Body, CompletionBody
from plancha.server.service import Service
from plancha.text.choice import Delta
from plancha.text.outputs import Logprob


class Grammar(BaseModel):
    type: Literal["json", "json_schema", "regex"]
    value: Any

    def form(self) -> Json:
        if self.type == "json_schema" and isinstance(self.value, dict):
            return {"json": self.value.get("schema", self.value)}
        return {"regex" if self.type == "regex" else "json": self.value or ""}


class Parameters(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    adapter_id: str | None = None
    decoder_input_details: bool | None = None
    details: bool | None = None
    do_sample: bool | None = None
    frequency_penalty: float | None = None
    grammar: Grammar | None = None
    max_new_tokens: int | None = None
    repetition_penalty: float | None = None
    return_full_text: bool | None = None
    seed: int | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_n_tokens: NonNegativeInt | None = None
    top_p: float | None = None
    truncate: int | None = None
    # Only the values that ask for nothing are supported.
    best_of: Literal[1] | None = None
    typical_p: None = None
    watermark: Literal[False] | None = None


class GenerateBody(Body):
    inputs: str
    parameters: Parameters = Parameters()
    stream: bool = False


class GenerateReply(Reply):
    def __init__(self, service: Service, body: GenerateBody, *, stream: bool | None = None) -> None:
        """Without `stream` the body decides, and a whole reply is in a list, as at TGI's root."""
        self._given = given = body.parameters
        self._is_listed = stream is None
        self._lead = body.inputs if given.return_full_text else ""
        self._deltas: list[Delta] = []
        # TGI is greedy unless something asks for sampling.
        is_sampled = (
            given.do_sample or given.top_k or given.top_p or given.temperature not in (None, 1)
        )
        fields = given.model_dump(exclude={"grammar"}) | {
            "model": body.model,
            "prompt": body.inputs,
            "stream": body.stream if stream is None else stream,
            "max_tokens": given.max_new_tokens,
            "temperature": given.temperature if is_sampled else 0,
            "logprobs": given.top_n_tokens or 0,
            "prompt_logprobs": 0 if given.decoder_input_details else None,
            "structured_outputs": given.grammar and given.grammar.form(),
            "truncate_prompt_tokens": given.truncate,
            "include_stop_str_in_output": True,
        }
        completion = CompletionBody.parse(fields)
        params = completion.sampling_params({"max_tokens": None})
        super().__init__(service, completion, prepare(service, completion, body.inputs, params))
        self._room = check_prompt_logprobs(service, self.choices)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        return super().deltas() if self.is_streamed else within(self._room, super().deltas())

    def whole(self, deltas: list[Delta]) -> Any:
        self._deltas = deltas
        result: Json = {"generated_text": self._text()}
        if self._given.details or self._given.decoder_input_details:
            sample = [delta for delta in deltas if delta.token is not None]
            result["details"] = self._details() | {
                "prefill": self._prefill(),
                "tokens": list(map(self._sampled, sample)),
            }
            if self._given.top_n_tokens:
                result["details"]["top_tokens"] = list(map(self._top, sample))
        return [result] if self._is_listed else result

    def events(self, delta: Delta) -> Iterator[Json]:
        self._deltas.append(delta)
        has_details = delta.finish_reason and self._given.details
        event = {
            "index": len(self._deltas),
            "token": self._sampled(delta),
            "generated_text": self._text() if delta.finish_reason else None,
            "details": self._details() if has_details else None,
        }
        yield event | ({"top_tokens": self._top(delta)} if self._given.top_n_tokens else {})

    def failure(self, error: Exception) -> Json:
        return tgi_error(error)[1]

    def _text(self) -> str:
        return self._lead + "".join(delta.text for delta in self._deltas)

    def _details(self) -> Json:
        last, request = self._deltas[-1], self.choices[0].request
        reason = "stop_sequence" if last.stop_reason else "eos_token"
        return {
            "finish_reason": reason if last.finish_reason == "stop" else "length",
            "generated_tokens": sum(delta.token is not None for delta in self._deltas),
            "input_length": request.prompt_length,
            "seed": request.sampling.seed if request.sampling.temperature else None,
        }

    def _prefill(self) -> list[Json]:
        [choice] = self.choices
        scored = zip(choice.prompt_token_ids, choice.prompt_logprobs() or (), strict=False)
        return [self._token(token, scores[token] if scores else None) for token, scores in scored]

    def _sampled(self, delta: Delta) -> Json | None:
        if delta.token is None or not delta.logprobs:
            return None
        token = self._token(delta.token, delta.logprobs[delta.token])
        # A stream's clients join these, so they must be whole characters.
        return token if token["special"] and not delta.text else token | {"text": delta.text}

    def _top(self, delta: Delta) -> list[Json]:
        ranked = sorted((delta.logprobs or {}).items(), key=lambda item: item[1].rank)
        return [self._token(*item) for item in ranked[: self._given.top_n_tokens]]

    def _token(self, token: int, score: Logprob | None) -> Json:
        tokenizer = self.service.generator.tokenizer
        return {
            "id": token,
            "text": tokenizer.token_text(token),
            "logprob": score and clamped(score),
            "special": token in tokenizer.special_ids,
        }


def info(service: Service) -> Json:
    context = service.generator.engine.max_model_len
    return {
        "model_id": service.options.names[0],
        "model_sha": None,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": service.options.max_num_queued_reqs,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STOP_STRINGS,
        "max_top_n_tokens": service.generator.engine.inputs.max_logprobs,
        "max_input_tokens": min(context - 1, service.options.max_input_tokens or context),
        "max_total_tokens": context,
        "router": "plancha",
        "version": metadata.version("plancha"),
    }
