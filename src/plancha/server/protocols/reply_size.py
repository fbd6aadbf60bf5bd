"""Limits on the parts of a reply that cost far more to write out than to ask for."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from plancha.engine.config import SchedulerConfig
from plancha.engine.params import SamplingParams
from plancha.errors import RequestError
from plancha.server.service import Service
from plancha.text.choice import Choice, Delta

# Each is about what a second of CPU and 200 MB can turn into JSON.
MAX_REPLY_LOGPROBS = 250_000
MAX_ECHO_BYTES = 8_000_000
# A token that has logprobs costs about as much as two of its alternatives.
_OWN = 2


def check_echo(size: int) -> None:
    """Refuse too large an echo. `size` is the prompt's bytes, times how often it is echoed."""
    if size > MAX_ECHO_BYTES:
        raise RequestError(
            f"the reply would repeat {size} bytes of prompt, and the limit is {MAX_ECHO_BYTES}",
            "echo",
        )


def check_prompt_logprobs(service: Service, choices: Sequence[Choice]) -> int:
    """Refuse too many prompt logprobs, and return how many more the reply has room for."""
    count = sum(
        each.request.prompt_length * (each.params.prompt_logprobs + _OWN)
        for each in choices
        if each.params.prompt_logprobs is not None
    )
    if count > (limit := _limit(service)):
        raise RequestError(
            f"the reply would have {count} logprobs of prompts, and the limit is {limit}",
            "prompt_logprobs",
        )
    return limit - count


def check_output_logprobs(choices: Sequence[Choice], room: int, interval: int | None) -> None:
    """Refuse output that is sure to outgrow its room. A stream holds an interval's at a time."""
    params, tokens = choices[0].params, 0
    for choice in choices:
        most = choice.request.max_length - choice.request.prompt_length
        tokens += min(most, interval or (most if params.ignore_eos else params.min_tokens))
    if tokens * _per_token(params) > room:
        raise _too_many(room)


async def within(room: int, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Delta, None]:
    """The deltas of an unstreamed reply, or an error once their logprobs outgrow its room."""
    count = 0
    async with aclosing(deltas):
        async for delta in deltas:
            if (count := count + _per_token(delta.choice.params)) > room:
                raise _too_many(room)
            yield delta


def _per_token(params: SamplingParams) -> int:
    if params.reported_logprobs is None:
        return 0
    return _OWN + params.reported_logprobs + len(params.logprob_token_ids or ())


def _limit(service: Service) -> int:
    """The most logprobs in one reply. It grows with --max-logprobs."""
    usual = SchedulerConfig.max_logprobs
    return MAX_REPLY_LOGPROBS * max(usual, service.generator.engine.inputs.max_logprobs) // usual


def _too_many(room: int) -> RequestError:
    return RequestError(
        f"the output has more than {room} logprobs, "
        "which is the limit unless it is streamed in small chunks",
        "logprobs",
    )
