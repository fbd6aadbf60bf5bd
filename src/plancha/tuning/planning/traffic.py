"""The requests to plan for: made up from their lengths, or read from a trace."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

from plancha.bench.workloads import OUTPUT_KEYS, request_body
from plancha.errors import PlanchaError
from plancha.text.generator import Generator
from plancha.toolkit.numerals import possible_counts, read_count, shown_marks
from plancha.toolkit.tables import Json, Record, errors_at, read_records, warn_of_rows
from plancha.tuning.planning.simulation import Job
from plancha.tuning.planning.times import span_of

logger = logging.getLogger(__name__)

_PROMPT_KEYS = (
    "prompt_tokens",
    "input_tokens",
    "input_length",
    "input_len",
    "context_tokens",
    "contexttokens",
    "request_tokens",
)
# What each of Mooncake's hash_ids stands for.
_HASHED_TOKENS = 512


def random_ids(length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(1 << 16), k=length)


def synthetic_jobs(count: int, prompt: int, output: int, shared: int) -> list[Job]:
    if shared >= prompt:
        raise PlanchaError("the shared tokens are a part of the prompt, so they must be fewer")
    return [
        Job(random_ids(shared, "") + random_ids(prompt - shared, at), output) for at in range(count)
    ]


def read_traffic(path: Path) -> list[Record]:
    records = read_records(path, ("prompt", "timestamp", *_PROMPT_KEYS, *OUTPUT_KEYS))
    if not records:
        raise PlanchaError(f"{path} has no requests")
    return records


def mean_rate(records: Sequence[Record]) -> float | None:
    if not (span := span_of(records)):
        return None
    logger.info("The trace has %d requests in %g seconds", len(records), span)
    return (len(records) - 1) / span


def traced_jobs(records: Sequence[Record], generator: Generator, context: int) -> list[Job]:
    jobs, empty, cut = [], [], []
    keys = {*_PROMPT_KEYS, *OUTPUT_KEYS}
    cells = (fields[key] for _, fields in records for key in keys & fields.keys())
    shown = shown_marks(map(possible_counts, cells))
    for place, fields in records:
        with errors_at(place):
            length, output = (_count(fields, each, shown) for each in (_PROMPT_KEYS, OUTPUT_KEYS))
        job = _job(place, fields, length, output, generator, context)
        if not (job and job.prompt):
            empty.append(f"{place} asks nothing, and is left out")
            continue
        _check_fit(place, len(job.prompt), context)
        if job.output > (room := context - len(job.prompt)):
            cut.append(
                f"{place}: an output of {job.output} tokens is cut to the {room} that the context "
                "has room for; give the lengths that replies really had"
            )
        # Logs have requests that failed, with no output. Their prompts still took a step.
        jobs.append(job._replace(output=min(max(1, job.output), room)))
    if not jobs:
        raise PlanchaError("the trace has no requests")
    warn_of_rows(empty)
    warn_of_rows(cut)
    return jobs


def repeated(jobs: Sequence[Job], count: int) -> list[Job]:
    """`count` jobs, cycling through a short trace. No lap hits the cache of an earlier one."""
    return [jobs[at % len(jobs)]._replace(cache=b"%d" % (at // len(jobs))) for at in range(count)]


def _job(
    place: str,
    fields: Json,
    length: int | None,
    output: int | None,
    generator: Generator,
    context: int,
) -> Job | None:
    if length is not None and not fields.keys() & {"prompt", "messages"}:
        if output is None:
            raise PlanchaError(f"{place} has a prompt's length, but no output_tokens")
        _check_fit(place, length, context)
        hashes = fields.get("hash_ids") or []
        if not isinstance(hashes, list):
            raise PlanchaError(f"{place}: hash_ids must be a JSON list")
        prompt = [
            t
            for each in hashes[: length // _HASHED_TOKENS + 1]
            for t in random_ids(_HASHED_TOKENS, each)
        ]
        return Job((prompt + random_ids(length - len(prompt), place))[:length], output)
    if not fields.keys() & {"prompt", "messages", "conversations", "body"}:
        raise PlanchaError(f"{place} has no prompt, and no prompt_tokens")
    lengths = dict.fromkeys(OUTPUT_KEYS, output if output is None else max(1, output))
    if not (body := request_body(fields | lengths, place)):
        return None
    with errors_at(place):
        return Job(_tokens(body, generator), body["max_tokens"])


def _tokens(body: Json, generator: Generator) -> list[int]:
    if "messages" in body:
        return generator.encode(
            generator.template.render(body["messages"]), add_special_tokens=False
        )
    if isinstance(body["prompt"], str):
        return generator.encode(body["prompt"], add_special_tokens=True)
    return generator.engine.inputs.checked_ids(body["prompt"], "prompt")


def _check_fit(place: str, length: int, context: int) -> None:
    if length >= context:
        raise PlanchaError(f"{place} has {length} tokens, and a replica's context is {context}")


def _count(fields: Json, keys: Sequence[str], shown: set[str]) -> int | None:
    return next((read_count(key, fields[key], shown) for key in keys if key in fields), None)
