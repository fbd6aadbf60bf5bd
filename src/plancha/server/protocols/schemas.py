"""Request bodies. Unknown fields are ignored, as routers add their own; unmet ones are refused."""

import json
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    StrictInt,
    WithJsonSchema,
    model_validator,
)

from plancha.engine.params import SamplingParams, StructuredOutputsParams
from plancha.errors import RequestError, brief

# Fields of OpenAI's or vLLM's that would change the answer, with the values that would not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "ec_transfer_params": ({},),
    "function_call": ("none",),
    "functions": ([],),
    "guided_whitespace_pattern": (),
    "is_3d_lora_weight": (False,),
    "logits_processors": ([],),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "return_token_offsets": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    "web_search_options": (),
}
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"structured_outputs"}
_FORMS = [field.name for field in fields(StructuredOutputsParams)]

_ONE_PROMPT = [{"type": "string"}, {"type": "array", "items": {"type": "integer", "minimum": 0}}]
# Checked by hand, as a union's own errors would not say what is wrong.
Prompts = Annotated[
    Any,
    WithJsonSchema({"anyOf": [*_ONE_PROMPT, {"type": "array", "items": {"anyOf": _ONE_PROMPT}}]}),
]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        given = {name: value for name, value in values.items() if value is not None}
        for name, harmless in _UNSUPPORTED.items():
            if name in given and given[name] not in harmless:
                raise RequestError(f"{name} is not supported (it was {brief(given[name])})", name)
        return cls.model_validate(given)


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class KvTransfer(BaseModel):
    """`kv_transfer_params`, which a proxy sends to split prefill from decode."""

    do_remote_decode: bool | None = None
    remote_host: str | None = Field(default=None, max_length=256)
    remote_port: int | None = None
    # The prompt as the prefill server had it, which takes the place of the body's.
    prompt_token_ids: list[StrictInt] | None = Field(default=None, min_length=1)
    prompt_features: None = None  # of images and audio


class PromptBody(Body):
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    request_id: str | None = Field(None, max_length=512)


class SamplingFields(BaseModel):
    """Sampling parameters. One left out takes the model's default, or else SamplingParams'."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    allowed_token_ids: list[StrictInt] | None = None
    bad_words: list[str] | None = None
    repetition_detection: dict[str, int] | None = None


class GenerationBody(PromptBody, SamplingFields):
    prompt_logprobs: int | None = None
    logprob_token_ids: list[StrictInt] | None = None
    kv_transfer_params: KvTransfer = KvTransfer()
    use_beam_search: bool = False
    length_penalty: float = Field(1, ge=-10, le=10)

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    # vLLM has retired these, but its clients have not.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    structural_tag: Any = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    stream_interval: int = Field(1, ge=1)
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # left out, it is as the server's flag says

    @model_validator(mode="after")
    def _check_stream_options(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream to be true")
        return self

    def sampling_params(self, defaults: dict[str, Any], **overrides: Any) -> SamplingParams:
        given = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.use_beam_search:  # which draws nothing, so n is free
            overrides["temperature"] = 1
        if self.logprob_token_ids:  # which are reported in place of the likeliest
            overrides["logprobs"] = 0
        return SamplingParams(**defaults | given | overrides, structured_outputs=self._form())

    def _form(self) -> StructuredOutputsParams | None:
        asked = [
            (key, value)
            for key, value in (self.structured_outputs or {}).items()
            if value not in (None, False)
        ]
        asked += [(key, getattr(self, f"guided_{key}", None)) for key in _FORMS]
        asked.append(("structural_tag", self.structural_tag))
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object"}:
                asked.append(("json_object", True))
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                asked.append(("json", schema))
            case {"type": "structural_tag"}:
                asked.append(("structural_tag", json.dumps(self.response_format)))
            case other:
                raise RequestError(
                    f"response_format must be text, json_object, structural_tag, "
                    "or json_schema with a schema, "
                    f"not {brief(other)}",
                    "response_format",
                )
        asked = [
            (key, value)
            for key, value in asked
            if value is not None and key != "disable_any_whitespace"
        ]
        for key, _ in asked:
            if key not in _FORMS:
                raise RequestError(f"{brief(key)} is not supported", "structured_outputs")
        if len(asked) > 1:
            raise RequestError(
                "only one kind of structured output can be asked for", "structured_outputs"
            )
        return StructuredOutputsParams(**dict(asked)) if asked else None


class CompletionBody(GenerationBody):
    prompt: Prompts
    suffix: str = ""
    logprobs: int | None = Field(None, ge=-1)
    thinking_token_budget: Literal[-1] | None = None  # only a chat has reasoning


class Conversation(Body):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    _pictures: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def pictures(self) -> dict[str, Any]:
        """Those that its messages have marks for. Its copies share them, so each is read once."""
        return self._pictures


class ChatBody(GenerationBody, Conversation):
    add_special_tokens: bool = False
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: StrictInt | None = Field(None, ge=-1)  # -1 is no limit
    return_prompt_text: bool = False

    @property
    def names_one_tool(self) -> bool:
        return isinstance(self.tool_choice, dict) and "function" in self.tool_choice
