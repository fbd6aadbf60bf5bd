"""CritICL: a model answers after seeing criticised mistakes of its smaller relatives."""

import hashlib
import math
import os
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from plancha.errors import PlanchaError, brief
from plancha.evals.bank import (
    MAX_LABELS,
    SAMPLING,
    Bank,
    Mistake,
    check_complete,
    check_gradable,
    step_by_step,
)
from plancha.evals.client import Reply, ask, ask_for_json, grade
from plancha.evals.graders import words
from plancha.evals.intervals import wilson
from plancha.evals.journal import resume
from plancha.evals.number_answers import numbers
from plancha.evals.prompts import Prompt, digest
from plancha.toolkit.endpoint import Endpoint, Json

SELECTIONS = ("static", "dynamic", "random", "none")
METHODS = ("zero-shot", "random", "vote", "static", "dynamic")

_OFFERED_MODES = 20
_PREDICTION_PROMPT = """These are kinds of mistake: {modes}.

Reply in JSON, with up to 5 of them under "modes": the likeliest in answering this question.

Question: {question}"""


@dataclass(frozen=True)
class CriticAnswer:
    text: str
    modes: list[str]  # the kinds of mistake that the examples were chosen for
    calls: int
    prompt_tokens: int
    output_tokens: int


class Critic:
    """Answers through an OpenAI-compatible server, with a bank from `plancha critic build`."""

    def __init__(
        self,
        url: str,
        bank: str | os.PathLike[str],
        *,
        model: str | None = None,
        api_key: str | None = None,
        examples: int = 5,
    ) -> None:
        self._bank = Bank.read(bank)
        self._endpoint = Endpoint(url, api_key, model)
        self._examples = examples

    def ask(self, question: str, selection: str = "static", max_tokens: int = 512) -> CriticAnswer:
        """`static` shows the commonest mistakes. `dynamic` first asks which are likely here."""
        if selection not in SELECTIONS:
            raise PlanchaError(
                f"selection is one of {', '.join(SELECTIONS)}, not {brief(selection)}"
            )
        replies: list[Reply] = []
        modes = self._bank.profile[:MAX_LABELS] if selection in ("static", "dynamic") else []
        if selection == "dynamic":
            modes = self._predict_modes(question, replies) or modes
        shown = self._bank.select(modes, self._examples) if modes else []
        if selection == "random":
            mistakes = self._bank.mistakes
            shown = random.Random(question).sample(mistakes, min(self._examples, len(mistakes)))
        replies.append(ask(self._endpoint, _with_examples(shown, question), max_tokens))
        return _total(replies[-1].text, modes, replies)

    def _predict_modes(self, question: str, replies: list[Reply]) -> list[str]:
        offered = self._bank.profile[:_OFFERED_MODES]
        form = {
            "modes": {
                "type": "array",
                "items": {"type": "string", "enum": offered},
                "maxItems": MAX_LABELS,
            }
        }
        text = _PREDICTION_PROMPT.format(modes=", ".join(offered), question=question)
        found, reply = ask_for_json(self._endpoint, text, form, 128)
        replies.append(reply)
        named = found["modes"] if isinstance(found.get("modes"), list) else []
        return [mode for mode in offered if mode in named][:MAX_LABELS]

    def _vote(self, prompt: Prompt, votes: int) -> CriticAnswer:
        def final(reply: Reply) -> object:
            if prompt.grader == "number":
                return tuple(each.value for each in numbers(reply.text)[-1:])
            return tuple(words(reply.text))

        text = step_by_step(prompt.prompt)
        replies = [
            ask(self._endpoint, text, prompt.max_tokens, seed=seed, **SAMPLING)
            for seed in range(votes)
        ]
        counts = Counter(filter(None, map(final, replies)))
        return _total(max(replies, key=lambda each: counts[final(each)]).text, [], replies)


def evaluate(
    critic: Critic,
    prompts: Sequence[Prompt],
    methods: Sequence[str],
    votes: int,
    journal: Path,
    clients: int,
) -> list[Json]:
    """Score each method on the prompts, and compare it with the first method."""

    def attempt(method: str, prompt: Prompt) -> Json:
        selection = "none" if method == "zero-shot" else method
        found = (
            critic._vote(prompt, votes)
            if method == "vote"
            else critic.ask(prompt.prompt, selection, prompt.max_tokens)
        )
        return vars(found) | {"is_right": grade(prompt, found.text)}

    check_gradable(prompts)
    seen = {tuple(words(question)) for question in critic._bank.questions}
    if known := [prompt.prompt for prompt in prompts if tuple(words(prompt.prompt)) in seen]:
        raise PlanchaError(
            f"the bank was built from {len(known)} of these questions, such as {brief(known[0])}"
        )
    same = {
        "prompt_set": digest(prompts),
        "bank": hashlib.sha256(ascii(critic._bank).encode()).hexdigest(),
        "model": critic._endpoint.model,
        "examples": critic._examples,
        "votes": votes,
    }
    results = {}
    with resume(journal, "plancha-critic-eval", same, {}, clients) as writer:
        for method in methods:
            tasks = {
                f"{method} {at}": partial(attempt, method, each) for at, each in enumerate(prompts)
            }
            writer.fill(method, tasks)
            check_complete(writer.journal, tasks)
            results[method] = [writer.journal.entries[key] for key in tasks]
    return [_summary(method, entries, results[methods[0]]) for method, entries in results.items()]


def _summary(method: str, entries: Sequence[Json], baseline: Sequence[Json]) -> Json:
    right, count = sum(each["is_right"] for each in entries), len(entries)
    moves = Counter(a["is_right"] - b["is_right"] for a, b in zip(entries, baseline, strict=True))
    gained, lost = moves[1], moves[-1]
    tail = sum(math.comb(gained + lost, n) for n in range(min(gained, lost) + 1))
    return {
        "method": method,
        "accuracy": right / count,
        "interval": wilson(right, count),
        "gained": gained,
        "lost": lost,
        "p": min(1, 2 * tail / 2 ** (gained + lost)),  # of the exact sign test
    } | {
        key: sum(each[key] for each in entries) / count
        for key in ("calls", "prompt_tokens", "output_tokens")
    }


def _with_examples(mistakes: Sequence[Mistake], question: str) -> str:
    if not mistakes:
        return step_by_step(question)
    shown = "\n\n".join(
        f"Question: {each.question}\nWrong answer: {each.wrong}\nCritique: {each.critique}"
        for each in mistakes
    )
    lead, order = "Here are mistakes that others made.", "Avoid them, and answer this."
    return "\n\n".join([lead, shown, order, step_by_step(question)])


def _total(text: str, modes: list[str], replies: Sequence[Reply]) -> CriticAnswer:
    tokens = (
        sum(each.prompt_tokens for each in replies),
        sum(each.output_tokens for each in replies),
    )
    return CriticAnswer(text, modes, len(replies), *tokens)
