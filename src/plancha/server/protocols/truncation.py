"""A request's prompts as tokens, within the server's limits."""

from collections.abc import Iterable, Iterator

from plancha.errors import PromptTooLongError, RequestError
from plancha.server.protocols.schemas import PromptBody
from plancha.server.service import Service
from plancha.text.truncation import Prompt, Truncation, encode_prompt

MAX_REQUEST_TOKENS = 1 << 22  # prompt tokens times n, as each choice has a list of its own


class TokenCount:
    def __init__(self, service: Service, copies: int = 1) -> None:
        self._most, self._copies, self._total = service.options.max_input_tokens, copies, 0

    def add(self, length: int) -> None:
        if (most := self._most) and length > most:
            raise PromptTooLongError(
                f"the prompt has {length} tokens, and the limit is {most}", length, most
            )
        self._total += length * self._copies
        if self._total > MAX_REQUEST_TOKENS:
            raise RequestError(
                f"the prompts' tokens times n={self._copies} are over the limit of "
                f"{MAX_REQUEST_TOKENS}",
                "prompt",
            )


def prompt_room(service: Service, output: int) -> int:
    room = service.generator.engine.max_model_len - output
    return min(room, service.options.max_input_tokens or room)


def encode_all(
    service: Service,
    body: PromptBody,
    prompts: Iterable[str | list[int]],
    *,
    output: int,
    copies: int = 1,
) -> Iterator[Prompt]:
    """Tokenize and truncate prompts. `output` is the room to leave."""
    room, count = prompt_room(service, output), TokenCount(service, copies)
    truncation = Truncation.of(body.truncate_prompt_tokens, room, body.truncation_side or "left")
    for given in prompts:
        prompt = encode_prompt(service.generator, given, truncation, adds=body.add_special_tokens)
        count.add(len(prompt.tokens))
        yield prompt
