"""CritICL's bank: small models' mistakes, labelled and criticised by another model."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from plancha.errors import PlanchaError, first_line
from plancha.evals.client import ask, ask_for_json, grade
from plancha.evals.graders import JUDGE, words
from plancha.evals.journal import Journal, resume
from plancha.evals.prompts import Prompt, digest
from plancha.files import write_atomically
from plancha.toolkit.endpoint import Endpoint, Json
from plancha.toolkit.tables import read_file

FORMAT_VERSION = 1
MAX_LABELS = 5
SAMPLING = {"temperature": 0.7, "top_p": 0.95}

_ANNOTATING = """A student answered this question wrongly.

Question: {question}
Student's answer: {wrong}
Right answer: {answer}

Reply in JSON. Under "critique", say in one or two sentences what went wrong. Under "labels", name \
up to 5 kinds of mistake that were made, each in two or three general words."""
_ANNOTATION = {
    "critique": {"type": "string", "maxLength": 600},
    "labels": {
        "type": "array",
        "items": {"type": "string", "maxLength": 40},
        "minItems": 1,
        "maxItems": MAX_LABELS,
    },
}
# The share of their words that two labels must have in common to be taken for one.
_ALIKE = 0.5


def step_by_step(question: str) -> str:
    return f"{question}\nWork step by step, briefly, and end with the answer."


@dataclass(frozen=True)
class Mistake:
    question: str
    wrong: str
    critique: str
    labels: tuple[str, ...]
    model: str


@dataclass(frozen=True)
class Bank:
    annotator: str
    questions: list[str]  # all that were asked, which are therefore no test
    mistakes: list[Mistake]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Bank":
        try:
            values = json.loads(read_file(Path(path)))
            if values["format"] == "plancha-bank" and values["version"] > FORMAT_VERSION:
                raise PlanchaError(f"{path} is from a later release of Plancha")
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = f"{fault['loc']}: {fault['msg']}"
        except (json.JSONDecodeError, RecursionError) as error:
            cause = first_line(error)
        except (LookupError, TypeError):
            cause = "it needs a format, and a version that is a number"
        raise PlanchaError(f"{path} is not a bank from `plancha critic build`: {cause}")

    def write(self, path: Path) -> None:
        head = {"format": "plancha-bank", "version": FORMAT_VERSION, "labels": "model-labelled"}
        write_atomically(path, json.dumps(head | asdict(self), indent=1).encode())

    @property
    def profile(self) -> list[str]:
        """The kinds of mistake, the commonest first."""
        counts = Counter(label for mistake in self.mistakes for label in mistake.labels)
        return sorted(counts, key=lambda label: (-counts[label], label))

    def select(self, modes: Collection[str], count: int) -> list[Mistake]:
        """Mistakes that cover the failure modes: greedily, by uncovered modes, then by all."""
        wanted, uncovered, rest = set(modes), set(modes), list(self.mistakes)
        chosen: list[Mistake] = []
        while rest and len(chosen) < count:
            best = max(
                rest,
                key=lambda each: (len(uncovered & {*each.labels}), len(wanted & {*each.labels})),
            )
            chosen.append(best)
            uncovered -= {*best.labels}
            rest = [each for each in rest if each.question != best.question]
        return chosen


def build_bank(
    weak: Sequence[Endpoint],
    annotator: Endpoint,
    prompts: Sequence[Prompt],
    samples: int,
    journal: Path,
    clients: int,
) -> tuple[Bank, int]:
    """Collect and label the weak models' mistakes. It also counts those left with no label."""

    def sample(endpoint: Endpoint, prompt: Prompt, seed: int) -> Json:
        reply = ask(endpoint, step_by_step(prompt.prompt), prompt.max_tokens, seed=seed, **SAMPLING)
        # One that was cut short has not yet gone wrong.
        is_wrong = not (reply.is_cut or grade(prompt, reply.text))
        found = {"question": prompt.prompt, "answer": prompt.answer, "wrong": reply.text.strip()}
        return found | {"model": endpoint.model} if is_wrong else {}

    def annotate(mistake: Json) -> Json:
        return {
            "note": ask_for_json(annotator, _ANNOTATING.format_map(mistake), _ANNOTATION, 400)[0]
        }

    check_gradable(prompts)
    same = {
        "prompt_set": digest(prompts),
        "weak": [each.model for each in weak],
        "annotator": annotator.model,
    }
    with resume(journal, "plancha-bank-work", same, {}, clients) as writer:
        tasks = {
            f"sample {who} {at} {seed}": partial(sample, endpoint, prompt, at * 1000 + seed)
            for who, endpoint in enumerate(weak)
            for at, prompt in enumerate(prompts)
            for seed in range(samples)
        }
        writer.fill("Sampling", tasks)
        check_complete(writer.journal, tasks)
        entries = writer.journal.entries
        wrong = {f"note on {key}": entries[key] for key in tasks if "wrong" in entries[key]}
        writer.fill("Annotating", {key: partial(annotate, each) for key, each in wrong.items()})
        check_complete(writer.journal, wrong)
    mistakes = [
        found for key, each in wrong.items() if (found := _mistake(each, entries[key]["note"]))
    ]
    if not mistakes:
        raise PlanchaError(
            f"there is nothing to keep: {len(wrong)} answers were wrong, and none was labelled"
        )
    bank = Bank(annotator.model, [prompt.prompt for prompt in prompts], _merge_labels(mistakes))
    return bank, len(wrong) - len(mistakes)


def check_gradable(prompts: Sequence[Prompt]) -> None:
    for number, prompt in enumerate(prompts, 1):
        if prompt.grader in ("", JUDGE):
            raise PlanchaError(f"question {number} needs an answer, and a grader other than judge")


def check_complete(journal: Journal, keys: Iterable[str]) -> None:
    entries = [journal.entries.get(key, {"error": None}) for key in keys]
    if errors := [entry["error"] for entry in entries if "error" in entry]:
        cause = next(filter(None, errors), "")
        raise PlanchaError(
            f"{len(errors)} calls are left; run this again to go on. One failed: {cause}"
        )


def _mistake(entry: Json, note: Json) -> Mistake | None:
    match note:
        case {"critique": str(critique), "labels": [*labels]} if critique.strip():
            kept = [
                " ".join(words(each))
                for each in labels[:MAX_LABELS]
                if isinstance(each, str) and words(each)
            ]
            if kept:
                return Mistake(
                    entry["question"], entry["wrong"], critique.strip(), tuple(kept), entry["model"]
                )
    return None


def _merge_labels(mistakes: Sequence[Mistake]) -> list[Mistake]:
    """Merge each label into a commoner one that shares its words, as rare labels match nothing."""
    leaders: dict[str, set[str]] = {}
    names = {}
    for label, _ in Counter(label for each in mistakes for label in each.labels).most_common():
        own = set(label.split())
        alike = (
            name for name, other in leaders.items() if len(own & other) >= _ALIKE * len(own | other)
        )
        names[label] = next(alike, label)
        leaders.setdefault(names[label], own)
    return [
        replace(each, labels=tuple(dict.fromkeys(map(names.__getitem__, each.labels))))
        for each in mistakes
    ]
