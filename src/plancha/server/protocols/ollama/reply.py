"""/api/chat, /api/generate, /api/embed and /api/embeddings."""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from datetime import UTC, datetime

from fastapi import Response

from plancha.errors import RequestError
from plancha.server.errors import Json, ollama_error
from plancha.server.protocols import schemas
from plancha.server.protocols.ollama.request import ChatBody, GenerateBody
from plancha.server.protocols.pooling import PoolingReply, TruncatingBody, numbers_response
from plancha.server.protocols.prompts import chat_prompt, prepare, prepare_chat
from plancha.server.protocols.reply import Reply, clamped
from plancha.server.protocols.reply_size import check_prompt_logprobs, within
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta
from plancha.text.outputs import Logprob


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat().replace("+00:00", "Z")


class _Generated(Reply):
    streams_lines = True

    def __init__(
        self, service: Service, body: schemas.GenerationBody, choices: Sequence[Choice]
    ) -> None:
        super().__init__(service, body, choices)
        self._shows_thinking = getattr(body, "include_reasoning", True)
        self._calls: list[tuple[str, list[str]]] = []
        self._tokens: list[int] = []

    def deltas(self) -> AsyncGenerator[Delta, None]:
        room = check_prompt_logprobs(self.service, self.choices)
        return super().deltas() if self.is_streamed else within(room, super().deltas())

    def whole(self, deltas: list[Delta]) -> Json:
        return self._chunk(deltas) | self._ending(deltas[-1])

    def events(self, delta: Delta) -> Iterator[Json]:
        chunk = self._chunk([delta])
        # Some clients take nothing but the counts from the last line.
        if (
            any(kind != "arguments" for kind, _ in delta.parts)
            or delta.logprobs
            or (delta.finish_reason and self._calls)
        ):
            yield chunk
        if delta.finish_reason:
            yield self._chunk([]) | self._ending(delta)

    def failure(self, error: Exception) -> Json:
        return ollama_error(error)[1]

    def said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        more = {"thinking": thinking, "tool_calls": calls}
        message = {"role": "assistant", "content": content}
        return {"message": message | {key: value for key, value in more.items() if value}}

    def _chunk(self, deltas: Sequence[Delta]) -> Json:
        texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        for kind, text in (part for delta in deltas for part in delta.parts):
            if kind == "call":
                self._calls.append((text, []))
            else:
                (self._calls[-1][1] if kind == "arguments" else texts[kind]).append(text)
        self._tokens += [delta.token for delta in deltas if delta.token is not None]
        calls = [
            {
                "id": f"call_{uuid.uuid4().hex[:8]}",
                "function": {
                    "index": at,
                    "name": name,
                    "arguments": json.loads("".join(pieces) or "{}"),
                },
            }
            for at, (name, pieces) in enumerate(
                self._calls if deltas and deltas[-1].finish_reason else ()
            )
        ]
        said = self.said(
            "".join(texts["content"]), "".join(texts["reasoning"]) * self._shows_thinking, calls
        )
        scores = [
            self._scored(x.token, x.logprobs) for x in deltas if x.logprobs and x.token is not None
        ]
        fields = {"model": self.model, "created_at": timestamp(), **said, "done": False}
        return fields | ({"logprobs": scores} if scores else {})

    def _scored(self, token: int, scores: dict[int, Logprob]) -> Json:
        def entry(token: int) -> Json:
            spelled = self.service.generator.tokenizer.token_bytes(token)
            text = spelled.decode(errors="replace")
            return {"token": text, "logprob": clamped(scores[token]), "bytes": list(spelled)}

        best = sorted(scores, key=lambda each: scores[each].rank)[: self.choices[0].params.logprobs]
        return entry(token) | {"top_logprobs": list(map(entry, best))}

    def _ending(self, last: Delta) -> Json:
        [choice] = self.choices
        timings = self.service.runner.metrics.requests.timings(choice) or {}
        return {
            "done": True,
            "done_reason": "length" if last.finish_reason == "length" else "stop",
            "total_duration": int((time.monotonic() - choice.arrived) * 1e9),
            "load_duration": 0,
            "prompt_eval_count": choice.request.prompt_length,
            # Clients divide by these two.
            "prompt_eval_duration": max(1, int(timings.get("time_to_first_token_ms", 0) * 1e6)),
            "eval_count": len(self._tokens),
            "eval_duration": max(1, int(timings.get("generation_time_ms", 0) * 1e6)),
        }


