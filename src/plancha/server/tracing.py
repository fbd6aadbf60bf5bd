"""OpenTelemetry's spans, with vLLM's names. They are made once a request has ended."""

import os
import time
from itertools import pairwise

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from plancha.errors import PlanchaError, brief
from plancha.server.request_record import RequestRecord

_MAX_CHARACTERS = 300


class Tracing:
    def __init__(self, endpoint: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "plancha")}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("plancha")

    def close(self) -> None:
        """Send the spans that are left."""
        self._provider.shutdown()

    def export(self, record: RequestRecord, ended: float) -> str:
        """Returns the trace's id."""
        epoch = time.time_ns() - time.monotonic_ns()

        def stamp(seconds: float) -> int:
            return epoch + int(seconds * 1e9)

        caller = TraceContextTextMapPropagator().extract(record.headers)
        span = self._tracer.start_span(
            "llm_request", caller, trace.SpanKind.SERVER, start_time=stamp(record.arrived)
        )
        attributes = _attributes(record, ended)
        if span.is_recording() and record.phases:
            within = trace.set_span_in_context(span)
            names = {"queue": "queue", "prefill": "model_prefill", "decode": "model_decode"}
            for name, (start, end) in zip(names, pairwise(record.phases), strict=True):
                if start and start != end:  # one that was cut short ends with its request
                    end = end or ended
                    self._tracer.start_span(name, within, start_time=stamp(start)).end(stamp(end))
                    attributes[f"gen_ai.latency.time_in_{names[name]}"] = end - start
        span.set_attributes(attributes)
        if record.outcome == "error":
            span.set_status(trace.StatusCode.ERROR, record.reason)
        span.end(stamp(ended))
        return trace.format_trace_id(span.get_span_context().trace_id)


def _attributes(record: RequestRecord, ended: float) -> dict[str, str | float]:
    first_token = record.phases and record.phases.first_token
    values: dict[str, str | float | None] = {
        "gen_ai.request.id": record.id[:_MAX_CHARACTERS],
        "gen_ai.request.n": record.sequences,
        "gen_ai.response.model": record.model,
        "gen_ai.usage.prompt_tokens": record.usage.prompt,
        "gen_ai.usage.completion_tokens": record.usage.generated,
        "gen_ai.latency.time_to_first_token": first_token and first_token - record.arrived,
        "gen_ai.latency.e2e": ended - record.arrived,
        "http.response.status_code": record.status,
        "url.path": record.path[:_MAX_CHARACTERS],
        "plancha.cached_tokens": record.usage.cached,
        "plancha.key": record.account.key.name or None,
        "plancha.outcome": record.outcome,
        "plancha.reason": record.reason,
    }
    return {name: value for name, value in values.items() if value is not None}


def _exporter(endpoint: str) -> SpanExporter:
    usual = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    match protocol := os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", usual):
        case "grpc":
            from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

            return over_grpc.OTLPSpanExporter(endpoint)
        case "http/protobuf":
            from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

            return over_http.OTLPSpanExporter(endpoint)
    raise PlanchaError(f"OTLP's protocol must be grpc or http/protobuf, not {brief(protocol)}")
