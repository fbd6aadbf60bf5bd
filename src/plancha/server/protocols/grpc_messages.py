"""The requests and replies of gRPC's Generate. Replies have token ids, and no text."""

from collections.abc import Iterator, Sequence
from typing import Any

from smg_grpc_proto.generated import vllm_engine_pb2 as messages

from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.prompts import prepare
from plancha.server.protocols.reply_size import check_prompt_logprobs
from plancha.server.protocols.schemas import CompletionBody
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import Logprobs

_SUPPORTED = {"request_id", "tokenized", "text", "sampling_params", "stream", "data_parallel_rank"}


class GrpcReply:
    def __init__(self, service: Service, request: Any) -> None:
        if others := {field.name for field, _ in request.ListFields()} - _SUPPORTED:
            raise RequestError(f"{min(others)} is not supported")
        prompt = (
            list(request.tokenized.input_ids) if request.HasField("tokenized") else request.text
        )
        body = CompletionBody.parse(_fields(request.sampling_params) | {"prompt": prompt})
        self._is_streamed = request.stream
        self.choices = prepare(service, body, prompt, body.sampling_params({"max_tokens": None}))
        self._params = self.choices[0].params
        check_prompt_logprobs(service, self.choices)
        self._deltas: dict[Choice, list[Delta]] = {choice: [] for choice in self.choices}

    def messages(self, delta: Delta) -> Iterator[Any]:
        deltas = self._deltas[delta.choice]
        if delta.token is not None:
            deltas.append(delta)
            if self._is_streamed:
                fields = self._common(delta.choice, [delta], with_prompt=len(deltas) == 1)
                yield messages.GenerateResponse(chunk={"token_ids": [delta.token], **fields})
        if delta.finish_reason:
            fields = self._common(delta.choice, deltas, with_prompt=True)
            if (stop := delta.stop_reason) is not None:
                fields["matched_stop_str" if isinstance(stop, str) else "matched_token_id"] = stop
            ending = {
                "output_ids": [each.token for each in deltas],
                "finish_reason": delta.finish_reason,
            }
            yield messages.GenerateResponse(complete=ending | fields)

    def _common(self, choice: Choice, deltas: Sequence[Delta], *, with_prompt: bool) -> Json:
        fields: Json = {
            "index": self.choices.index(choice),
            "prompt_tokens": choice.request.prompt_length,
            "completion_tokens": len(self._deltas[choice]),
            "cached_tokens": choice.cached_tokens,
        }
        if (count := self._params.logprobs) is not None:
            scored = [(d.token, d.logprobs) for d in deltas if d.token is not None and d.logprobs]
            fields["output_logprobs"] = {
                "token_ids": [token for token, _ in scored],
                "token_logprobs": [scores[token].logprob for token, scores in scored],
                "top_logprobs": [_top(scores, count) for _, scores in scored],
            }
        if with_prompt and (count := self._params.prompt_logprobs) is not None:
            prompt = list(
                zip(choice.prompt_token_ids, choice.prompt_logprobs() or (), strict=False)
            )
            fields["input_logprobs"] = {
                "token_ids": choice.prompt_token_ids,
                "token_logprobs": [{"value": s[token].logprob} if s else {} for token, s in prompt],
                "top_logprobs": [_top(scores or {}, count) for _, scores in prompt],
            }
        return fields


def _fields(params: Any) -> Json:
    """The sampling fields that are set. Most have no presence flag, so zero means the default."""
    fields = {field.name: value for field, value in params.ListFields()}
    for name in fields.keys() & {"stop", "stop_token_ids"}:
        fields[name] = list(fields[name])
    if kind := params.WhichOneof("constraint"):
        value = fields.pop(kind)
        form = "json" if kind == "json_schema" else kind
        fields["structured_outputs"] = {form: list(value.choices) if kind == "choice" else value}
    return fields | {"logit_bias": dict(params.logit_bias)}


def _top(scores: Logprobs, count: int) -> Json:
    ranked = sorted(scores, key=lambda token: scores[token].rank)[:count]
    return {"token_ids": ranked, "values": [scores[token].logprob for token in ranked]}
