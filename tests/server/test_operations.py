"""Metrics, keys, queues, health and shutdown."""

import json
import shutil
import signal
import ssl
import subprocess
import threading
from contextlib import contextmanager

import httpx
import openai
import pytest

from plancha.server import metrics
from tests.server.test_lifecycle import ENDLESS, send
from tests.support.keys import write_certificate
from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator
from tests.support.servers import free_port, launched, scrape, serving, wait_until

SHORT = {"prompt": "a" * 40, "max_tokens": 5}


def complete(url, body=SHORT, **options):
    return httpx.post(f"{url}/v1/completions", json=body, **options)


def test_gauges_are_there_from_the_start_and_follow_the_queue():
    with serving(scripted_generator([50], 0.01, max_num_seqs=1), max_num_queued_reqs=4) as url:
        gauges = [
            "num_requests_running",
            "num_requests_waiting",
            "kv_cache_usage_perc",
            "gpu_cache_usage_perc",
        ]
        assert [scrape(url)[name] for name in gauges] == [0, 0, 0, 0]
        clients = [send(url, ENDLESS) for _ in range(4)]
        wait_until(lambda: [scrape(url)[name] for name in gauges[:2]] == [1, 3])
        assert 0 < scrape(url)["gpu_cache_usage_perc"] < 1
        refused = complete(url)
        assert refused.status_code == 503 and "queue is full" in refused.text
        for client in clients:
            client.close()
        wait_until(lambda: scrape(url)["request_success_totalabort"] == 4)
        assert [scrape(url)[name] for name in gauges] == [0, 0, 0, 0]


