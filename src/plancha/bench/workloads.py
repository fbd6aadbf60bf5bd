"""What to send: synthetic workloads, and traces from files."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from plancha.errors import PlanchaError, brief
from plancha.toolkit.tables import Json, json_records, lowered, read_unfenced, warn_of_rows

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
OUTPUT_KEYS = (
    "max_tokens",
    "max_completion_tokens",
    "output_tokens",
    "output_len",
    "output_length",
    "completion_tokens",
    "generated_tokens",
    "generatedtokens",
    "response_tokens",
)
_USUAL_OUTPUT = 128
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Workload:
    """A synthetic load. Prompts are random ids, so lengths are exact and no cache hits by luck."""

    clients: int
    prompt: int
    output: int
    rate: Literal["decode", "prefill", "throughput"]  # which figure stands for it
    prefix: int = 0  # more prompt tokens, common to all and sent once beforehand

    @property
    def length(self) -> int:
        return self.prefix + self.prompt + self.output

    def bodies(self, count: int, seed: str, vocabulary: int) -> list[Json]:
        """Request bodies: a short one to warm the server and the prefix, then `count` to time."""

        def ids(rng: random.Random, length: int) -> list[int]:
            # The lowest ids are special tokens and bytes.
            return [rng.randrange(vocabulary // 30, vocabulary) for _ in range(length)]

        prefix, rng = ids(random.Random(0), self.prefix), random.Random(seed)
        sizes = [(8, 2)] + [(self.prompt, self.output)] * count
        return [
            {"prompt": prefix + ids(rng, own), "max_tokens": output, "ignore_eos": True}
            for own, output in sizes
        ]


WORKLOADS = {
    "solo": Workload(1, 32, 128, "decode"),
    "prefill": Workload(1, 1024, 1, "prefill"),
    "chat16": Workload(16, 128, 128, "throughput"),
    "agent16": Workload(16, 32, 64, "throughput", prefix=2048),
    "deep": Workload(1, 4096, 64, "decode"),
    "long": Workload(1, 10_240, 16, "prefill"),
}


def read_trace(path: Path) -> list[Json]:
    """Request bodies from JSON Lines or a JSON list, in OpenAI's shapes or in ShareGPT's."""
    bodies = {
        place: request_body(each, place) for place, each in json_records(read_unfenced(path), path)
    }
    if not any(bodies.values()):
        raise PlanchaError(f"{path} has no requests")
    warn_of_rows(
        [f"{place} asks nothing, and is left out" for place in bodies if not bodies[place]]
    )
    return list(filter(None, bodies.values()))


def request_body(record: object, place: str) -> Json | None:
    fields = lowered(record, place)
    if isinstance(fields.get("body"), dict):  # a line of OpenAI's batch files
        fields = lowered(fields["body"], place)
    length = next((fields[key] for key in OUTPUT_KEYS if key in fields), None)
    if isinstance(length, float) and length.is_integer():  # as pandas writes a column with gaps
        length = int(length)
    if length is not None and not (type(length) is int and length > 0):
        raise PlanchaError(
            f"{place}: the output's length must be a positive whole number, not {brief(length)}"
        )
    if (ignores_end := fields.get("ignore_eos", False)) not in (True, False):
        raise PlanchaError(f"{place}: ignore_eos must be true or false, not {brief(ignores_end)}")
    match fields:
        case {"prompt": str() | [int(), *_]}:
            body = {"prompt": fields["prompt"]}
        case {"messages": [_, *_]}:
            body = {"messages": fields["messages"]}
        case {"conversations": [*turns]}:
            return _first_exchange([lowered(turn, place) for turn in turns], length, place)
        case _:
            raise PlanchaError(f"{place} has no prompt, messages or conversations")
    return body | {
        "max_tokens": length or _USUAL_OUTPUT,
        "ignore_eos": bool(ignores_end),
    }


def _first_exchange(turns: list[Json], length: int | None, place: str) -> Json | None:
    """A request for a ShareGPT record's first question, sized by its answer, or None."""
    messages: list[Json] = []
    for turn in turns:
        role, text = (
            str(turn.get("from", turn.get("role"))).lower(),
            turn.get("value", turn.get("content")),
        )
        if not isinstance(text, str):
            raise PlanchaError(f"{place} has a turn with no text")
        if (role := _ROLES.get(role, role)) != "assistant":
            messages.append({"role": role, "content": text})
        elif messages:
            length = length or len(text) // _CHARACTERS_PER_TOKEN + 1
            return {"messages": messages, "max_tokens": length, "ignore_eos": True}
    return {"messages": messages, "max_tokens": length or _USUAL_OUTPUT} if messages else None
