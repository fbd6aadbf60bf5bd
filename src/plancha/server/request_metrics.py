"""The metrics of requests: their tokens, their latencies and how they ended."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

import prometheus_client as prometheus

from plancha.engine.engine import Engine
from plancha.server.errors import Json
from plancha.server.request_record import Phases
from plancha.text.choice import Choice, Delta

# fmt: off
_FIRST_TOKEN = (.001, .005, .01, .02, .04, .06, .08, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40,
                80, 160, 640, 2560)
_BETWEEN_TOKENS = (.01, .025, .05, .075, .1, .15, .2, .3, .4, .5, .75, 1, 2.5, 5, 7.5, 10, 20, 40,
                   80)
_PHASES = (.3, .5, .8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920,
           7680)
# fmt: on

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or computed.",
    "prompt_tokens_cached": "Prompt tokens that the cache supplied.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
}
# With no buckets, they are those for numbers of tokens.
_HISTOGRAMS: dict[str, tuple[str, Sequence[float] | None]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _FIRST_TOKEN),
    "inter_token_latency_seconds": ("From one token to the next.", _BETWEEN_TOKENS),
    "time_per_output_token_seconds": ("The old name of inter_token_latency.", _BETWEEN_TOKENS),
    "request_time_per_output_token_seconds": ("A request's mean of that.", _BETWEEN_TOKENS),
    "e2e_request_latency_seconds": ("From arrival to the last token.", _PHASES),
    "request_queue_time_seconds": ("From arrival to the first step.", _PHASES),
    "request_inference_time_seconds": ("From the first step to the last token.", _PHASES),
    "request_prefill_time_seconds": ("From the first step to the first token.", _PHASES),
    "request_decode_time_seconds": ("From the first token to the last.", _PHASES),
    "request_prompt_tokens": ("A request's prompt.", None),
    "request_prefill_kv_computed_tokens": ("The part of it that was not cached.", None),
    "request_generation_tokens": ("A request's output.", None),
    "request_max_num_generation_tokens": ("The longest output for a prompt.", None),
    "request_num_preemptions": ("Times that a request gave up its pages.", (0, 1, 2, 5, 10, 20)),
    "request_params_max_tokens": ("The output that a request allowed.", None),
    "request_params_n": ("The choices that were asked for with a prompt.", (1, 2, 5, 10, 20)),
}


@dataclass(slots=True)
class _Pace:
    """When a choice's steps and tokens came, by time.monotonic."""

    started: float
    first: float
    latest: float
    first_content: float | None = None


