"""How two runs of the same prompts differ, after DriftBench."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from plancha.errors import PlanchaError, brief
from plancha.evals.client import Reply
from plancha.evals.intervals import wilson
from plancha.evals.runs import Answer, Run
from plancha.progress import progress

MAX_SHIFT = 0.3
Flip = Literal["to wrong", "to right", "reworded"]
Shift = Callable[[str, str], float]


class Divergence(NamedTuple):
    """The first token at which two replies differ."""

    position: int
    before: str
    after: str
    gap: float | None  # by how many nats the baseline preferred its own, if it listed the other


@dataclass(frozen=True)
class Change:
    index: int
    before: Answer
    after: Answer
    flip: Flip | None
    fork: Divergence | None
    shift: float | None


@dataclass(frozen=True)
class Drift:
    """The changes between two runs, for one workload or for all."""

    workload: str
    compared: int
    unanswered: int
    changes: list[Change]

    def count(self, *flips: Flip) -> int:
        return sum(change.flip in flips for change in self.changes)

    @property
    def flips(self) -> int:
        return self.count("to wrong", "to right", "reworded")

    @property
    def rate(self) -> float:
        return self.flips / (self.compared or 1)

    @property
    def interval(self) -> tuple[float, float]:
        return wilson(self.flips, self.compared)

    def verdict(self, limit: float) -> str:
        low, high = self.interval
        doubt = "" if low > limit or high <= limit else ", but too few prompts to tell"
        return ("over" if self.rate > limit else "within") + doubt


def compare(before: Run, after: Run, shift: Shift | None = None) -> list[Drift]:
    """Each workload's drift, and lastly that of all."""
    _check_alike(before, after)
    shared, changes = sorted(before.answers.keys() & after.answers.keys()), []
    with progress("Comparing", len(shared) if shift else 0) as advance:
        for at in shared:
            # The same text may get another verdict from a judge, which is not this server's drift.
            if before.answers[at].reply.text != after.answers[at].reply.text:
                changes.append(_change(at, before.answers[at], after.answers[at], shift))
            advance(bool(shift))

    def drift(name: str, members: Sequence[int]) -> Drift:
        answered = set(members) & set(shared)
        own = [change for change in changes if change.index in answered]
        return Drift(name, len(answered), len(members) - len(answered), own)

    workloads: dict[str, list[int]] = {}
    for at, prompt in enumerate(before.prompts):
        workloads.setdefault(prompt.workload, []).append(at)
    return [*(drift(*each) for each in workloads.items()), drift("all", range(len(before.prompts)))]


def _check_alike(before: Run, after: Run) -> None:
    lead = f"{before.name} and {after.name} have different"
    if len(before.prompts) != len(after.prompts):
        raise PlanchaError(f"{lead} prompt sets, of {len(before.prompts)} and {len(after.prompts)}")
    for number, pair in enumerate(zip(before.prompts, after.prompts, strict=True), 1):
        for field, value in vars(pair[0]).items():
            if value != (other := getattr(pair[1], field)):
                raise PlanchaError(
                    f"{lead} prompt sets: "
                    f"number {number}'s {field} is {brief(value)} and {brief(other)}"
                )
    if before.header.get("judge") != after.header.get("judge"):
        raise PlanchaError(f"{lead} judges")


def _change(at: int, before: Answer, after: Answer, measure: Shift | None) -> Change:
    shift = measure(before.reply.text, after.reply.text) if measure else None
    flip: Flip | None = None
    if before.is_right is None:  # with no label, any change counts unless it can be shown small
        flip = "reworded" if shift is None or shift > MAX_SHIFT else None
    elif before.is_right != after.is_right:
        flip = "to right" if after.is_right else "to wrong"
    return Change(at, before, after, flip, _divergence(before.reply, after.reply), shift)


def _divergence(before: Reply, after: Reply) -> Divergence | None:
    if not (before.tokens and after.tokens):
        return None
    # Some servers leave the end token out.
    ours, theirs = ([*each.tokens, ("", {})] for each in (before, after))
    for at, ((own, scores), (other, _)) in enumerate(zip(ours, theirs, strict=False)):
        if own != other:
            gap = scores[own] - scores[other] if {own, other} <= scores.keys() else None
            return Divergence(at, own, other, gap)
    return None
