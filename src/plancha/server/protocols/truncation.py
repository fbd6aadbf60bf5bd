"""A prompt's tokens, cut to a length if its request asks for that."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from plancha.errors import PromptTooLongError, RequestError
from plancha.server.protocols.schemas import PromptBody
from plancha.server.service import Service
from plancha.text.generator import MAX_CHARACTERS_PER_TOKEN, Generator
from plancha.text.tokenizer import Tokenizer

MAX_REQUEST_TOKENS = 1 << 22  # prompt tokens times n, as each choice has a list of its own
# A text is trimmed to no less than this, so that the tokens that are kept lie far from the cut.
_LEAST_TRIMMED_TOKENS = 1024


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None  # if the tokens are all of a text
    shown: slice | None = None  # of a text that was cut, the tokens that the tokenizer did not add


def encode_all(
    service: Service,
    body: PromptBody,
    prompts: Iterable[str | list[int]],
    *,
    output: int,
    copies: int = 1,
    side: str = "left",
) -> Iterator[Prompt]:
    """Tokenize and truncate prompts. `output` is the room to leave, and `side` the default side."""
    generator, most, total = service.generator, service.options.max_input_tokens, 0
    if (kept := body.truncate_prompt_tokens) == -1:
        room = generator.engine.max_model_len - output
        kept = max(1, min(room, most or room))
    if kept is not None and kept < 1:
        raise RequestError(
            "truncate_prompt_tokens must be positive or -1", "truncate_prompt_tokens"
        )
    side, adds = body.truncation_side or side, body.add_special_tokens
    for given in prompts:
        if not isinstance(given, str):
            prompt = _cut(given, kept, side) if kept else Prompt(given)
        elif kept:
            prompt = _cut_text(generator, given, kept, side, adds=adds)
        else:
            prompt = Prompt(generator.encode(given, add_special_tokens=adds, must_fit=True), given)
        length = len(prompt.tokens)
        if most and length > most:
            raise PromptTooLongError(
                f"the prompt has {length} tokens, and the limit is {most}", length, most
            )
        if (total := total + length * copies) > MAX_REQUEST_TOKENS:
            raise RequestError(
                f"the prompts' tokens times n={copies} are over the limit of {MAX_REQUEST_TOKENS}",
                "prompt",
            )
        yield prompt


def _cut_text(generator: Generator, text: str, kept: int, side: str, *, adds: bool) -> Prompt:
    """Truncate a text without tokenizing what lies far beyond the tokens that are kept."""
    reach = min(max(kept, _LEAST_TRIMMED_TOKENS), generator.engine.max_model_len)
    size = reach * MAX_CHARACTERS_PER_TOKEN
    trimmed = text[-size:] if side == "left" else text[:size]
    tokens = generator.encode(trimmed, add_special_tokens=adds)
    if len(tokens) <= kept and len(text) <= size:
        return Prompt(tokens, text)
    return _cut(tokens, kept, side, *(added_tokens(generator.tokenizer) if adds else ()))


def _cut(tokens: list[int], kept: int, side: str, before: int = 0, after: int = 0) -> Prompt:
    """Truncate tokens, keeping those added around the text, such as BOS, if they all fit."""
    if before + after > (kept := min(kept, len(tokens))):
        before = after = 0
    head = before if side == "left" else kept - after
    return Prompt(
        tokens[:head] + tokens[len(tokens) - kept + head :], shown=slice(before, kept - after)
    )


@cache
def added_tokens(tokenizer: Tokenizer) -> tuple[int, int]:
    """How many tokens, such as BOS, the tokenizer puts before and after any text."""
    bare, framed = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    before = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return before, len(framed) - len(bare) - before
