"""The HTTP client, against servers that send given bytes."""

import base64
import email.utils
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from plancha import PlanchaError
from plancha.toolkit.endpoint import Endpoint

FINE = b'HTTP/1.1 200 OK\r\n\r\n{"data": [{"id": "m"}]}'


def refusal(status, header="X: y"):
    return f"HTTP/1.1 {status} No\r\n{header}\r\n\r\n".encode()


@contextmanager
def answering(*replies):
    """Each is bytes, or a function of the file to write to. Yields the port and the requests."""
    requests, waiting = [], list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, self.headers))
            self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = waiting.pop(0)
            reply(self.wfile) if callable(reply) else self.wfile.write(reply)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    noted = []
    monkeypatch.setattr(
        "urllib3.util.retry.time", SimpleNamespace(sleep=noted.append, time=lambda: 0)
    )
    return noted


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("1.5", 1.5), ("9999", 120), (email.utils.formatdate(30, usegmt=True), 30)],
)
def test_a_patient_call_heeds_retry_after(waits, header, seconds):
    with answering(FINE, refusal(429, f"Retry-After: {header}"), FINE) as (port, _):
        assert Endpoint(f"127.0.0.1:{port}").post("/a", {}, retry=True)
    assert waits == [seconds]


def test_a_patient_call_backs_off_and_then_gives_up(waits):
    faults = b"", refusal(500, "Retry-After: soon"), refusal(408), refusal(502), refusal(503)
    with answering(FINE, *faults) as (port, _), pytest.raises(PlanchaError, match="answered 503"):
        Endpoint(f"127.0.0.1:{port}").post("/a", {}, retry=True)
    assert list(map(int, waits)) == [2, 4, 8]


def test_a_measured_call_is_never_made_twice():
    with answering(FINE, refusal(503, "Retry-After: 0"), b"") as (port, requests):
        endpoint = Endpoint(f"127.0.0.1:{port}")
        for complaint in ("answered 503", "closed connection"):
            with pytest.raises(PlanchaError, match=complaint):
                list(endpoint.stream("/a", {}))
    assert len(requests) == 3


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_event_is_given_before_the_next_is_sent(is_chunked):
    taken, in_time = threading.Event(), []

    def reply(file):
        def send(piece):
            file.write(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)

        file.write(
            b"HTTP/1.1 200 OK\r\n" + b"Transfer-Encoding: chunked\r\n" * is_chunked + b"\r\n"
        )
        send(b'data: {"n": 1}\r\n\r\ndata: {"n": "\xc3')
        in_time.append(taken.wait(10))
        send(b'\xa9"}\n\ndata: [DONE]\n\n')
        send(b"")

    with answering(FINE, reply) as (port, _):
        events = Endpoint(f"127.0.0.1:{port}").stream("/a", {})
        assert next(events) == {"n": 1}
        taken.set()
        assert (list(events), in_time) == ([{"n": "é"}], [True])


def test_a_redirect_is_named_and_not_followed():
    with answering() as (other, strays):
        moved = refusal(307, f"Location: http://127.0.0.1:{other}/v1")
        with (
            answering(FINE, moved) as (port, _),
            pytest.raises(PlanchaError, match=f"to .*{other}"),
        ):
            Endpoint(f"127.0.0.1:{port}", "key").post("/a", {}, retry=True)
    assert not strays


@pytest.mark.parametrize(
    ("host", "is_proxied"),
    [("127.0.0.1", False), ("localhost", False), ("near.test", False), ("far.test", True)],
)
def test_the_proxy_is_for_other_machines_that_are_not_excepted(monkeypatch, host, is_proxied):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    with answering(FINE) as (proxy, proxied), answering(FINE) as (port, direct):
        monkeypatch.setenv("http_proxy", f"http://me:a%40b@127.0.0.1:{proxy}")
        monkeypatch.setenv("no_proxy", "near.test")
        Endpoint(f"{host}:{port}")
    [(path, headers)] = proxied if is_proxied else direct
    assert path == f"http://{host}:{port}" * is_proxied + "/v1/models"
    login = f"Basic {base64.b64encode(b'me:a@b').decode()}"
    assert headers["proxy-authorization"] == (login if is_proxied else None)


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "http://[::1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(PlanchaError, match="is not an HTTP URL"):
        Endpoint(url)


def test_a_key_that_cannot_be_sent_is_not_shown():
    with answering() as (port, _), pytest.raises(PlanchaError, match="line break") as caught:
        Endpoint(f"127.0.0.1:{port}", "secret\r")
    assert "secret" not in str(caught.value)
