"""Prometheus metrics, under vLLM's names and with its buckets, so that they sum across a fleet."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily

from plancha.engine.engine import Engine
from plancha.engine.speculation.speculator import SpeculationStats
from plancha.engine.thread import Step
from plancha.kv.manager import pages_needed
from plancha.server.config import ServerConfig
from plancha.server.request_metrics import RequestMetrics
from plancha.text.choice import Choice, Delta

logger = logging.getLogger(__name__)

_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_LOG_SECONDS = 10


class Metrics:
    """They belong to the event loop."""

    def __init__(
        self, engine: Engine, options: ServerConfig, unfinished: Collection[Choice]
    ) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._unfinished = unfinished
        self._engine = engine
        self._registry = registry = prometheus.CollectorRegistry()
        self._totals = 0, 0, 0  # of the three counters that `observe_step` follows
        self._log = None if options.disable_log_stats else _StatsLog()
        labels = {"model_name": options.names[0], "engine": "0"}
        scheduler, pool = engine.scheduler, engine.cache.pool

        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "num_requests_running": ("Sequences in the batch.", lambda: len(scheduler.running)),
            "num_requests_waiting": ("Sequences waiting to join it.", self._waiting),
            "kv_cache_usage_perc": ("The share of pages held, from 0 to 1.", lambda: pool.usage),
            "gpu_cache_usage_perc": ("The old name of kv_cache_usage_perc.", lambda: pool.usage),
        }
        for name, (meaning, read) in gauges.items():
            gauge = prometheus.Gauge(f"vllm:{name}", meaning, labels, registry=registry)
            gauge.labels(**labels).set_function(read)
        reasons = prometheus.Gauge(
            "vllm:num_requests_waiting_by_reason",
            "Sequences waiting for room, or deferred until a tier has loaded their pages.",
            [*labels, "reason"],
            registry=registry,
        )
        reasons.labels(**labels, reason="deferred").set_function(self._deferred)
        reasons.labels(**labels, reason="capacity").set_function(
            lambda: max(0, self._waiting() - self._deferred())
        )
        limit = prometheus.Gauge(
            "plancha:max_num_seqs", "The batch's limit.", labels, registry=registry
        )
        limit.labels(**labels).set(scheduler.max_sequences)
        longest = engine.cache.state_pages + pages_needed(
            engine.cache.windows, engine.max_model_len, engine.config.step_tokens, pool.page_tokens
        )
        cache = {
            **labels,
            "block_size": pool.page_tokens,
            "cache_dtype": engine.cache.config.kv_cache_dtype,
            "num_gpu_blocks": pool.pages,
            "enable_prefix_caching": pool.prefix_caching,
            "kv_cache_size_tokens": engine.cache.tokens_in(pool.pages),
            "kv_cache_max_concurrency": pool.pages / longest,
        }
        info = prometheus.Gauge("vllm:cache_config_info", "The KV cache.", cache, registry=registry)
        info.labels(**cache).set(1)

        def counter(name: str, meaning: str) -> prometheus.Counter:
            family = prometheus.Counter(f"vllm:{name}", meaning, labels, registry=registry)
            return family.labels(**labels)

        self._preemptions = counter("num_preemptions", "Times that a sequence gave up its pages.")
        self._restored = counter(
            "external_prefix_cache_hits", "Tokens read from the disk tier or from peers."
        )
        self._recomputed = prometheus.Counter(
            "plancha:tokens_without_checkpoint",
            "Cached tokens that were computed again, as no recurrent state was saved after them.",
            labels,
            registry=registry,
        ).labels(**labels)
        self._step_tokens = prometheus.Histogram(
            "vllm:iteration_tokens_total",
            "Tokens computed in one step.",
            labels,
            registry=registry,
            buckets=_STEP_TOKENS,
        ).labels(**labels)
        self.requests = RequestMetrics(engine, registry, labels)
        rejections = prometheus.Counter(
            "vllm:admission_rejections",
            "Requests turned away.",
            ["model_name", "reason"],
            registry=registry,
        )
        self._rejections = rejections.labels(options.names[0], "queue_full")
        if engine.speculator:
            registry.register(_SpeculationCollector(engine.speculator.stats, labels))
        self._adapters, self._labels = None, labels
        if options.lora_modules or options.allow_runtime_lora_updating:
            names = [*labels, "max_lora", "running_lora_adapters", "waiting_lora_adapters"]
            self._adapters = prometheus.Gauge(
                "vllm:lora_requests_info", "Adapters in use.", names, registry=registry
            )

    def observe_rejection(self) -> None:
        self._rejections.inc()

    def collect(self) -> Iterable[prometheus.Metric]:
        if self._adapters:
            running = set(self._engine.scheduler.running.copy())
            waiting = {choice.request for choice in self._unfinished} - running
            names = (
                sorted({each.adapter.name for each in group if each.adapter})
                for group in (running, waiting)
            )
            self._adapters.clear()
            self._adapters.labels(
                *self._labels.values(), self._engine.adapters.capacity, *map(",".join, names)
            ).set_to_current_time()
        return self._registry.collect()

    def observe_step(self, step: Step, deltas: Sequence[Delta]) -> None:
        if step.tokens:
            self._step_tokens.observe(step.tokens)
        cache, counters = self._engine.cache, (self._preemptions, self._restored, self._recomputed)
        totals = self._engine.scheduler.preemptions, cache.restored, cache.recomputed
        for counter, total, before in zip(counters, totals, self._totals, strict=True):
            counter.inc(total - before)
        self._totals = totals
        self.requests.observe_deltas(deltas, step.ended)
        if self._log:
            generated = sum(delta.token is not None for delta in deltas)
            self._log.add(step.tokens, generated, step.ended, self._state, is_last=step.is_last)

    def observe_end(self, choice: Choice, reason: str) -> None:
        self.requests.observe_end(choice, reason)

    def _waiting(self) -> int:
        """Not the scheduler's queue, which takes in arrivals only between steps."""
        return max(0, len(self._unfinished) - len(self._engine.scheduler.running))

    def _deferred(self) -> int:
        return min(len(self._engine.scheduler.loading), self._waiting())

    def _state(self) -> str:
        scheduler = self._engine.scheduler
        return (
            f"{len(scheduler.running)} running, {self._waiting()} waiting, "
            f"KV cache {self._engine.cache.pool.usage:.1%} in use, for {self._labels['model_name']}"
        )


