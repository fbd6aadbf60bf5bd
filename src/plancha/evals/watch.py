"""Replaying a baseline's prompts against a live server, for Prometheus."""

import logging
from collections.abc import Callable
from dataclasses import replace

import prometheus_client as prometheus

from plancha.errors import PlanchaError
from plancha.evals.drift import Shift, compare
from plancha.evals.runs import Answer, Run, answer
from plancha.toolkit.endpoint import Endpoint, EndpointError

logger = logging.getLogger(__name__)

_GAUGES = {
    "compared": "Canaries that were answered in the last round.",
    "changed": "Of those, how many had another text than in the baseline.",
    "flip_rate": "The share whose label changed.",
    "flip_rate_lower": "The lower end of its 95% interval.",
    "flip_rate_upper": "The upper end.",
}


class Watch:
    def __init__(self, baseline: Run, canaries: int) -> None:
        """The canaries are spread evenly over the baseline."""
        answered = sorted(baseline.answers)
        if not (count := min(canaries, len(answered))):
            raise PlanchaError(f"{baseline.name} has no answers")
        chosen = [baseline.answers[answered[len(answered) * at // count]] for at in range(count)]
        prompts = [each.prompt for each in chosen]
        self.baseline = replace(baseline, prompts=prompts, answers=dict(enumerate(chosen)))
        self.registry = registry = prometheus.CollectorRegistry()
        self._gauges = {
            name: prometheus.Gauge(
                f"plancha_drift_{name}", meaning, ["workload"], registry=registry
            )
            for name, meaning in _GAUGES.items()
        }
        self._failures = prometheus.Counter(
            "plancha_drift_failed_calls", "They are not flips.", registry=registry
        )
        self._ended = prometheus.Gauge(
            "plancha_drift_last_round_timestamp_seconds",
            "When every canary was last answered.",
            registry=registry,
        )

    def round(self, connect: Callable[[], tuple[Endpoint, Endpoint | None, Shift | None]]) -> None:
        """Replay the canaries once. If it breaks off, the metrics keep their last values."""
        answers: dict[int, Answer] = {}
        try:
            endpoint, judge, shift = connect()
            for at, prompt in enumerate(self.baseline.prompts):
                try:
                    answers[at] = answer(endpoint, prompt, judge, logprobs=False)
                except PlanchaError as error:
                    if isinstance(error, EndpointError) and error.may_pass:
                        raise
                    self._note(error)
            drifts = compare(self.baseline, replace(self.baseline, answers=answers), shift)
        except PlanchaError as error:
            self._note(error)
            return
        for drift in drifts:
            values = drift.compared, len(drift.changes), drift.rate, *drift.interval
            for gauge, value in zip(self._gauges.values(), values, strict=True):
                gauge.labels(drift.workload).set(value)
        if not drifts[-1].unanswered:
            self._ended.set_to_current_time()
        logger.info(
            "%d of %d canaries changed, and %d flipped",
            len(drifts[-1].changes),
            len(answers),
            drifts[-1].flips,
        )

    def _note(self, error: PlanchaError) -> None:
        self._failures.inc()
        logger.warning("A call failed: %s", error)
