"""What counts as a request, and a request's own timings."""

import httpx
import pytest

from tests.server.test_lifecycle import ENDLESS, events, send
from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator
from tests.support.servers import scrape, serving, wait_until

BEAMS = {"prompt": "a" * 40, "use_beam_search": True, "n": 3, "ignore_eos": True}


def changes(url, action):
    before = scrape(url)
    result = action()
    return result, {name: value - before[name] for name, value in scrape(url).items()}


def complete(url, **body):
    return httpx.post(f"{url}/v1/completions", json=body).json()


def test_a_beam_search_is_one_request_with_the_tokens_of_its_usage(url):
    complete(url, **BEAMS, max_tokens=1)
    reply, changed = changes(url, lambda: complete(url, **BEAMS, max_tokens=5))
    usage = reply["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (15, 40)
    expected = {
        "request_success_totallength": 1,
        "request_success_totalabort": 0,
        "prompt_tokens_total": 41,
        "prefix_cache_queries_total": 41,
        "prefix_cache_hits_total": 40,
        "generation_tokens_total": 15,
        "request_generation_tokens_sum": 15,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_max_tokens_sum": 5,
        "request_params_n_sum": 3,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 4,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: changed[name] for name in expected} == expected
    parts = changed["time_to_first_token_seconds_sum"] + changed["inter_token_latency_seconds_sum"]
    assert parts == pytest.approx(changed["e2e_request_latency_seconds_sum"])


def test_a_beam_search_that_is_left_is_one_abort():
    with serving(scripted_generator([50], 0.002)) as url:
        client = send(url, BEAMS | ENDLESS)
        wait_until(lambda: scrape(url)["inter_token_latency_seconds_count"])
        client.close()
        wait_until(lambda: scrape(url)["request_success_totalabort"])
        wait_until(lambda: not scrape(url)["num_requests_running"])
        values = scrape(url)
    assert (values["request_success_totalabort"], values["request_success_totallength"]) == (1, 0)


def test_a_probe_is_no_request(url):
    response, changed = changes(url, lambda: httpx.get(f"{url}/health_generate"))
    assert response.is_success
    assert all(x.startswith(("iteration", "process_")) for x, change in changed.items() if change)


def test_choices_count_as_requests_and_their_number_counts_once(url):
    body = {"prompt": ["a", "b"], "n": 3, "max_tokens": 2, "ignore_eos": True}
    _, changed = changes(url, lambda: complete(url, **body))
    assert changed["request_success_totallength"] == 6
    assert (changed["request_params_n_count"], changed["request_params_n_sum"]) == (2, 6)
    assert changed["request_max_num_generation_tokens_sum"] == 4


def test_an_embedding_is_a_request_that_generates_nothing(url, client):
    _, changed = changes(url, lambda: client.embeddings.create(model="tiny", input="abc"))
    names = "request_success_totalstop", "prompt_tokens_total", "generation_tokens_total"
    assert [changed[name] for name in names] == [1, 4, 0]


def test_the_reasons_for_waiting_and_the_caches_size():
    with serving(scripted_generator([50], 0.01, max_num_seqs=1)) as url:
        clients = [send(url, ENDLESS) for _ in range(3)]
        waiting = 'by_reason{engine="0",model_name="tiny",reason="capacity"} 2.0'
        wait_until(lambda: waiting in httpx.get(f"{url}/metrics").text)
        text = httpx.get(f"{url}/metrics").text
        for client in clients:
            client.close()
    assert 'reason="deferred"} 0.0' in text
    assert 'kv_cache_max_concurrency="2.0",kv_cache_size_tokens="131072"' in text


def test_a_reply_can_have_its_own_timings():
    generator = scripted_generator(byte_ids("abcde\u00e9"))
    with serving(generator, enable_per_request_metrics=True) as url:
        timings = complete(url, prompt="a", max_tokens=5)["metrics"]
        values = scrape(url)
        body = {"prompt": "a", "max_tokens": 2, "stream_options": {"include_usage": True}}
        streamed = events(url, body)[-1]["metrics"]
        assert complete(url, prompt="a", n=2)["metrics"] is None
    phases = {"queue_time": "queue", "time_to_first_token": "prefill", "generation_time": "decode"}
    for ours, phase in phases.items():
        seconds = values[f"request_{phase}_time_seconds_sum"]
        assert timings[f"{ours}_ms"] == pytest.approx(1000 * seconds)
    assert timings["mean_itl_ms"] == pytest.approx(timings["generation_time_ms"] / 4)
    seconds = values["request_inference_time_seconds_sum"]
    assert timings["tokens_per_second"] == pytest.approx(5 / seconds)
    # The stream's first token is only half of a character.
    assert streamed["time_to_first_content_token_ms"] > streamed["time_to_first_token_ms"]
    assert timings["time_to_first_content_token_ms"] is None
