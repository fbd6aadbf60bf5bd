"""Plancha as a container's first process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from tests.support.servers import PLANCHA, answers_ok, free_port, running, wait_until

UNSHARE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
KILLED = 128 + signal.SIGTERM

pytestmark = pytest.mark.skipif(
    subprocess.run(" ".join([*UNSHARE, "true"]), shell=True, capture_output=True).returncode != 0,
    reason="it needs a namespace of process ids",
)


@contextmanager
def contained(*command, **options):
    """Yields a function that sends a signal to the first process, and gives its exit status."""
    with running(*UNSHARE, *command, **options) as outer:

        def stop(number):
            [first] = psutil.Process(outer.pid).children()
            first.send_signal(number)
            return outer.wait(30)

        yield stop


def test_sigterm_ends_a_download():
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
        }
        command = *PLANCHA, "serve", "some/model", "--port", 0
        with contained(*command, env=os.environ | settings) as stop, hub.accept()[0]:
            assert stop(signal.SIGTERM) == KILLED


def test_sigterm_ends_a_native_call_that_holds_the_interpreter(tmp_path):
    script = f"""
import ctypes, plancha.cli
libc = ctypes.PyDLL(None)
plancha.cli.plancha = lambda: libc.system(b"touch {tmp_path}/busy; sleep 600")
plancha.cli.main()"""
    with contained(sys.executable, "-c", script) as stop:
        wait_until((tmp_path / "busy").exists)
        assert stop(signal.SIGTERM) == KILLED


def test_a_server_still_stops_cleanly(tiny_model):
    port = free_port()
    with contained(*PLANCHA, "serve", tiny_model, "--port", port, "--threads", 1) as stop:
        wait_until(lambda: answers_ok(f"http://127.0.0.1:{port}/health"))
        assert stop(signal.SIGTERM) == 0


def test_an_errors_status_is_kept():
    assert subprocess.run([*UNSHARE, *PLANCHA, "nothing"], capture_output=True).returncode == 2
