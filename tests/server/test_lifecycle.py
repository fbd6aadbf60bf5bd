"""Clients that leave, and engines that fail."""

import http.client
import json

import httpx
import pytest

from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator
from tests.support.servers import serving, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 60_000}


def send(url, body):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request(
        "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
    )
    return connection


def events(url, body):
    lines = httpx.post(f"{url}/v1/completions", json=body | {"stream": True}).text.split("\n\n")
    assert lines[-2:] == ["data: [DONE]", ""]
    return [json.loads(line.removeprefix("data: ")) for line in lines[:-2]]


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_aborts_running_and_queued_requests(stream):
    generator = scripted_generator([50], seconds_per_step=0.01, max_num_seqs=1)
    scheduler = generator.engine.scheduler
    with serving(generator) as url:
        running = send(url, ENDLESS | {"stream": stream})
        wait_until(lambda: scheduler.running)
        queued = send(url, {"prompt": "b" * 5000, "stream": stream})
        wait_until(lambda: scheduler.waiting)
        queued.close()
        wait_until(lambda: not scheduler.waiting)
        running.close()
        wait_until(lambda: scheduler.cache.pool.available == scheduler.cache.pool.pages)
    assert generator.engine.backend.tokens_computed < 5000


def test_streamed_text_is_never_part_of_a_character_or_a_stop_string():
    with serving(scripted_generator(byte_ids("🦩щ EN END."))) as url:
        chunks = events(url, {"prompt": "a", "stop": "END"})
    assert [text for chunk in chunks if (text := chunk["choices"][0]["text"])] == [
        "🦩",
        "щ",
        " ",
        "EN ",
    ]


def test_a_request_with_no_token_to_choose_fails_alone():
    with serving(scripted_generator([50, -1, 50])) as url:
        assert "no token to choose" in events(url, ENDLESS)[-1]["error"]["message"]
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a"}).is_success
        assert httpx.get(f"{url}/health").status_code == 200


def test_a_dead_engine_fails_requests_and_health():
    with serving(scripted_generator([50, RuntimeError("out of order")])) as url:
        first, last = events(url, ENDLESS)
        assert first["choices"] and "out of order" in last["error"]["message"]
        assert httpx.post(f"{url}/v1/completions", json=ENDLESS).status_code == 503
        assert httpx.get(f"{url}/health").status_code == 503
