"""An evaluation's stored outputs and scores, from Inspect AI's logs or from drift runs."""

import asyncio
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from plancha.errors import PlanchaError, first_line
from plancha.evals.client import grade
from plancha.evals.graders import JUDGE
from plancha.evals.runs import Run

SUFFIXES = (".eval", ".json", ".jsonl")

# Inspect's own scorers that need only the output. A log's own code is never loaded.
_REPLAYED = ("answer", "exact", "f1", "includes", "match", "pattern")
# For these, the stored verdict is the evidence.
_JUDGED = ("choice", "model_graded_fact", "model_graded_qa")
_GROUP_KEYS = ("workload", "category", "subject", "group")


@dataclass(frozen=True)
class Observation:
    sample: str
    question: str  # with the targets, this tells whether two logs had the same sample
    targets: tuple[str, ...]
    group: str
    output: str | None  # None if the call failed
    score: Fraction | None = None  # as the original scorer gives it today


@dataclass
class Evidence:
    path: Path
    sha256: str
    task: str = ""
    model: str = ""
    source: str = ""  # the versions of the code that made it
    reported: float | None = None  # the mean score, where higher is better
    repeats: str = "mean"
    observations: list[Observation] = field(default_factory=list)
    unreadable: str = ""
    unreplayable: str = ""


def read_evidence(path: Path) -> Evidence:
    """Read a log. A file that is not one is marked unreadable, which is a finding, not an error."""
    try:
        with path.open("rb") as file:
            evidence = Evidence(path, hashlib.file_digest(file, "sha256").hexdigest(), path.name)
    except OSError as error:
        raise PlanchaError(f"cannot read {path}: {first_line(error)}") from error
    is_ours = path.suffix.lower() == ".jsonl"
    if not (is_ours or find_spec("inspect_ai")):
        raise PlanchaError("Inspect's logs need an extra: pip install 'plancha[lab]'")
    try:
        (_read_run if is_ours else _read_inspect_log)(evidence)
    except Exception as error:  # Inspect's reader has no one kind
        evidence.unreadable = first_line(error)
    return evidence


def _read_run(evidence: Evidence) -> None:
    run = Run.read(evidence.path)
    evidence.task, evidence.model = f"prompts {run.header['prompt_set'][:12]}", run.header["model"]
    evidence.source = run.header.get("recorder", "")
    labels = [each.is_right for each in run.answers.values() if each.is_right is not None]
    evidence.reported = sum(labels) / len(labels) if labels else None
    for at, prompt in enumerate(run.prompts):
        if not prompt.grader:
            continue
        output = score = None
        if answer := run.answers.get(at):
            output = answer.reply.text
            verdict = answer.is_right if prompt.grader == JUDGE else grade(prompt, output)
            score = None if verdict is None else Fraction(verdict)
        # A pattern or a schema is not a text that the output could be compared with.
        targets = (prompt.answer,) if prompt.grader in ("number", "exact", "f1") else ()
        evidence.observations.append(
            Observation(str(at), prompt.prompt, targets, prompt.workload, output, score)
        )


def _read_inspect_log(evidence: Evidence) -> None:
    from inspect_ai.log import read_eval_log

    # As a local path, so that a name is never taken for a URL.
    log = read_eval_log(evidence.path.absolute(), resolve_attachments=True)
    evidence.task, evidence.model = log.eval.task, log.eval.model
    if version := log.eval.packages.get("inspect_ai"):
        evidence.source = f"inspect_ai {version}, task version {log.eval.task_version}"
    if not (log.results and log.results.scores):
        return
    headline = log.results.scores[0]
    metric = headline.metrics.get("accuracy") or headline.metrics.get("mean")
    evidence.reported = metric.value if metric and math.isfinite(metric.value) else None
    evidence.repeats = headline.reducer or (log.eval.config.epochs_reducer or ["mean"])[0]
    if headline.scorer not in _REPLAYED + _JUDGED:
        evidence.unreplayable = f"the scorer {headline.scorer} is not one that needs only the log"
    samples = log.samples or []
    scores = asyncio.run(_scores(samples, headline, log.eval.model))
    for sample, score in zip(samples, scores, strict=True):
        targets = (sample.target,) if isinstance(sample.target, str) else tuple(sample.target)
        question = (
            sample.input
            if isinstance(sample.input, str)
            else json.dumps([m.text for m in sample.input])
        )
        group = next(
            (str(sample.metadata[key]) for key in _GROUP_KEYS if key in sample.metadata), ""
        )
        output = None if sample.error and score is None else sample.output.completion
        comparable = () if headline.scorer in ("choice", "pattern") else targets
        evidence.observations.append(
            Observation(str(sample.id), f"{question}\n{targets}", comparable, group, output, score)
        )


async def _scores(samples: Sequence[Any], headline: Any, model: str) -> list[Fraction | None]:
    from inspect_ai import scorer as scorers
    from inspect_ai.model import ModelName
    from inspect_ai.solver import TaskState

    replay = headline.scorer in _REPLAYED and getattr(scorers, headline.scorer)(**headline.params)
    to_float, found = scorers.value_to_float(), list[Fraction | None]()
    for sample in samples:
        score = (sample.scores or {}).get(headline.name)
        if score and replay:
            state = TaskState(
                ModelName(model),
                sample.id,
                sample.epoch,
                sample.input,
                sample.messages,
                output=sample.output,
            )
            score = await replay(state, scorers.Target(sample.target))
        value = to_float(score.value) if score else math.nan
        found.append(Fraction(str(value)) if math.isfinite(value) else None)
    return found
