"""The log's line for each request, its spans, and the metrics of statuses and keys."""

import json
import logging
import shlex
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from tests.support.keys import add_key
from tests.support.loading import load_generator
from tests.support.scripted import scripted_generator
from tests.support.servers import launched, serving, wait_until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "plancha")

    def read(count):
        wait_until(lambda: len([x for x in caplog.messages if " request " in x]) >= count)
        words = [shlex.split(each)[2:] for each in caplog.messages if " request " in each]
        return [dict(word.split("=", 1) for word in each) for each in words]

    return read


def test_a_line_says_what_a_request_used_and_agrees_with_its_reply(tiny_model, tmp_path, lines):
    headers, body = (
        add_key(tmp_path / "keys", "team"),
        {"prompt": [7] * 40, "max_tokens": 3, "n": 2},
    )
    options = {"keys_file": str(tmp_path / "keys"), "enable_log_requests": True}
    with serving(load_generator(tiny_model), **options) as url:
        for path in "/health", "/ping", "/metrics", "/":
            httpx.get(url + path)
        for _ in range(2):
            body["ignore_eos"] = True
            reply = httpx.post(f"{url}/v1/completions", json=body, headers=headers).json()
        httpx.get(f"{url}/v1/no/such/thing", headers=headers)
        _, line, unknown = lines(3)
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    expected = {"key": "team", "model": "tiny", "status": "200", "outcome": "length"}
    expected |= {"prompt_tokens": "40", "cached_tokens": "39", "output_tokens": "6"}
    assert line.items() >= expected.items() and reply["id"] == f"cmpl-{line['id']}"
    prepare, queue, first, whole = (
        float(line[f"{each}_ms"]) for each in ("prepare", "queue", "first_token", "duration")
    )
    assert 0 < prepare + queue - 0.15 < first <= whole
    assert (unknown["status"], unknown["outcome"]) == ("404", "refused")
    values = {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}
    assert values["plancha:key_tokens_total", "team", "generated", "tiny"] == 12
    assert values["plancha:key_requests_total", "team", "tiny", "length"] == 2
    assert values["http_requests_total", "/v1/completions", "POST", "200"] == 2
    assert values["http_requests_total", "none", "GET", "404"] == 1
    assert values["process_resident_memory_bytes",] > 1 << 20


def test_a_stream_that_is_left_or_that_fails_does_not_read_as_ok(lines):
    generator = scripted_generator([50, -1, 50], 0.002)
    body = {"prompt": "a", "max_tokens": 60_000, "stream": True}
    with serving(generator, enable_log_requests=True) as url:
        httpx.post(f"{url}/v1/completions", json=body)
        with httpx.stream("POST", f"{url}/v1/completions", json=body) as reply:
            next(reply.iter_lines())
        lines(2)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{url}/v1/completions", json=body | {"stream": False}, timeout=0.2)
        found = [(each["status"], each["outcome"]) for each in lines(3)]
    assert found == [("200", "error"), ("200", "aborted"), ("499", "aborted")]


def test_a_refusal_has_its_reason_and_none_of_the_user_s_text(lines, caplog):
    forged = "x\n2026-01-01T00:00:00.000Z request id=forged \u2028\x1b[2J"
    bodies = [
        {"prompt": "PRIVATE " * 9000},
        {"prompt": "a", "model": "PRIVATE"},
        {"prompt": [{"PRIVATE": 1}]},
        {"prompt": "a", "structured_outputs": {"regex": "(PRIVATE"}},
        {"prompt": "PRIVATE", "request_id": forged},
    ]
    with serving(scripted_generator([50]), enable_log_requests=True, api_key=["SECRET"]) as url:
        for body in bodies:
            httpx.post(f"{url}/v1/completions?PRIVATE", json=body, headers={"x-api-key": "SECRET"})
        httpx.post(f"{url}/v1/%0Aforged", json={}, headers={"x-api-key": "SECRETS"})
        reasons = [each.get("reason") for each in lines(6)]
    assert "maximum context length" in reasons[0] and "key is missing or wrong" in reasons[5]
    assert reasons[1:5] == ["unknown model", "invalid prompt", "invalid structured_outputs", None]
    assert all(each.isprintable() and each.isascii() for each in caplog.messages)
    assert "PRIVATE" not in caplog.text and "SECRET" not in caplog.text


def test_every_line_is_json_from_start_to_stop(tiny_model):
    with launched(tiny_model, "--log-format", "json", "--enable-log-requests") as (
        url,
        server,
        log,
    ):
        httpx.post(f"{url}/v1/completions", json={"prompt": "a"}).raise_for_status()
        server.terminate()
        entries = list(map(json.loads, (log + server.stderr.read()).splitlines()))
    events = [each for each in entries if "event" in each]
    assert [each["event"] for each in events] == ["start", "request", "drain", "stop"]
    assert events[1]["prompt_tokens"] > 0 and all(each["time"].endswith("Z") for each in entries)


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        scopes = (scope for each in request.resource_spans for scope in each.scope_spans)
        self.spans += [span for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_spans_join_the_caller_s_trace(lines):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    options = {"otlp_traces_endpoint": endpoint, "enable_log_requests": True}
    with serving(scripted_generator([50], 0.002), **options) as url:
        for flags in "01", "00":  # the second is not sampled
            headers = {"traceparent": f"00-{TRACE}-{CALLER}-{flags}"}
            httpx.post(f"{url}/v1/completions", json={"prompt": "PRIVATE"}, headers=headers)
        httpx.get(f"{url}/health")
    receiver.stop(None)
    queue, prefill, decode, whole = spans = collector.spans
    assert [each.name for each in spans] == ["queue", "prefill", "decode", "llm_request"]
    assert {each.trace_id.hex() for each in spans} == {TRACE} == {lines(1)[0]["trace"]}
    assert [each.parent_span_id.hex() for each in spans] == [whole.span_id.hex()] * 3 + [CALLER]
    times = [
        t for x in (queue, prefill, decode) for t in (x.start_time_unix_nano, x.end_time_unix_nano)
    ]
    times = [whole.start_time_unix_nano, *times, whole.end_time_unix_nano]
    assert times == sorted(times)
    attributes = {each.key: each.value for each in whole.attributes}
    assert attributes["gen_ai.usage.completion_tokens"].int_value == 16
    assert attributes["gen_ai.latency.time_in_model_decode"].double_value >= 15 * 0.002
    assert "PRIVATE" not in str(spans)
