"""Cohere's /v2/embed."""

from typing import Literal

from fastapi import Response
from pydantic import Field

from plancha.server.protocols.pooling import PoolingBody, PoolingReply, numbers_response
from plancha.server.service import Service
from plancha.text.choice import Delta
from plancha.text.truncation import Truncation

# The names that a model's prompts may have, for each of Cohere's types of input.
_PROMPT_NAMES = {"search_query": ["query"], "search_document": ["document", "passage"]}


class EmbedBody(PoolingBody):
    texts: list[str]
    input_type: str = ""
    embedding_types: list[Literal["float"]] = Field(default_factory=list)
    dimensions: int | None = Field(None, ge=1, validation_alias="output_dimension")
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: int | None = Field(None, ge=1)

    def truncation(self, room: int, by_default: bool) -> Truncation | None:
        if self.truncate == "NONE" or not (self.truncate or self.max_tokens or by_default):
            return None
        side = "left" if self.truncate == "START" else "right"
        return Truncation(min(room, self.max_tokens or room), side)

    def how_to_truncate(self) -> str:
        return "truncate set to END"


class EmbedReply(PoolingReply):
    def __init__(self, service: Service, body: EmbedBody) -> None:
        names = [body.input_type, *_PROMPT_NAMES.get(body.input_type, ())]
        body.prompt_name = next(filter(service.generator.pooler.prompts.__contains__, names), None)
        super().__init__(service, body, "embed", body.texts)

    def whole(self, deltas: list[Delta]) -> Response:
        return numbers_response(
            {
                "id": f"embd-{self.id}",
                "response_type": "embeddings_by_type",
                "embeddings": {"float": (self.job.result(each).tolist() for each in self.choices)},
                "meta": {
                    "api_version": {"version": "2"},
                    "billed_units": {"input_tokens": self.tokens},
                },
            }
        )
