"""Who is let in, and what a connection may hold."""

import json
import socket
import threading
from contextlib import ExitStack
from http.client import HTTPResponse

import anthropic
import httpx
import openai
import pytest
from starlette.exceptions import HTTPException

from plancha.cooperation import checkpoint
from plancha.server import bodies, connection
from tests.support.models import byte_ids
from tests.support.scripted import scripted_generator
from tests.support.servers import scrape, serving, wait_until

BODY = {"prompt": "hi", "max_tokens": 1}


def scripted(**options):
    return serving(scripted_generator(byte_ids("a")), **options)


@pytest.fixture(scope="module")
def url():
    with scripted(enable_dev_routes=True, allowed_origins=["https://app.example"]) as url:
        yield url


def status_as(url, host, **headers):
    return httpx.get(f"{url}/v1/models", headers={"host": host} | headers).status_code


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=30)


def begin_post(url, length, content):
    link = connect(url)
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    link.sendall(f"{head}content-length: {length}\r\n\r\n".encode() + content)
    return link


def reply_on(link):
    with HTTPResponse(link) as reply:
        reply.begin()
        return reply.status, reply.read().decode()


def test_loopback_with_no_key_answers_only_to_local_names(url):
    for host in ("localhost:8000", "LOCALHOST.", "app.localhost", "127.0.0.1:1", "[::1]:8000"):
        assert status_as(url, host) == 200
    for host in ("rebound.example:8000", "localhost.example", "127.0.0.1.example", "[::1.example"):
        assert status_as(url, host) == 403
    refusal = httpx.get(url, headers={"host": "rebound.example"})
    assert refusal.status_code == 403 and "--allowed-hosts" in refusal.text


@pytest.mark.parametrize(
    ("options", "statuses"),
    [
        ({"allowed_hosts": ["LLM.example:443"]}, [200, 403]),
        ({"allowed_hosts": ["llm.example"], "is_local": False}, [200, 403]),
        ({"allowed_hosts": ["*"]}, [200, 200]),
        ({"is_local": False}, [200, 200]),
        ({"api_key": ["k"]}, [200, 200]),
    ],
)
def test_other_names_are_served_when_listed_or_not_at_risk(options, statuses):
    with scripted(**options) as url:
        hosts = ["llm.example", "other.example"]
        assert [status_as(url, host, authorization="Bearer k") for host in hosts] == statuses


def test_another_site_cannot_post_to_a_route_with_no_body(url):
    def status(**request):
        return httpx.post(f"{url}/reset_prefix_cache", **request).status_code

    assert status() == status(json={}) == status(headers={"origin": "https://app.example"}) == 200
    assert status(content="x", headers={"content-type": "text/plain;charset=UTF-8"}) == 400
    for origin in ("https://other.example", "null"):
        assert status(headers={"origin": origin}) == 403
        assert status(headers={"origin": origin}, data={"a": "b"}) == 403


def test_the_official_clients_read_a_401():
    with scripted(api_key=["right"]) as url:
        with pytest.raises(openai.AuthenticationError) as refusal:
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
        assert refusal.value.type == "AuthenticationError"
        assert refusal.value.response.headers["www-authenticate"] == "Bearer"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic.Anthropic(base_url=url, api_key="wrong").messages.count_tokens(
                model="tiny", messages=[]
            )
        assert refusal.value.body["error"]["type"] == "authentication_error"


def test_a_503_says_when_to_try_again():
    with scripted(max_num_queued_reqs=1) as url:
        refusal = httpx.post(f"{url}/v1/completions", json=BODY | {"n": 2})
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")


def test_a_body_or_headers_that_stop_coming_are_given_up(url, monkeypatch):
    monkeypatch.setattr(bodies, "IDLE_SECONDS", 0.2)
    with begin_post(url, 100, b"{") as halfway, connect(url) as silent, connect(url) as headless:
        headless.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: local")
        assert reply_on(halfway)[0] == 408
        assert halfway.recv(1) == silent.recv(1) == headless.recv(1) == b""


def test_a_client_that_stops_reading_loses_its_stream(url, monkeypatch):
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.2)
    # A long id is in every chunk, and so soon fills the socket.
    body = {"prompt": "a", "n": 16, "max_tokens": 60_000, "stream": True, "request_id": "i" * 512}
    content = json.dumps(body).encode()
    with begin_post(url, len(content), content):
        wait_until(lambda: scrape(url).get("request_success_totalabort") == 16)


def test_messages_are_limited_in_number(url):
    messages = [{"role": "user", "content": ""}] * 16_385
    refusal = httpx.post(f"{url}/v1/chat/completions", json={"messages": messages})
    assert refusal.status_code == 400 and "16385 messages, and the limit is 16384" in refusal.text


def test_half_sent_bodies_make_way_for_a_whole_one(url, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 1 << 20)
    with ExitStack() as stack:
        first = stack.enter_context(begin_post(url, 1 << 20, b" " * 700_000))
        assert httpx.post(f"{url}/v1/completions", json=BODY).status_code == 200
        whole = json.dumps(BODY).encode().ljust(700_000)
        second = stack.enter_context(begin_post(url, len(whole), whole))
        assert reply_on(second)[0] == 200
        status, text = reply_on(first)
    assert status == 503 and "more than 1048576 bytes" in text


def test_what_is_too_large_is_refused_before_it_has_all_come(url):
    with begin_post(url, 17 << 20, b"{") as link:
        assert reply_on(link)[0] == 413
    with connect(url) as link:
        link.sendall(b"GET /health HTTP/1.1\r\nx-long: " + b"a" * 65_536)
        assert reply_on(link) == (400, "The headers are larger than 65536 bytes.")


@pytest.mark.parametrize(
    ("item", "count", "complaint"),
    [
        ("1", bodies.MAX_VALUES + 1, "more than 2097152 values"),
        ("[]", bodies.MAX_KEYS_AND_CONTAINERS, "keys, objects and arrays"),
        ('{"a":1}', bodies.MAX_KEYS_AND_CONTAINERS // 2, "keys, objects and arrays"),
        ("[" * 63 + "]" * 63, 1, "nested too deeply"),
    ],
    ids=["values", "arrays", "keys", "depth"],
)
def test_a_body_of_too_many_small_values_is_not_parsed(item, count, complaint):
    items = ",".join([item] * count)
    with pytest.raises(HTTPException, match=complaint):
        bodies.parse_json(f'{{"a": "\\\\", "b": [{items}]}}'.encode())
    within_text = {"a": '\\"', "b": f'"{items}'}
    assert bodies.parse_json(json.dumps(within_text).encode()) == within_text


def test_long_preparations_hold_up_nobody_and_stop_when_their_clients_leave():
    generator, working = scripted_generator(byte_ids("a")), set()
    encode = generator.encode

    def endless(text, **how):
        working.add(threading.get_ident())
        try:
            while text == "endless":
                checkpoint()
        finally:
            working.remove(threading.get_ident())
        return encode(text, **how)

    generator.encode = endless
    content = json.dumps({"prompt": "endless"}).encode()
    with serving(generator) as url:
        with ExitStack() as stack:
            for _ in range(6):
                stack.enter_context(begin_post(url, len(content), content))
            wait_until(lambda: len(working) == 6)
            assert httpx.post(f"{url}/v1/completions", json=BODY, timeout=30).status_code == 200
        wait_until(lambda: not working)
