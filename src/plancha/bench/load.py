"""The load generator: it sends requests to a server, times them and summarises the timings."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from plancha.errors import PlanchaError
from plancha.toolkit.endpoint import Endpoint, Json

MAX_IN_FLIGHT = 1024
_PERCENTILES = (50, 90, 99)


@dataclass
class Outcome:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had a choice
    prompt_tokens: int = 0
    tokens: int = 0
    error: str | None = None

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def per_token(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.tokens - 1)


def send(endpoint: Endpoint, body: Json, sent: float | None = None) -> Outcome:
    outcome = Outcome(sent or time.perf_counter())
    path = "/chat/completions" if "messages" in body else "/completions"
    try:
        for event in endpoint.stream(
            path, {"temperature": 0, "stream_options": {"include_usage": True}} | body
        ):
            match event.get("choices"):
                case [{"delta": {"role": str()} as delta}] if not delta.get("content"):
                    pass  # some servers open a chat before they have a token
                case [_, *_]:
                    outcome.arrivals.append(time.perf_counter())
            match event.get("usage"):
                case {"prompt_tokens": int(prompt), "completion_tokens": int(tokens)}:
                    outcome.prompt_tokens, outcome.tokens = prompt, tokens
    except PlanchaError as error:
        outcome.error = str(error)
        return outcome
    outcome.tokens = outcome.tokens or len(outcome.arrivals)
    if not outcome.arrivals:
        outcome.error = f"{endpoint.url} sent no tokens"
    elif body.get("ignore_eos") and outcome.tokens != body["max_tokens"]:
        outcome.error = f"{endpoint.url} sent {outcome.tokens} tokens, not {body['max_tokens']}"
    return outcome


def run_load(
    endpoint: Endpoint,
    bodies: Sequence[Json],
    clients: int,
    rate: float | None,
    seed: str,
    advance: Callable[[int], None],
) -> list[Outcome]:
    """Send the requests from `clients` threads, or as Poisson arrivals if there is a `rate`."""

    def serve(body: Json, due: float | None) -> Outcome:
        outcome = send(endpoint, body, due)
        advance(1)
        return outcome

    rng, futures = random.Random(seed), []
    pool, due = ThreadPoolExecutor(MAX_IN_FLIGHT if rate else clients), time.perf_counter()
    try:
        for body in bodies:
            time.sleep(max(0, due - time.perf_counter()))
            # Timed from when it was due, so that a wait on this side cannot hide a slow server.
            futures.append(pool.submit(serve, body, due if rate else None))
            due += rng.expovariate(rate) if rate else 0
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def summarise(
    rounds: Sequence[Sequence[Outcome]], slo_ttft: float | None, slo_tpot: float | None
) -> Json:
    """Throughput, as the median of the rounds, and latency percentiles in seconds."""
    every = [outcome for outcomes in rounds for outcome in outcomes]
    good = [outcome for outcome in every if not outcome.error]
    summary: Json = {"requests": len(every), "failed": len(every) - len(good)}
    summary["error"] = next((outcome.error for outcome in every if outcome.error), None)
    if slo_ttft or slo_tpot:
        met = (
            each.first_token <= (slo_ttft or np.inf) and each.per_token <= (slo_tpot or np.inf)
            for each in good
        )
        summary["slo_attainment"] = sum(met) / len(every)
    if not good:
        return summary
    rates = [_rates(done) for outcomes in rounds if (done := [o for o in outcomes if not o.error])]
    gaps = [b - a for each in good for a, b in itertools.pairwise(each.arrivals[: each.tokens])]
    return summary | {
        **{name: statistics.median(each[name] for each in rates) for name in rates[0]},
        "rounds": rates,
        "ttft": _percentiles([each.first_token for each in good]),
        "inter_token": _percentiles(gaps),
    }


def _rates(outcomes: Sequence[Outcome]) -> dict[str, float]:
    wall = max(each.arrivals[-1] for each in outcomes) - min(each.sent for each in outcomes)
    per_token = statistics.median(each.per_token for each in outcomes)
    return {
        "throughput": sum(each.tokens for each in outcomes) / wall,
        "prefill": statistics.median(each.prompt_tokens / each.first_token for each in outcomes),
        "decode": 1 / per_token if per_token else 0,
    }


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return (
        {f"p{rank}": float(np.percentile(values, rank)) for rank in _PERCENTILES}
        if values
        else None
    )
