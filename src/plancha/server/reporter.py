"""Telling of each request that has ended: in the log, in a trace, and in the metrics."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily

from plancha.errors import PlanchaError
from plancha.server.accounts import Accounts
from plancha.server.config import ServerConfig
from plancha.server.logs import log_event
from plancha.server.request_record import RequestRecord

if TYPE_CHECKING:
    from plancha.server.tracing import Tracing

_NO_NAME = "-"  # to Prometheus, an empty label is no label


class Reporter:
    def __init__(self, options: ServerConfig, accounts: Accounts) -> None:
        self._logs, self._accounts = options.enable_log_requests, accounts
        self._tracing = _tracing(options.otlp_traces_endpoint)
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, labels.split(), registry=registry)

        self._statuses = counter("http_requests", "Other than probes.", "handler method status")
        self._requests = counter("plancha:key_requests", "That ended.", "key model_name outcome")
        self._tokens = counter("plancha:key_tokens", "Of those requests.", "key model_name kind")

    def close(self) -> None:
        if self._tracing:
            self._tracing.close()

    def collect(self) -> Iterator[prometheus.Metric]:
        yield from self._registry.collect()
        running = GaugeMetricFamily("plancha:key_requests_running", "Or waiting.", labels=["key"])
        for name, account in self._accounts.by_name.items():
            running.add_metric([name or _NO_NAME], account.requests)
        yield running

    def count_status(self, record: RequestRecord, route: str) -> None:
        self._statuses.labels(route, record.method, record.status).inc()

    def report(self, record: RequestRecord) -> None:
        ended, usage, trace = time.monotonic(), record.usage, None
        if record.model:
            labels = record.account.key.name or _NO_NAME, record.model
            self._requests.labels(*labels, record.outcome).inc()
            for kind, tokens in vars(usage).items():
                self._tokens.labels(*labels, kind).inc(tokens)
            trace = self._tracing and self._tracing.export(record, ended)
        if self._logs:
            log_event("request", **_fields(record, ended), trace=trace)  # type: ignore[arg-type]


def _fields(record: RequestRecord, ended: float) -> dict[str, object]:
    def between(start: float, end: float | None) -> float | None:
        return None if end is None else round((end - start) * 1000, 1)

    fields: dict[str, object] = {
        "id": record.id,
        "key": record.account.key.name or None,
        "method": record.method,
        "path": record.path,
        "model": record.model,
        "status": record.status,
        "outcome": record.outcome,
    }
    if phases := record.phases:
        fields |= {
            "sequences": record.sequences,
            "prompt_tokens": record.usage.prompt,
            "cached_tokens": record.usage.cached,
            "output_tokens": record.usage.generated,
            "preemptions": record.preemptions or None,
            "prepare_ms": between(record.arrived, phases.queued),
            "queue_ms": between(phases.queued, phases.started or ended),
            "first_token_ms": between(record.arrived, phases.first_token),
        }
    return fields | {"duration_ms": between(record.arrived, ended), "reason": record.reason}


def _tracing(endpoint: str | None) -> "Tracing | None":
    if not endpoint:
        return None
    try:
        from plancha.server.tracing import Tracing

        return Tracing(endpoint)
    except ImportError as error:
        raise PlanchaError("traces need an extra: pip install 'plancha[otel]'") from error
