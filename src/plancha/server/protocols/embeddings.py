"""/v1/embeddings, and vLLM's /pooling and /classify."""

import base64
import json
from itertools import accumulate, pairwise
from typing import Any, Literal

from fastapi import Response

from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.pooling import InputBody, PoolingReply, numbers_response
from plancha.server.protocols.vector_bytes import Dtype, Endianness, vector_bytes
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.pooling import Input, Task, own_task

_LANGCHAIN_ADVICE = (
    "LangChain's OpenAIEmbeddings sends tiktoken's ids "
    "unless it has check_embedding_ctx_length=False"
)


class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Dtype = "float32"
    endianness: Endianness = "native"


class PoolingRouteBody(EmbeddingBody):
    task: Literal["embed", "classify", "token_embed", "token_classify"] | None = None


class EmbeddingReply(PoolingReply):
    body: EmbeddingBody
    prefix, kind, key = "embd", "embedding", "embedding"

    def __init__(self, service: Service, body: EmbeddingBody, task: Task = "embed") -> None:
        inputs = body.inputs(service)
        if body.add_special_tokens:
            _check_ids(service, inputs)
        super().__init__(service, body, task, inputs)

    def whole(self, deltas: list[Delta]) -> Response:
        fields = self.heading(self.prefix)
        if self.body.encoding_format in ("bytes", "bytes_only"):
            return self._binary(fields)
        data = (
            {"index": index, "object": self.kind, self.key: self._spelled(choice)}
            for index, choice in enumerate(self.choices)
        )
        return numbers_response(fields | {"data": data})

    def _spelled(self, choice: Choice) -> Any:
        values = self.job.result(choice)
        if self.body.encoding_format == "float":
            return values.tolist()
        return base64.b64encode(
            vector_bytes(values, self.body.embed_dtype, self.body.endianness)
        ).decode()

    def _binary(self, fields: Json) -> Response:
        arrays, headers = list(map(self.job.result, self.choices)), {}
        parts = [vector_bytes(each, self.body.embed_dtype, self.body.endianness) for each in arrays]
        if self.body.encoding_format == "bytes":
            form = self.body.model_dump(include={"embed_dtype", "endianness"})
            places = [
                {"index": index, "start": start, "end": end, "shape": arrays[index].shape} | form
                for index, (start, end) in enumerate(
                    pairwise(accumulate(map(len, parts), initial=0))
                )
            ]
            headers["metadata"] = json.dumps(fields | {"data": places})
        return Response(b"".join(parts), headers=headers, media_type="application/octet-stream")


class PoolingRouteReply(EmbeddingReply):
    prefix, kind, key = "pool", "pooling", "data"

    def __init__(self, service: Service, body: PoolingRouteBody) -> None:
        super().__init__(service, body, body.task or own_task(service.generator))


class ClassifyReply(PoolingReply):
    def __init__(self, service: Service, body: InputBody) -> None:
        super().__init__(service, body, "classify", body.inputs(service))

    def whole(self, deltas: list[Delta]) -> Response:
        labels = self.service.generator.pooler.labels
        data = (
            {
                "index": at,
                "label": labels[int(x.argmax())],
                "probs": x.tolist(),
                "num_classes": len(x),
            }
            for at, x in enumerate(map(self.job.result, self.choices))
        )
        return numbers_response(self.heading("classify") | {"data": data})


def _check_ids(service: Service, inputs: list[Input]) -> None:
    """Another tokenizer's ids would give vectors that look sound and mean nothing."""
    generator = service.generator
    frame = generator.tokenizer.frame
    for index, ids in enumerate(inputs):
        if not (ids and isinstance(ids, list)):
            continue
        try:
            generator.engine.inputs.checked_ids(ids, "input")
        except RequestError as error:
            raise RequestError(
                f"{error} (at index {index}). {_LANGCHAIN_ADVICE}", "input"
            ) from None
        is_framed = (
            ids[: len(frame.before)] == frame.before
            and ids[len(ids) - len(frame.after) :] == frame.after
        )
        if generator.engine.inputs.is_encoder and not is_framed:
            raise RequestError(
                f"the token ids at index {index} lack this model's special tokens, so they seem to "
                f"be another tokenizer's. {_LANGCHAIN_ADVICE}. "
                "If they are meant, set add_special_tokens to false",
                "input",
            )
