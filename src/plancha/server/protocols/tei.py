"""Text Embeddings Inference's /embed, /rerank, /predict and /info."""

from importlib import metadata
from typing import Any, Literal, Self

from fastapi import Response
from pydantic import model_validator

from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.pooling import (
    MAX_INPUTS,
    PoolingReply,
    TruncatingBody,
    numbers_response,
)
from plancha.server.protocols.prompts import list_prompts
from plancha.server.protocols.schemas import Prompts
from plancha.server.protocols.scores import ranked
from plancha.server.protocols.truncation import prompt_room
from plancha.server.service import Service
from plancha.text.choice import Delta
from plancha.text.pooling import Input, pair_up


class TeiBody(TruncatingBody):
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"
    raw_scores: bool = False

    @model_validator(mode="after")
    def _in_usual_terms(self) -> Self:
        self.truncation_side = "left" if self.truncation_direction.lower() == "left" else "right"
        if self.use_activation is None:
            self.use_activation = not self.raw_scores
        return self


class InputsBody(TeiBody):
    inputs: Prompts


class RerankBody(TeiBody):
    query: str
    texts: list[str]
    return_text: bool = False


class EmbedReply(PoolingReply):
    def __init__(self, service: Service, body: InputsBody) -> None:
        super().__init__(
            service, body, "embed", list_prompts(body.inputs, "inputs", most=MAX_INPUTS)
        )

    def whole(self, deltas: list[Delta]) -> Response:
        return numbers_response(self.job.result(each).tolist() for each in self.choices)


class RerankReply(PoolingReply):
    body: RerankBody

    def __init__(self, service: Service, body: RerankBody) -> None:
        super().__init__(service, body, "score", pair_up(body.query, body.texts))

    def whole(self, deltas: list[Delta]) -> list[Json]:
        return [
            {"index": index, "score": score}
            | ({"text": self.body.texts[index]} if self.body.return_text else {})
            for index, score in ranked(self.job.scores())
        ]


class PredictReply(PoolingReply):
    """One input is a text, or a list of one or two. Only a list of such lists is a batch."""

    def __init__(self, service: Service, body: InputsBody) -> None:
        given = body.inputs
        self._is_batch = isinstance(given, list) and all(isinstance(each, list) for each in given)
        super().__init__(
            service, body, "classify", list(map(_sequence, given if self._is_batch else [given]))
        )

    def whole(self, deltas: list[Delta]) -> Any:
        labels = self.service.generator.pooler.labels
        predictions = [
            [{"score": score, "label": labels[at]} for at, score in ranked(scores.tolist())]
            for scores in map(self.job.result, self.choices)
        ]
        return predictions if self._is_batch else predictions[0]


def _sequence(given: object) -> Input:
    match given:
        case str(text) | [str(text)]:
            return text
        case [str(first), str(second)]:
            return first, second
    raise RequestError("inputs must be a text, a pair, or a list of lists of one or two", "inputs")


def info(service: Service) -> Json:
    generator, options = service.generator, service.options
    labels = generator.pooler.labels
    kind: Json = {
        "embedding": {"pooling": generator.pooler.modes[0].replace("lasttoken", "last_token")}
    }
    if labels:
        names = {
            "id2label": dict(enumerate(labels)),
            "label2id": {x: at for at, x in enumerate(labels)},
        }
        kind = {"reranker" if len(labels) == 1 else "classifier": names}
    return {
        "model_id": service.offer.name,
        "model_sha": None,
        "model_dtype": "float32",  # of its activations
        "model_type": kind,
        "max_concurrent_requests": options.max_num_queued_reqs,
        "max_input_length": prompt_room(service, 0),
        "max_batch_tokens": generator.engine.config.step_tokens,
        "max_batch_requests": generator.engine.config.max_num_seqs,
        "max_client_batch_size": MAX_INPUTS,
        "auto_truncate": options.auto_truncate,
        "tokenization_workers": 1,
        "version": metadata.version("plancha"),
    }
