"""A prompt's tokens, cut to a length if its request asks for that."""

from dataclasses import dataclass
from typing import NamedTuple

from plancha.errors import RequestError, brief
from plancha.text.generator import MAX_CHARACTERS_PER_TOKEN, Generator
from plancha.text.images import ImageText

# A text is trimmed to no less than this, so that the tokens that are kept lie far from the cut.
_LEAST_TRIMMED_TOKENS = 1024


class Truncation(NamedTuple):
    kept: int
    side: str  # that is cut off

    @classmethod
    def of(cls, asked: int | None, room: int, side: str) -> "Truncation | None":
        """From `truncate_prompt_tokens`, where -1 stands for as many as there is room for."""
        if asked is not None and (type(asked) is not int or (asked < 1 and asked != -1)):
            raise RequestError(
                f"truncate_prompt_tokens must be positive or -1, not {brief(asked)}",
                "truncate_prompt_tokens",
            )
        return None if asked is None else cls(max(1, room) if asked == -1 else asked, side)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None  # if the tokens are all of a text
    shown: slice | None = None  # of a text that was cut, the tokens that the tokenizer did not add


def encode_prompt(
    generator: Generator, given: str | list[int], truncation: Truncation | None, *, adds: bool
) -> Prompt:
    """`adds` is whether a text gains the tokenizer's special tokens."""
    if not isinstance(given, str):
        return _cut(given, truncation) if truncation else Prompt(given)
    if not truncation:
        return Prompt(generator.encode(given, add_special_tokens=adds, must_fit=True), given)
    if isinstance(given, ImageText):
        whole = encode_prompt(generator, given, None, adds=adds)
        if len(whole.tokens) > truncation.kept:
            raise RequestError("a prompt with images cannot be truncated", "truncate_prompt_tokens")
        return whole
    # What lies far beyond the tokens that are kept is not tokenized.
    reach = min(max(truncation.kept, _LEAST_TRIMMED_TOKENS), generator.engine.max_model_len)
    size = reach * MAX_CHARACTERS_PER_TOKEN
    trimmed = given[-size:] if truncation.side == "left" else given[:size]
    tokens = generator.encode(trimmed, add_special_tokens=adds)
    if len(tokens) <= truncation.kept and len(given) <= size:
        return Prompt(tokens, given)
    frame = generator.tokenizer.frame
    return _cut(tokens, truncation, adds * len(frame.before), adds * len(frame.after))


def _cut(tokens: list[int], truncation: Truncation, before: int = 0, after: int = 0) -> Prompt:
    """Truncate tokens, keeping those added around the text, such as BOS, if they all fit."""
    if before + after > (kept := min(truncation.kept, len(tokens))):
        before = after = 0
    head = before if truncation.side == "left" else kept - after
    return Prompt(
        tokens[:head] + tokens[len(tokens) - kept + head :], shown=slice(before, kept - after)
    )
