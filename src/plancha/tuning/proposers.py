"""Two sources of schedules to try: a built-in search, and a language model."""

import json
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from plancha.backends.cpu.schedule import KNOBS
from plancha.toolkit.endpoint import Endpoint
from plancha.tuning.tune import Lesson, Trial

logger = logging.getLogger(__name__)


class SearchProposer:
    """A local search: it applies what has helped, then varies each setting that has not hurt."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._due: list[str] = []

    def propose(
        self, parent: Trial, lessons: Sequence[Lesson], count: int
    ) -> Iterator[Mapping[str, Any]]:
        own = asdict(parent.schedule)
        ranked = sorted(lessons, key=lambda lesson: lesson.speedup)
        helpful = {
            name: value
            for each in ranked
            if each.speedup > 1
            for name, value in each.change.items()
        }
        harmful = [each.change for each in ranked if each.speedup < 1]
        if not helpful.items() <= own.items():
            yield helpful
            count -= 1
        for _ in range(count):
            self._due = self._due or self._rng.sample(list(KNOBS), len(KNOBS))
            name = self._due.pop()
            others = [value for value in KNOBS[name][1] if value != own[name]]
            yield {
                name: self._rng.choice([v for v in others if {name: v} not in harmful] or others)
            }


class ModelProposer:
    """Asks a language model. Its answers are only read as JSON, and checked before use."""

    def __init__(self, endpoint: Endpoint, context: str) -> None:
        self._endpoint = endpoint
        self._context = context
        self._calls = 0

    def propose(
        self, parent: Trial, lessons: Sequence[Lesson], count: int
    ) -> list[Mapping[str, Any]]:
        facts = {
            "settings": {
                name: {"meaning": meaning, "values": values}
                for name, (meaning, values) in KNOBS.items()
            },
            "current schedule": asdict(parent.schedule),
            "its speed against the defaults, by kind of step": {
                k: round(v, 2) for k, v in parent.speedups.items()
            },
            "earlier changes": [
                {"change": each.change, "speedup": round(each.speedup, 2)} for each in lessons
            ],
        }
        prompt = (
            f"We are tuning the CPU kernels of an LLM server. {self._context}\n"
            f"{json.dumps(facts)}\n"
            f"Propose {count} different changes that may make it faster, each of one setting, as "
            '{"changes": [{"setting": NAME, "value": NUMBER}, ...]}.'
        )
        self._calls += 1
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "seed": self._calls,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "changes", "schema": _schema(count)},
            },
        }
        reply = self._endpoint.post("/chat/completions", body)
        try:
            text = reply["choices"][0]["message"]["content"]
            changes = json.loads(text[text.index("{") : text.rindex("}") + 1])["changes"]
            return [{change["setting"]: change["value"]} for change in changes[:count]]
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            logger.warning("Passing over an answer that is not the JSON that was asked for")
            return []


def _schema(count: int) -> dict[str, Any]:
    def record(**properties: object) -> dict[str, Any]:
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties),
            "additionalProperties": False,
        }

    options = [
        record(setting={"enum": [name]}, value={"enum": values})
        for name, (_, values) in KNOBS.items()
    ]
    return record(
        changes={"type": "array", "items": {"anyOf": options}, "minItems": count, "maxItems": count}
    )
