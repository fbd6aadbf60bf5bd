"""A server's answers to a set of prompts."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from plancha.errors import PlanchaError
from plancha.evals.client import Reply, ask, check_judge, grade
from plancha.evals.journal import Journal, resume
from plancha.evals.prompts import Prompt, digest
from plancha.toolkit.endpoint import Endpoint, Json

KIND = "plancha-run"
_ALTERNATIVES = 5


@dataclass(frozen=True)
class Answer:
    prompt: Prompt
    reply: Reply
    is_right: bool | None = None


@dataclass(frozen=True)
class Run:
    name: str
    header: Json
    prompts: list[Prompt]
    answers: dict[int, Answer]  # without those that failed, or have not been asked
    errors: list[str]

    @classmethod
    def read(cls, path: Path) -> "Run":
        journal = Journal.read(path, KIND)
        try:
            prompts = TypeAdapter(list[Prompt]).validate_python(journal.header.get("prompts"))
            answer = TypeAdapter(Answer).validate_python
            answers = {
                at: answer(entry | {"prompt": prompt})
                for at, prompt in enumerate(prompts)
                if (entry := journal.entries.get(str(at))) and "error" not in entry
            }
        except ValidationError as error:
            fault = error.errors()[0]
            raise PlanchaError(f"{path} is damaged: {fault['loc']}: {fault['msg']}") from error
        if digest(prompts) != journal.header.get("prompt_set"):
            raise PlanchaError(f"{path} is damaged: its prompts are not those that were asked")
        return cls(str(path), journal.header, prompts, answers, journal.errors)


def answer(endpoint: Endpoint, prompt: Prompt, judge: Endpoint | None, *, logprobs: bool) -> Answer:
    fields = {"logprobs": True, "top_logprobs": _ALTERNATIVES} if logprobs else {}
    reply = ask(endpoint, prompt.prompt, prompt.max_tokens, **fields)
    return Answer(prompt, reply, grade(prompt, reply.text, judge))


def record(
    endpoint: Endpoint,
    prompts: Sequence[Prompt],
    path: Path,
    *,
    judge: Endpoint | None = None,
    clients: int = 1,
    logprobs: bool = True,
) -> Run:
    def task(prompt: Prompt) -> Json:
        found = answer(endpoint, prompt, judge, logprobs=logprobs)
        return {"reply": asdict(found.reply), "is_right": found.is_right}

    check_judge(prompts, judge)
    same = {
        "url": endpoint.url,
        "model": endpoint.model,
        "judge": judge.model if judge else "",
        "clients": clients,
        "prompt_set": digest(prompts),
    }
    notes = {"recorder": metadata.version("plancha"), "prompts": list(map(asdict, prompts))}
    with resume(path, KIND, same, notes, clients) as writer:
        writer.fill("Recording", {str(at): partial(task, each) for at, each in enumerate(prompts)})
    return Run.read(path)