class ChatReply(_Generated):
    def __init__(self, service: Service, body: ChatBody) -> None:
        fields = body.chat_fields(service, body.messages) | {"tools": body.tools or None}
        chat = schemas.ChatBody.parse(fields)
        super().__init__(service, chat, prepare_chat(service, chat))


class GenerateReply(_Generated):
    def __init__(self, service: Service, body: GenerateBody) -> None:
        body.check()
        generator = service.generator
        self._is_raw = body.raw or not (generator.template.source or body.images)
        self._has_context = not (self._is_raw or body.images)
        if self._is_raw:
            logprobs = body.top_logprobs if body.logprobs else None
            fields = body.usual_fields(service) | {"prompt": body.prompt, "logprobs": logprobs}
            completion = schemas.CompletionBody.parse(fields)
            params = completion.sampling_params({"max_tokens": None} | generator.defaults)
            if body.system or body.context:
                raise RequestError(
                    "with no chat template, there is no place for a system prompt or a context"
                )
            super().__init__(service, completion, prepare(service, completion, body.prompt, params))
            return
        turns = [("system", body.system)] * bool(body.system) + [("user", body.prompt)]
        messages: list[Json] = [{"role": role, "content": text} for role, text in turns]
        messages[-1]["images"] = body.images
        chat = schemas.ChatBody.parse(body.chat_fields(service, messages))
        if body.context:
            earlier = generator.engine.inputs.checked_ids(body.context, "context")
            text = chat_prompt(service, chat)[1].removeprefix(
                generator.template.special_tokens.get("bos_token", "")
            )
            new = generator.encode(text, add_special_tokens=False, must_fit=True)
            chat.kv_transfer_params = schemas.KvTransfer(prompt_token_ids=earlier + new)
        super().__init__(service, chat, prepare_chat(service, chat))

    def said(self, content: str, thinking: str, calls: list[Json]) -> Json:
        return {"response": content} | ({"thinking": thinking} if thinking else {})

    def _ending(self, last: Delta) -> Json:
        context = (
            {"context": self.choices[0].prompt_token_ids + self._tokens}
            if self._has_context
            else {}
        )
        return super()._ending(last) | context


class EmbedBody(TruncatingBody):
    input: str | list[str] = ""


class EmbeddingsBody(TruncatingBody):
    prompt: str = ""


class EmbedReply(PoolingReply):
    def __init__(self, service: Service, body: EmbedBody) -> None:
        body.use_activation = True
        super().__init__(
            service, body, "embed", [body.input] if isinstance(body.input, str) else body.input
        )

    def whole(self, deltas: list[Delta]) -> Response:
        return numbers_response(
            {
                "model": self.model,
                "embeddings": (self.job.result(each).tolist() for each in self.choices),
                "total_duration": int((time.monotonic() - self.choices[0].arrived) * 1e9),
                "load_duration": 0,
                "prompt_eval_count": self.tokens,
            }
        )


class EmbeddingsReply(PoolingReply):
    """The older route, whose vector is not scaled."""

    def __init__(self, service: Service, body: EmbeddingsBody) -> None:
        body.use_activation = False
        super().__init__(service, body, "embed", [body.prompt])

    def whole(self, deltas: list[Delta]) -> Response:
        return numbers_response({"embedding": self.job.result(self.choices[0]).tolist()})
