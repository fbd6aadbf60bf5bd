"""vLLM's /score, and /rerank as vLLM, Jina and Cohere have it."""

from typing import Any

from fastapi import Response
from pydantic import AliasChoices, Field

from plancha.errors import RequestError
from plancha.server.protocols.pooling import MAX_INPUTS, PoolingBody, PoolingReply, numbers_response
from plancha.server.service import Service
from plancha.text.choice import Delta
from plancha.text.generator import MAX_CHARACTERS_PER_TOKEN
from plancha.text.pooling import Pair, pair_up


class PairsBody(PoolingBody):
    max_tokens_per_query: int = Field(0, ge=0)
    max_tokens_per_doc: int = Field(0, ge=0)

    def shortened(self, service: Service, pairs: list[Pair]) -> list[Pair]:
        generator = service.generator

        def cut(text: str, most: int) -> str:
            # Beyond the context, it would be refused or truncated anyway.
            most = min(most, generator.engine.max_model_len + 1)
            trimmed = text[: most * MAX_CHARACTERS_PER_TOKEN]
            return generator.tokenizer.first_tokens(trimmed, most) if most else text

        if len(pairs) > MAX_INPUTS:
            return pairs  # to be refused
        queries = {query: cut(query, self.max_tokens_per_query) for query in dict(pairs)}
        return [(queries[query], cut(text, self.max_tokens_per_doc)) for query, text in pairs]


class ScoreBody(PairsBody):
    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))


class RerankBody(PairsBody):
    query: str
    documents: str | list[Any]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64)

    def text_of(self, document: object) -> object:
        if not isinstance(document, dict):
            return document
        if not all(isinstance(document.get(name), str) for name in self.rank_fields):
            raise RequestError(
                f"each document needs text in {', '.join(self.rank_fields)}", "documents"
            )
        return "\n".join(document[name] for name in dict.fromkeys(self.rank_fields))


class ScoreReply(PoolingReply):
    def __init__(self, service: Service, body: ScoreBody) -> None:
        pairs = pair_up(body.queries, body.documents)
        super().__init__(service, body, "score", body.shortened(service, pairs))

    def whole(self, deltas: list[Delta]) -> Response:
        scores = enumerate(self.job.scores())
        data = ({"index": index, "object": "score", "score": score} for index, score in scores)
        return numbers_response(self.heading("score") | {"data": data})


class RerankReply(PoolingReply):
    body: RerankBody

    def __init__(self, service: Service, body: RerankBody) -> None:
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        self._pairs = pair_up(body.query, list(map(body.text_of, given)))
        super().__init__(service, body, "score", body.shortened(service, self._pairs))

    def whole(self, deltas: list[Delta]) -> Response:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self._pairs[index][1]}} if self.body.return_documents else {})
            for index, score in ranked(self.job.scores())[: self.body.top_n or None]
        ]
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        fields = {"id": f"rerank-{self.id}", "model": self.model, "usage": usage}
        return numbers_response(fields | {"results": results})


def ranked(scores: list[float]) -> list[tuple[int, float]]:
    """With their indices, the best first, and of equals the earliest."""
    return sorted(enumerate(scores), key=lambda each: -each[1])