def test_counters_and_histograms_add_up():
    with serving(scripted_generator([50])) as url:
        complete(url), complete(url)
        values, text = scrape(url), httpx.get(f"{url}/metrics").text
    expected = {
        "prompt_tokens_total": 82,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 82,
        "prefix_cache_hits_total": 40,
        "request_success_totallength": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_prefill_kv_computed_tokens_sum": 42,
        "iteration_tokens_total_sum": 50,
    }
    assert {name: values[name] for name in expected} == expected
    phases = sum(
        values[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode")
    )
    assert phases == pytest.approx(values["e2e_request_latency_seconds_sum"])
    assert 'block_size="32"' in text and 'le="2560.0",model_name="tiny"' in text


def test_throughput_is_logged_without_the_prompt(monkeypatch, caplog):
    monkeypatch.setattr(metrics, "_LOG_SECONDS", 0.02)
    with caplog.at_level("INFO", "plancha"), serving(scripted_generator([50], 0.01)) as url:
        complete(url, {"prompt": "a secret"})
    assert "generated; 1 running, 0 waiting" in caplog.text and "secret" not in caplog.text


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_a_real_prometheus_scrapes_it(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def generated():
        try:
            reply = httpx.get(f"http://{address}/api/v1/query?query=vllm:generation_tokens_total")
            return reply.json()["data"]["result"][0]["value"][1]
        except (httpx.TransportError, ValueError, LookupError):
            return None

    with serving(scripted_generator([50]), api_key=["k"]) as url:
        complete(url, headers={"x-api-key": "k"})
        job = {
            "job_name": "plancha",
            "scrape_interval": "1s",
            "static_configs": [{"targets": [url[7:]]}],
        }
        (config := tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = [
            f"--config.file={config}",
            f"--web.listen-address={address}",
            f"--storage.tsdb.path={tmp_path}/data",
        ]
        with subprocess.Popen(["prometheus", *flags]) as process:
            try:
                wait_until(lambda: generated() == "5")
            finally:
                process.terminate()


def test_a_key_guards_all_but_probes_and_metrics():
    with serving(scripted_generator([50]), api_key=["one", "two"]) as url:
        for path in ("/health", "/ping", "/metrics"):
            assert httpx.get(url + path).status_code == 200
        for path in (
            "/v1/models",
            "/version",
            "/tokenize",
            "/detokenize",
            "/v1/completions",
            "/health/x",
        ):
            refused = httpx.post(url + path, json=SHORT)
            assert refused.status_code == refused.json()["error"]["code"] == 401
            assert refused.headers["www-authenticate"].startswith("Bearer")
        for header in ("Bearer three", "Bearer", "Basic one", "one"):
            assert complete(url, headers={"authorization": header}).status_code == 401
        assert complete(url, headers={"authorization": "bEARER one"}).is_success
        assert list(openai.OpenAI(base_url=f"{url}/v1", api_key="two").models.list())


def test_only_listed_origins_pass_a_browsers_preflight(url):
    def allowed(url, origin):
        headers = {
            "origin": origin,
            "access-control-request-method": "POST",
            "access-control-request-headers": "authorization",
        }
        return httpx.options(f"{url}/v1/completions", headers=headers).headers.get(
            "access-control-allow-origin"
        )

    with serving(
        scripted_generator([50]), api_key=["k"], allowed_origins=["https://a.example"]
    ) as open_url:
        assert allowed(open_url, "https://a.example") == "https://a.example"
        assert allowed(open_url, "https://b.example") is None
    assert allowed(url, "https://a.example") is None


def test_health_notices_a_stalled_step_and_its_end():
    generator, released = scripted_generator([50]), threading.Event()
    run = generator.engine.backend.run
    generator.engine.backend.run = lambda batch: released.wait() and run(batch)
    with serving(generator, stall_timeout=0.2) as url:
        client = send(url, SHORT)
        try:
            wait_until(lambda: "stalled" in httpx.get(f"{url}/health").text)
            assert complete(url).status_code == 503
        finally:
            released.set()
        assert client.getresponse().status == 200
        assert httpx.get(f"{url}/health").status_code == 200


def test_a_client_that_does_not_read_holds_nobody_up():
    with serving(scripted_generator([50])) as url:
        # A long id is in every chunk, so that they come to more than the sockets can hold.
        body = {"stream": True, "n": 8, "max_tokens": 1500, "request_id": "i" * 512}
        silent = send(url, ENDLESS | body)
        wait_until(lambda: scrape(url)["generation_tokens_total"] == 12_000)
        assert complete(url).is_success
        silent.close()


def test_detokenize_and_version(url):
    assert httpx.post(f"{url}/detokenize", json={"tokens": [0, *byte_ids("é")]}).json() == {
        "prompt": "<s>é"
    }
    assert httpx.post(f"{url}/detokenize", json={"tokens": [-1]}).status_code == 400
    assert httpx.get(f"{url}/version").json()["version"][0].isdigit()


@contextmanager
def streaming(url, tokens):
    """Yields the lines that follow the first."""
    body = {"prompt": "a", "max_tokens": tokens, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=60) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        yield lines


def test_sigterm_fails_readiness_drains_and_exits_cleanly(small_model):
    with launched(small_model, "--shutdown-timeout", 120, "--threads", 1) as (url, process, _):
        # The longer one keeps the server draining for as long as the test needs.
        with streaming(url, 4000), streaming(url, 30) as lines:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: httpx.get(f"{url}/health").status_code == 503)
            assert complete(url).status_code == 503
            *_, last, done = lines
            assert '"length"' in last and done == "data: [DONE]"
        assert process.wait(30) == 0


def test_a_request_that_outlasts_the_shutdown_timeout_is_told(small_model):
    with (
        launched(small_model, "--shutdown-timeout", 1, "--threads", 1) as (url, process, _),
        streaming(url, 4000) as lines,
    ):
        process.send_signal(signal.SIGTERM)
        *_, last, done = lines
        assert "shutting down" in last and done == "data: [DONE]"
        assert process.wait(30) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(tiny_model, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    write_certificate(key, certificate)
    with launched(tiny_model, "--ssl-keyfile", key, "--ssl-certfile", certificate) as (url, *_):
        assert url.startswith("https:")
        assert complete(url, verify=ssl.create_default_context(cafile=certificate)).is_success
