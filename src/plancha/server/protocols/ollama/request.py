"""Ollama's requests, in the terms of OpenAI's."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, StrictInt

from plancha.errors import RequestError, brief
from plancha.server.config import duration
from plancha.server.errors import Json
from plancha.server.protocols.schemas import Body
from plancha.server.service import Service

logger = logging.getLogger(__name__)

_RENAMED = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_SAME = {
    "frequency_penalty",
    "min_p",
    "presence_penalty",
    "seed",
    "stop",
    "temperature",
    "top_k",
    "top_p",
}
# Ways of sampling that are not implemented, each with the values that turn it off.
_NEUTRAL: dict[str, tuple[object, ...]] = {"mirostat": (0,), "tfs_z": (1,), "typical_p": (1,)}
# These say how to load a model, or what to drop from a prompt that is too long, which is refused.
_IDLE = {
    *("embedding_only", "f16_kv", "logits_all", "low_vram", "main_gpu", "mirostat_eta"),
    *("mirostat_tau", "num_batch", "num_ctx", "num_gpu", "num_keep", "num_thread", "numa"),
    *("penalize_newline", "repeat_last_n", "use_mlock", "use_mmap", "vocab_only"),
}


class KeepAlive(BaseModel):
    keep_alive: Annotated[
        float | None, BeforeValidator(lambda x: x if x is None else duration(x))
    ] = None


class OllamaBody(Body):
    stream: bool = True
    options: dict[str, Any] = Field(default_factory=dict)
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def usual_fields(self, service: Service) -> Json:
        local = service.offer.local
        fields: Json = {"model": self.model, "stream": self.stream}
        fields |= _sampling(local.options if local else {}, is_strict=False) | _sampling(
            self.options
        )
        if (most := fields.get("max_tokens")) is not None and type(most) is int:
            # Below zero there is no limit, and clients send a large number to mean the same.
            fields["max_tokens"] = (
                most if 0 < most <= service.generator.engine.max_model_len else None
            )
        if self.format:
            fields["structured_outputs"] = (
                {"json_object": True} if self.format == "json" else {"json": self.format}
            )
        return fields

    def chat_fields(self, service: Service, messages: list[Json]) -> Json:
        local = service.offer.local
        if local and local.system and messages[0].get("role") != "system":
            messages = [{"role": "system", "content": local.system}, *messages]
        fields = self.usual_fields(service) | {"messages": _turns(messages)}
        if isinstance(self.think, bool):
            fields["chat_template_kwargs"] = {"enable_thinking": self.think}
        if messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls"):
            fields |= {"add_generation_prompt": False, "continue_final_message": True}
        return fields | {
            "reasoning_effort": self.think if isinstance(self.think, str) else None,
            "include_reasoning": self.think is not False,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }


class ChatBody(OllamaBody):
    messages: list[Json] = Field(default_factory=list)
    tools: list[Json] | None = None


class GenerateBody(OllamaBody):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: list[StrictInt] = Field(default_factory=list)
    suffix: str = ""
    template: str = ""
    images: list[Any] = Field(default_factory=list)

    def check(self) -> None:
        for name in ("suffix", "template"):
            if getattr(self, name):
                raise RequestError(f"{name} is not supported", name)
        if self.images and (self.raw or self.context):
            raise RequestError(
                "images cannot go with a raw prompt or a context; use /api/chat", "images"
            )
        if self.raw and (self.system or self.context):
            raise RequestError("a raw prompt cannot have a system prompt or a context", "raw")


def _sampling(options: Mapping[str, Any], *, is_strict: bool = True) -> Json:
    """A Modelfile's options are not the client's fault, so what they ask in vain is only logged."""
    given = {name: value for name, value in options.items() if value is not None}
    fields = {_RENAMED.get(name, name): given[name] for name in given.keys() & {*_SAME, *_RENAMED}}
    neutral = _NEUTRAL
    if given.get("repeat_last_n") == 0:
        fields["repetition_penalty"] = 1
    elif given.get("repeat_penalty", 1) != 1:  # here it applies to the whole text
        neutral = _NEUTRAL | {"repeat_last_n": (-1,)}
    for name in given.keys() - _SAME - _RENAMED.keys():
        if given[name] not in neutral[name] if name in neutral else name not in _IDLE:
            message = f"the option {brief(name)} is not supported (it was {brief(given[name])})"
            if is_strict:
                raise RequestError(message, "options")
            logger.warning("In the Modelfile, %s", message)
    return fields


def _turns(messages: list[Json]) -> list[Json]:
    """Ollama's calls may have no ids, so a result is matched to its call by the tool's name."""
    turns, unanswered = [], dict[str, object]()
    for number, message in enumerate(messages):
        turn: Json = {key: message.get(key) for key in ("role", "content", "tool_call_id")}
        turn |= {"reasoning": message.get("thinking"), "name": message.get("tool_name")}
        if images := message.get("images"):
            if not (isinstance(images, list) and all(isinstance(each, str) for each in images)):
                raise RequestError("images must be a list of texts in base64", "messages")
            urls = (x if x.startswith("data:") else f"data:;base64,{x}" for x in images)
            parts = [{"type": "image_url", "image_url": url} for url in urls]
            turn["content"] = [*parts, turn["content"] or ""]
        if calls := message.get("tool_calls"):
            if not (isinstance(calls, list) and all(isinstance(each, dict) for each in calls)):
                raise RequestError("tool_calls must be a list of objects", "messages")
            turn["tool_calls"] = [
                call | {"id": str(call.get("id") or f"c{number:04}n{at:03}")}
                for at, call in enumerate(calls)
            ]
            unanswered = {call["id"]: _name_of(call) for call in turn["tool_calls"]}
        elif turn["role"] == "tool" and not turn["tool_call_id"]:
            fitting = (key for key, name in unanswered.items() if turn["name"] in (None, name))
            turn["tool_call_id"] = next(fitting, None)
        unanswered.pop(str(turn["tool_call_id"]), None)
        turns.append(turn)
    return turns


def _name_of(call: Json) -> object:
    called = call.get("function")
    return called.get("name") if isinstance(called, dict) else None