class RequestMetrics:
    """Each choice counts as a request, as in vLLM, and so does each beam search."""

    def __init__(
        self, engine: Engine, registry: prometheus.CollectorRegistry, labels: dict[str, str]
    ) -> None:
        self.probes: WeakSet[Choice] = WeakSet()  # the server's own choices, which do not count
        self._looks_up = engine.cache.pool.prefix_caching
        self._paces: WeakKeyDictionary[Choice, _Pace] = WeakKeyDictionary()
        self._ended: dict[int, list[int]] = {}  # output lengths, by prompt, until all are in

        def counter(name: str, meaning: str, *more_labels: str) -> prometheus.Counter:
            names = [*labels, *more_labels]
            return prometheus.Counter(f"vllm:{name}", meaning, names, registry=registry)

        self._counters = {
            name: counter(name, meaning).labels(**labels) for name, meaning in _COUNTERS.items()
        }
        endings = counter("request_success", "Requests that have ended.", "finished_reason")
        self._endings = {
            reason: endings.labels(**labels, finished_reason=reason)
            for reason in ("stop", "length", "repetition", "abort", "error")
        }
        sources = counter("prompt_tokens_by_source", "Prompt tokens.", "source")
        for source in ("local_compute", "local_cache_hit"):
            self._counters[source] = sources.labels(**labels, source=source)
        sizes = (step * 10**power for power in range(10) for step in (1, 2, 5))
        token_counts = [size for size in sizes if size <= engine.max_model_len]
        self._histograms = {
            name: prometheus.Histogram(
                f"vllm:{name}", meaning, labels, registry=registry, buckets=buckets or token_counts
            ).labels(**labels)
            for name, (meaning, buckets) in _HISTOGRAMS.items()
        }

    def observe_deltas(self, deltas: Sequence[Delta], now: float) -> None:
        if self.probes:
            deltas = [delta for delta in deltas if delta.choice not in self.probes]
        self._count(generation_tokens=sum(delta.token is not None for delta in deltas))
        for delta in deltas:
            pace = self.observe_progress(delta.choice, now)
            if not pace.first_content and any(kind == "content" for kind, _ in delta.parts):
                pace.first_content = now
            if delta.finish_reason:
                self.observe_end(delta.choice, delta.finish_reason)

    def observe_progress(self, choice: Choice, now: float) -> _Pace:
        if not (pace := self._paces.get(choice)):
            pace = self._paces[choice] = _Pace(choice.request.started or now, now, now)
            self._observe(time_to_first_token_seconds=now - choice.arrived)
            prompt, cached = choice.request.prompt_length, choice.cached_tokens
            self._count(prompt_tokens=prompt, prompt_tokens_cached=cached)
            self._count(local_compute=prompt - cached, local_cache_hit=cached)
            if self._looks_up:
                self._count(prefix_cache_queries=prompt, prefix_cache_hits=cached)
        elif pace.latest != now:  # several tokens from one step count as one gap
            gap, pace.latest = now - pace.latest, now
            self._observe(inter_token_latency_seconds=gap, time_per_output_token_seconds=gap)
        return pace

    def observe_end(self, choice: Choice, reason: str) -> None:
        if choice in self.probes:
            return
        self._observe_request(choice, reason, [choice.generated])
        prompt = id(choice.request.prompt_scores)  # a list that a prompt's choices share
        self._ended.setdefault(prompt, []).append(choice.generated)
        if len(self._ended[prompt]) == choice.params.n:
            self._observe_prompt(self._ended.pop(prompt))

    def observe_search(self, beams: Sequence[Choice], reason: str) -> None:
        """The end of a beam search, whose progress was observed as that of its first choice."""
        lengths = [beam.generated for beam in beams]
        self._count(generation_tokens=sum(lengths))
        self._observe_request(beams[0], reason, lengths)
        self._observe_prompt(lengths)

    def phases(self, choices: Sequence[Choice], queued: float) -> Phases:
        paces = list(filter(None, map(self._paces.get, choices)))
        return Phases(
            queued,
            min(filter(None, (each.request.started for each in choices)), default=None),
            min((each.first for each in paces), default=None),
            max((each.latest for each in paces), default=None),
        )

    def timings(self, choice: Choice) -> Json | None:
        """What vLLM calls per-request metrics. Their clock starts at the first step."""
        if not (pace := self._paces.get(choice)):
            return None
        decoding, whole = pace.latest - pace.first, pace.latest - pace.started
        seconds = {
            "time_to_first_token": pace.first - pace.started,
            "time_to_first_content_token": pace.first_content and pace.first_content - pace.started,
            "generation_time": decoding,
            "queue_time": pace.started - choice.arrived,
            "mean_itl": decoding / (choice.generated - 1) if choice.generated > 1 else None,
        }
        return {f"{name}_ms": span and span * 1000 for name, span in seconds.items()} | {
            "tokens_per_second": choice.generated / whole if whole else None,
            "speculative_decoding": None,
        }

    def _observe_request(self, choice: Choice, reason: str, lengths: Sequence[int]) -> None:
        self._endings[reason].inc()
        if not (pace := self._paces.get(choice)):
            return
        request = choice.request
        self._observe(
            e2e_request_latency_seconds=pace.latest - choice.arrived,
            request_queue_time_seconds=pace.started - choice.arrived,
            request_inference_time_seconds=pace.latest - pace.started,
            request_prefill_time_seconds=pace.first - pace.started,
            request_decode_time_seconds=pace.latest - pace.first,
            request_prompt_tokens=request.prompt_length,
            request_prefill_kv_computed_tokens=request.prompt_length - choice.cached_tokens,
            request_generation_tokens=sum(lengths),
            request_params_max_tokens=request.max_length - request.prompt_length,
            request_num_preemptions=request.preemptions,
        )
        if (gaps := max(lengths) - 1) > 0:
            self._observe(request_time_per_output_token_seconds=(pace.latest - pace.first) / gaps)

    def _observe_prompt(self, lengths: Sequence[int]) -> None:
        self._observe(request_params_n=len(lengths), request_max_num_generation_tokens=max(lengths))

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counters[name].inc(amount)

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)
