"""/v1/embeddings."""

import base64
import json
import time
from collections.abc import Iterable
from typing import Any, Literal, cast

from fastapi import Response
from pydantic import AliasChoices, Field
from pydantic_core import to_json

from plancha.cooperation import checkpoint
from plancha.engine.pooling import PoolingRequest
from plancha.errors import RequestError
from plancha.server.errors import Json
from plancha.server.protocols.prompts import list_prompts, render
from plancha.server.protocols.reply import Reply
from plancha.server.protocols.schemas import Conversation, PromptBody, Prompts
from plancha.server.protocols.truncation import encode_all
from plancha.server.protocols.vector_bytes import Dtype, Endianness, vector_bytes
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.weights.formats import Floats


class EmbeddingBody(PromptBody):
    input: Prompts = None
    messages: list[Any] | None = None  # a conversation, or a list of them
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    padding: Literal["do_not_pad"] = "do_not_pad"
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: Dtype = "float32"
    endianness: Endianness = "native"
    dimensions: int | None = Field(None, ge=1)
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize")
    )

    def conversations(self) -> list[Conversation]:
        """The conversations in `messages` or in `input`. Text and token ids have none."""
        match self.input if self.messages is None else self.messages:
            case [[dict(), *_], *_] as batch:
                given = list_prompts(batch, "messages")
            case [dict(), *_] as messages:
                given = [messages]
            case _ if self.messages is None:
                return []
            case _:
                raise RequestError("messages must be a list of messages, or of lists", "messages")
        options = self.model_dump(include=Conversation.model_fields.keys() - {"messages"})
        return [Conversation(messages=messages, **options) for messages in given]


class EmbeddingReply(Reply):
    body: EmbeddingBody

    def __init__(self, service: Service, body: EmbeddingBody) -> None:
        generator, pooler = service.generator, service.options.pooler_config
        if (body.input is None) == (body.messages is None):
            raise RequestError("give either input or messages", "input")
        width = generator.engine.backend.layers[-1].weight.columns
        if (body.dimensions or 0) > width:
            raise RequestError(f"dimensions must be at most this model's {width}", "dimensions")
        if conversations := body.conversations():
            prompts: Iterable[Any] = (render(service, each)[1] for each in conversations)
            body.add_special_tokens &= "add_special_tokens" in body.model_fields_set
        else:
            prompts = list_prompts(body.input, "input")
        adapter = service.adapter(body.model)
        mean = pooler["pooling_type"] == "MEAN" if "pooling_type" in pooler else None
        choices = [
            generator.prepare_pooling(
                each.tokens, mean, adapter=adapter, salt=body.cache_salt, priority=body.priority
            )
            for each in encode_all(service, body, prompts, output=0, side="right")
        ]
        super().__init__(service, body, choices)
        self._normalise = (
            pooler.get("normalize", True) if body.use_activation is None else body.use_activation
        )

    def whole(self, deltas: list[Delta]) -> Response:
        tokens = sum(choice.request.prompt_length for choice in self.choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        fields: Json = {"id": f"embd-{self.id}", "created": int(time.time()), "model": self.model}
        if self.body.encoding_format in ("bytes", "bytes_only"):
            return self._binary(fields | {"usage": usage})
        fields["usage"] = usage | {"completion_tokens": 0, "completion_tokens_details": None}
        # There may be millions of floats. This writes them fast, and holds one vector's at a time.
        fields["data"] = (
            {"index": index, "object": "embedding", "embedding": self._spelled(choice)}
            for index, choice in enumerate(self.choices)
        )
        return Response(to_json(fields | {"object": "list"}), media_type="application/json")

    def embedding(self, choice: Choice) -> Floats:
        checkpoint()
        request = cast(PoolingRequest, choice.request)
        return request.embedding(self.body.dimensions, normalise=self._normalise)

    def _bytes(self, choice: Choice) -> bytes:
        return vector_bytes(self.embedding(choice), self.body.embed_dtype, self.body.endianness)

    def _spelled(self, choice: Choice) -> Any:
        if self.body.encoding_format == "float":
            return self.embedding(choice).tolist()
        return base64.b64encode(self._bytes(choice)).decode()

    def _binary(self, fields: Json) -> Response:
        vectors, headers = list(map(self._bytes, self.choices)), {}
        if self.body.encoding_format == "bytes":
            size = len(vectors[0])
            form = self.body.model_dump(include={"embed_dtype", "endianness"})
            form["shape"] = self.embedding(self.choices[0]).shape
            places = [
                {"index": index, "start": index * size, "end": (index + 1) * size} | form
                for index in range(len(vectors))
            ]
            headers["metadata"] = json.dumps(fields | {"data": places})
        return Response(b"".join(vectors), headers=headers, media_type="application/octet-stream")
