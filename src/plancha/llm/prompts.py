"""The forms in which the Python API takes prompts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from plancha.errors import RequestError, brief, naming_index
from plancha.text.generator import Generator
from plancha.text.messages import Message
from plancha.text.pooling import Input
from plancha.text.template import ChatTemplate
from plancha.text.truncation import Truncation

Prompt = str | Sequence[int] | Mapping[str, Any]

_TOKENIZATION_KEYS = {
    "add_special_tokens",
    "max_length",
    "truncate_prompt_tokens",
    "truncation",
    "truncation_side",
}


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


@dataclass(frozen=True)
class Chat:
    template: ChatTemplate
    messages: Sequence[Message]
    options: Mapping[str, Any]

    def render(self, generator: Generator) -> str:
        return generator.render(self.messages, self.template, **self.options)


def listed(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    is_one = isinstance(prompts, str | Mapping) or (len(prompts) and type(prompts[0]) is int)
    return cast(Sequence[Prompt], [prompts] if is_one else prompts)


def text_or_tokens(prompt: Prompt) -> str | list[int]:
    match prompt:
        case {"multi_modal_data": dict(media)} if media:
            raise RequestError("multi_modal_data is not supported; give images to `chat`")
        case {"prompt_token_ids": [*tokens]} | [*tokens]:
            return tokens
        case str(text) | {"prompt": str(text)}:
            return text
    raise RequestError(f"a prompt must be text or a list of token ids, not {brief(prompt)}")


def pooling_inputs(prompts: Prompt | Sequence[Prompt]) -> list[Input]:
    with naming_index(len(prompts := listed(prompts)) > 1) as numbered:
        return list(map(text_or_tokens, numbered(prompts)))


def truncation_of(
    asked: int | None, tokenization: Mapping[str, Any] | None, room: int, side: str
) -> Truncation | None:
    """`tokenization` is vLLM's `tokenization_kwargs`, which has its own words and transformers'."""
    given = tokenization or {}
    if unknown := given.keys() - _TOKENIZATION_KEYS:
        raise RequestError(f"tokenization_kwargs cannot have {brief(min(unknown))}")
    if (side := given.get("truncation_side") or side) not in ("left", "right"):
        raise RequestError(f"truncation_side must be left or right, not {brief(side)}")
    if given.get("truncation"):
        asked = given.get("max_length", -1)
    return Truncation.of(given.get("truncate_prompt_tokens", asked), room, side)
