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
from unittest.mock import patch

import httpx
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from plancha.cli.listening import bind
from plancha.cli.offering import open_models
from plancha.cli.serve import serve
from plancha.runtime import Runtime
from plancha.server.app import create_app
from plancha.server.config import ServerConfig
from plancha.server.connection import BoundedConnection
from plancha.server.models import Models
from plancha.server.offers import Offer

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
    settings = ServerConfig(**{"source": "tiny"} | options)
    models = Models(settings, Runtime())
    models.adopt(generator, Offer(settings))
    with hosting(models, settings.port if "port" in options else 0) as url:
        yield url


@contextmanager
def offering(*arguments):
    """Yield the URL and the models of `plancha serve`, in this process."""
    # --download-dir sets a variable.
    with patch.dict(os.environ), serve.make_context("serve", list(map(str, arguments))) as context:
        options = dict(context.params)
        models = open_models(options.pop("models"), options.pop("entries"), options)
        with hosting(models) as url:
            yield url, models


@contextmanager
def hosting(models, port=0):
    app = create_app(models)
    server = uvicorn.Server(uvicorn.Config(app, http=BoundedConnection, log_level="error"))
    with bind("127.0.0.1", port) as listener:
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