@dataclass(eq=False)
class _SpeculationCollector:
    stats: SpeculationStats
    labels: dict[str, str]

    def collect(self) -> Iterator[prometheus.Metric]:
        stats, values = self.stats, list(self.labels.values())
        totals = {
            "drafts": stats.drafts,
            "draft_tokens": stats.drafted,
            "accepted_tokens": sum(stats.accepted_at),
        }
        for name, total in totals.items():
            family = CounterMetricFamily(
                f"vllm:spec_decode_num_{name}", "Of speculation.", labels=[*self.labels]
            )
            family.add_metric(values, total)
            yield family
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        family = CounterMetricFamily(
            name, "By place in the draft.", labels=[*self.labels, "position"]
        )
        for position, total in enumerate(stats.accepted_at):
            family.add_metric([*values, str(position)], total)
        yield family


class _StatsLog:
    """A line for every ten seconds of unbroken work. It is driven by steps, so idling is silent."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._computed = self._generated = 0

    def add(
        self, computed: int, generated: int, now: float, state: Callable[[], str], *, is_last: bool
    ) -> None:
        if self._since is None:
            self._since, self._computed, self._generated = now, 0, 0
        else:
            self._computed += computed
            self._generated += generated
        if (seconds := now - self._since) >= _LOG_SECONDS:
            rates = self._computed / seconds, self._generated / seconds
            logger.info("%.1f tokens/s computed, %.1f generated; %s", *rates, state())
        if is_last or seconds >= _LOG_SECONDS:
            self._since = None
