"""Reloading and replacing a server's process, while clients go on."""

import itertools
import os
import pty
import signal
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import openai
import pytest

from plancha import PlanchaError
from plancha.cli import listening
from plancha.server.config import ServerConfig
from tests.support.keys import add_key, keys, write_certificate
from tests.support.programs import needs
from tests.support.servers import PLANCHA, answers_ok, free_port, launched, running, wait_until

BODY = {"prompt": "a", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def folder():
    """A socket's path must be short."""
    with TemporaryDirectory() as name:
        yield Path(name)


def read_until(process, words):
    return next(line for line in process.stderr if words in line)


@contextmanager
def under_load(url, clients, **options):
    """Half of them keep their connections. Yields a way to wait for another reply to each."""
    done, counts = threading.Event(), [0] * clients

    def keep_asking(at):
        closing = {"connection": "close"} if at % 2 else {}
        with httpx.Client(base_url=url, timeout=120, **options) as client:
            while not done.is_set():
                reply = client.post("/v1/completions", json=BODY, headers=closing)
                texts.add(reply.raise_for_status().json()["choices"][0]["text"])
                counts[at] += 1

    def go_on():
        before = counts[:]
        wait_until(lambda: any(x.done() for x in load) or all(map(int.__gt__, counts, before)))

    with ThreadPoolExecutor(clients) as pool:
        texts, load = set(), []
        load += [pool.submit(keep_asking, at) for at in range(clients)]
        try:
            go_on()
            yield go_on
            go_on()
        finally:
            done.set()
        assert [each.result() for each in load] == [None] * clients and len(texts) == 1


def test_a_reload_and_a_replacement_fail_no_request(tiny_model, folder):
    path, kept = folder / "keys", add_key(folder / "keys", "kept")
    revoked = add_key(path, "revoked")
    flags = [tiny_model, "--keys-file", path, "--handover-socket", folder / "handover"]
    flags += ["--enable-responses-store", "--batch-dir", folder / "batches", "--threads", 1]
    with ExitStack() as stack, ExitStack() as load:
        url, old, _ = stack.enter_context(launched(*flags))
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=kept["authorization"][7:], max_retries=0
        )
        stored = client.responses.create(model="", input="a", max_output_tokens=16)
        file = client.files.create(file=b"{}", purpose="batch")
        go_on = load.enter_context(under_load(url, 16, headers=kept))

        def statuses(*everyone):
            return [httpx.get(f"{url}/v1/models", headers=each).status_code for each in everyone]

        added = add_key(path, "added")
        keys(path, "revoke", "revoked")
        old.send_signal(signal.SIGHUP)
        assert "outcome=ok" in read_until(old, "what=keys")
        assert statuses(added, revoked) == [200, 401]
        sound = path.read_text()
        path.write_text(sound[:-9])
        old.send_signal(signal.SIGHUP)
        assert "outcome=kept" in read_until(old, "what=keys")
        assert statuses(added, revoked) == [200, 401]

        failed = subprocess.run(
            [*PLANCHA, "serve", *map(str, flags), "--port=0"], capture_output=True
        )
        assert failed.returncode == 1 and b"JSON" in failed.stderr and old.poll() is None
        path.write_text(sound)
        body = BODY | {"max_tokens": 500, "stream": True}
        with httpx.stream(
            "POST", f"{url}/v1/completions", json=body, headers=kept, timeout=120
        ) as long:
            lines = long.iter_lines()
            next(lines)
            same_url, _, _ = stack.enter_context(launched(*flags))
            assert same_url == url and "cause=handover" in read_until(old, " drain ")
            go_on()
            assert sum(line.startswith("data: {") for line in lines) == 499
        assert "unfinished_sequences=0" in read_until(old, " stop ") and old.wait(60) == 0
        assert client.responses.retrieve(stored.id).output == stored.output
        assert client.files.retrieve(file.id) == file


@needs("openssl")
def test_a_certificate_is_replaced_unless_the_new_one_is_bad(tiny_model, tmp_path):
    key, chain = tmp_path / "key.pem", tmp_path / "chain.pem"
    write_certificate(key, chain)
    first = ssl.create_default_context(cadata=chain.read_text())
    flags = "--ssl-keyfile", key, "--ssl-certfile", chain
    with launched(tiny_model, *flags) as (url, server, _), httpx.Client(verify=first) as kept:
        write_certificate(tmp_path / "later.pem", chain)
        server.send_signal(signal.SIGHUP)
        assert "outcome=kept" in read_until(server, "what=certificate")
        assert kept.get(f"{url}/health").is_success
        (tmp_path / "later.pem").replace(key)
        server.send_signal(signal.SIGHUP)
        assert "outcome=ok" in read_until(server, "what=certificate")
        assert answers_ok(
            f"{url}/health", verify=ssl.create_default_context(cadata=chain.read_text())
        )
        assert not answers_ok(f"{url}/health", verify=first)


def test_a_restart_on_systemd_s_socket_fails_no_request(tiny_model):
    """As systemd does, this keeps the socket, and passes it to each process as its file 3."""
    script = (
        "import os, sys; os.dup2(int(sys.argv[1]), 3); os.environ['LISTEN_PID'] = str(os.getpid())"
    )
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener, ExitStack() as stack:
        number = listener.fileno()
        command = [
            sys.executable,
            "-c",
            f"{script}; os.execv(sys.argv[2], sys.argv[2:])",
            str(number),
        ]
        options = {"pass_fds": [number], "env": os.environ | {"LISTEN_FDS": "1"}}
        url, old, _ = stack.enter_context(
            launched(tiny_model, command=command + PLANCHA, **options)
        )
        assert url.endswith(f":{listener.getsockname()[1]}")
        with under_load(url, 4):
            old.terminate()
            assert old.wait(60) == 0
            stack.enter_context(launched(tiny_model, command=command + PLANCHA, **options))


def test_a_unix_socket_is_served_until_the_terminal_closes(tiny_model, folder):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path := str(folder / "api"))
    terminal, ours = pty.openpty()
    with (
        running(*PLANCHA, "serve", tiny_model, "--uds", path, stderr=ours) as server,
        httpx.Client(transport=httpx.HTTPTransport(uds=path), base_url="http://proxied") as client,
    ):
        said = itertools.accumulate(iter(lambda: os.read(terminal, 4096), b""))
        assert any(b" start " in each for each in said)
        assert client.post("/v1/completions", json=BODY).is_success
        with pytest.raises(PlanchaError, match="in use"):
            listening.own_socket(ServerConfig(source="", uds=path))
        for each in terminal, ours:
            os.close(each)
        server.send_signal(signal.SIGHUP)
        server.wait(60)


def test_a_successor_must_name_the_address_that_it_inherits():
    with listening.bind("127.0.0.1", port := free_port()) as listener:
        listening.check_inherited([listener], ServerConfig(source="", host="127.0.0.1", port=port))
        for other in {"port": port - 1}, {"host": "127.0.0.2", "port": port}, {"uds": "api"}:
            with pytest.raises(PlanchaError, match=f"listens at http://127.0.0.1:{port}"):
                listening.check_inherited([listener], ServerConfig(source="", **other))
