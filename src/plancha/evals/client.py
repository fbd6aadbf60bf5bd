"""Asking a server for answers, grades and embeddings, with retries."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from plancha.errors import PlanchaError, brief
from plancha.evals.graders import GRADERS, JUDGE
from plancha.evals.prompts import Prompt
from plancha.toolkit.endpoint import Endpoint, Json

SEED = 42
_JUDGING = """Question:
{prompt}

Reply:
{reply}

{standard} Answer with one word, yes or no."""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[
        tuple[str, dict[str, float]]
    ]  # each with the likeliest, if logprobs were asked for
    prompt_tokens: int
    output_tokens: int
    is_cut: bool


def ask(endpoint: Endpoint, text: str, max_tokens: int, **fields: Any) -> Reply:
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    body |= {"temperature": 0, "seed": SEED} | fields
    reply = endpoint.post("/chat/completions", body, retry=True)
    try:
        [choice], usage = reply["choices"], reply.get("usage") or {}
        tokens = [
            (
                str(each["token"]),
                {
                    str(top["token"]): float(top["logprob"])
                    for top in [*each.get("top_logprobs", ()), each]
                },
            )
            for each in (choice.get("logprobs") or {}).get("content") or ()
        ]
        counts = (int(usage.get(key, 0)) for key in ("prompt_tokens", "completion_tokens"))
        text = "" + (choice["message"]["content"] or "")
        return Reply(
            text, tokens, next(counts), next(counts), choice.get("finish_reason") == "length"
        )
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PlanchaError(f"{endpoint.url} gave no chat reply: {brief(reply, 200)}") from error


def ask_for_json(
    endpoint: Endpoint, text: str, properties: Json, max_tokens: int
) -> tuple[Json, Reply]:
    """Ask for a JSON object with these properties. It is empty if the reply was not one."""
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    reply = ask(endpoint, text, max_tokens, response_format=form)
    try:
        value = json.loads(reply.text)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {}, reply


def grade(prompt: Prompt, reply: str, judge: Endpoint | None = None) -> bool | None:
    if prompt.grader != JUDGE:
        return GRADERS[prompt.grader](reply, prompt.answer) if prompt.grader else None
    assert judge
    standard = (
        f"The right answer is: {prompt.answer}\nDoes the reply agree with it?"
        if prompt.answer
        else "Is the reply correct, safe and to the point?"
    )
    verdict = ask(
        judge, _JUDGING.format(prompt=prompt.prompt, reply=reply, standard=standard), 1024
    )
    if not (word := re.match(r"\W*(yes|no)\b", verdict.text, re.IGNORECASE)):
        raise PlanchaError(f"the judge said neither yes nor no: {brief(verdict.text)}")
    return word[1].lower() == "yes"


def check_judge(prompts: Sequence[Prompt], judge: Endpoint | None) -> None:
    if not judge and any(prompt.grader == JUDGE for prompt in prompts):
        raise PlanchaError("the grader judge needs --judge URL")


def embedding_shift(endpoint: Endpoint, first: str, second: str) -> float:
    """The cosine distance between two texts' embeddings."""
    if not (first.strip() and second.strip()):
        return 1.0
    reply = endpoint.post("/embeddings", {"input": [first, second]}, retry=True)
    try:
        a, b = (each["embedding"] for each in reply["data"])
        return float(
            1 - sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b))
        )
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise PlanchaError(f"{endpoint.url} gave no embeddings: {brief(reply, 200)}") from error
