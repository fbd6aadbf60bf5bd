"""`truncation: "auto"`: dropping the oldest of a conversation, to leave room for the answer."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from plancha.server.errors import Json
from plancha.server.protocols.block_request import measure_prompt
from plancha.server.protocols.prompts import MAX_MESSAGES, mark_images
from plancha.server.protocols.schemas import ChatBody
from plancha.server.service import Service
from plancha.text.messages import normalise

_USUAL_ANSWER_TOKENS = 8192
_INSTRUCTIONS = ("system", "developer")
# Each try renders and tokenizes a prompt, so sizes closer than this are not told apart.
_SIZE_RATIO = 1.03


def truncate(service: Service, chat: ChatBody) -> ChatBody:
    mark_images(service, chat)
    context = service.generator.engine.max_model_len
    asked = chat.max_tokens or min(_USUAL_ANSWER_TOKENS, context // 4)
    room = max(min(asked, context // 2), chat.min_tokens or 0)
    limit = min(context - room, service.options.max_input_tokens or context)

    def fits(messages: list[Json]) -> bool:
        return len(messages) <= MAX_MESSAGES and measure_prompt(service, chat, messages) <= limit

    starts = _starts(chat.messages)[::-1]
    # A message takes at least a token, so no more than `limit` of them are ever rendered.
    if len(starts) <= limit and fits(chat.messages):
        return chat

    def newest(count: int) -> list[Json]:
        return _from(chat.messages, starts[count - 1]) if starts else chat.messages

    kept = _largest(newest, min(len(starts), limit), fits)
    if kept is None and chat.pictures:  # cutting their text would cut through the images' marks
        kept = newest(1)
    if kept is None:
        last = list(map(normalise, newest(1)))
        longest = max(len(message["content"]) for message in last)
        # If even that fails, the instructions and tools are to blame, and they are never cut.
        kept = _largest(partial(_ends, last), longest, fits) or last
    return chat.model_copy(update={"messages": kept})


def _largest(
    build: Callable[[int], list[Json]], most: int, fits: Callable[[list[Json]], bool]
) -> list[Json] | None:
    """What `build` makes of the largest size from 1 to `most` that fits."""
    steps = math.ceil(math.log(most or 1, _SIZE_RATIO))
    sizes = sorted({min(most, math.ceil(_SIZE_RATIO**step)) for step in range(steps + 1)})
    count = bisect_left(sizes, True, key=lambda size: not fits(build(size)))
    return build(sizes[count - 1]) if count else None


def _starts(messages: list[Json]) -> list[int]:
    """Where the conversation can begin without parting a call from its result."""
    answered_at = {message.get("tool_call_id"): at for at, message in enumerate(messages)}
    starts, waits_until = [], -1
    for at, message in enumerate(messages):
        if at > waits_until and message["role"] in ("user", "assistant"):
            starts.append(at)
        for call in message.get("tool_calls", ()):
            waits_until = max(waits_until, answered_at.get(call["id"], -1))
    return starts


def _from(messages: list[Json], start: int) -> list[Json]:
    """The messages from `start` on, with all instructions and the user's that began the turn."""
    asked = max((at for at in range(start + 1) if messages[at]["role"] == "user"), default=start)
    return [
        message
        for at, message in enumerate(messages)
        if at >= start or at == asked or message["role"] in _INSTRUCTIONS
    ]


def _ends(messages: list[Json], characters: int) -> list[Json]:
    return [
        each if each["role"] in _INSTRUCTIONS else each | {"content": each["content"][-characters:]}
        for each in messages
    ]
