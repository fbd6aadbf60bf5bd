"""Real servers on loopback, in this process or in one of their own."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from plancha.cli.listening import bind
from plancha.server.app import create_app
from plancha.server.config import ServerConfig
from plancha.server.connection import BoundedConnection
from plancha.server.service import Service

PLANCHA = [sys.executable, "-m", "plancha"]


def resident_bytes(process):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def scrape(url):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return {
        (sample.name.removeprefix("vllm:") + sample.labels.get("finished_reason", "")): sample.value
        for family in families
        for sample in family.samples
    }


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


@contextmanager
def serving(generator, **options):
    """Yield the URL of a server whose model is called `tiny`."""
    app = create_app(Service(generator, ServerConfig(source="tiny", **options)))
    server = uvicorn.Server(uvicorn.Config(app, http=BoundedConnection, log_level="error"))
    with bind("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def launched(*arguments, command=PLANCHA, **options):
    """Yield the URL, the process and the start-up log of `plancha serve`."""
    with subprocess.Popen(
        [*command, "serve", *map(str, arguments), "--port", "0"],
        stderr=subprocess.PIPE,
        text=True,
        **options,
    ) as process:
        try:
            log = ""
            while not (url := re.search(r"\w+://127\.0\.0\.1:\d+", log)):
                line = process.stderr.readline()
                assert line, f"the server exited:\n{log}"
                log += line
            yield url[0], process, log
        finally:
            process.terminate()


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


def answers_ok(url, **options):
    try:
        return httpx.get(url, **options).is_success
    except httpx.TransportError:
        return False
