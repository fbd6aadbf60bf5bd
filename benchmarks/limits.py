"""What hard requests cost a server with default flags, and a stream that runs beside them.

Run it from the repository's root, as `python -m benchmarks.limits MODEL`, on an idle Linux machine.
"""

import json
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import click
import httpx
import psutil

from tests.support.hard_grammars import AMBIGUOUS, COSTLY, DEEP
from tests.support.servers import launched

_STREAM = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
_MANY = {"prompt": [[100 + at] for at in range(1024)], "max_tokens": 1}
_SCORED = {"prompt": list(range(100, 164)), "n": 128, "max_tokens": 1}


def bodies(vocabulary: int) -> dict[str, dict[str, Any]]:
    forms = {f"grammar: {name}": form for name, form in (DEEP | COSTLY).items()}
    return {
        **{name: {"max_tokens": 4, "structured_outputs": form} for name, form in forms.items()},
        "grammar: ambiguous": {
            "max_tokens": 2000,
            "logit_bias": {"0": -100, "2": -100},
            "structured_outputs": AMBIGUOUS,
        },
        "1,024 prompts": _MANY,
        "  with a full logit_bias": _MANY | {"logit_bias": dict.fromkeys(range(vocabulary), 1)},
        "  with allowed_token_ids": _MANY | {"allowed_token_ids": list(range(vocabulary))},
        "  with bad_words": _MANY | {"bad_words": [f"bad word {at}" for at in range(1024)]},
        "128 choices": _SCORED,
        "  with prompt_logprobs": _SCORED | {"prompt_logprobs": 20},
        "2 MB prompt": {"prompt": "word " * 400_000},
        "0.5 MB prompt": {"prompt": "word " * 100_000},
        "16 MB of arrays": {"prompt": [[]] * 4_000_000},
    }


def post(url: str, content: bytes) -> str:
    headers = {"content-type": "application/json"}
    reply = httpx.post(f"{url}/v1/completions", content=content, headers=headers, timeout=120)
    return str(reply.status_code)


def half_send(url: str) -> str:
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    content = f"{head}content-length: {16 << 20}\r\n\r\n".encode() + b" " * (15 << 20)
    with ExitStack() as stack:
        for _ in range(60):
            link = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
            link.sendall(content)
        time.sleep(1)
    return "-"


@contextmanager
def repeating(action: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()

    def loop() -> None:
        while not done.is_set():
            action(done)

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def cost(server: psutil.Process, send: Callable[[], str]) -> tuple[str, float, float]:
    """The status, the CPU seconds of all but this process, and the growth of memory in MB."""

    def busy() -> float:
        times = psutil.cpu_times()
        return float(times.user + times.nice + times.system) - time.process_time()

    def sample(done: threading.Event) -> None:
        total = server.memory_info().rss
        for child in server.children(recursive=True):
            with suppress(psutil.Error):
                total += child.memory_full_info().pss
        sizes.append(total)
        done.wait(0.02)

    sizes: list[int] = []
    sample(threading.Event())
    before = busy()
    with repeating(sample):
        status = send()
    return status, busy() - before, (max(sizes) - sizes[0]) / 1e6


def stream_speed(url: str, send: Callable[[], object]) -> float:
    """Tokens a second while `send` runs, or for one second if it is quicker."""
    arrivals: list[float] = []

    def listen(done: threading.Event) -> None:
        with httpx.stream("POST", f"{url}/v1/completions", json=_STREAM, timeout=120) as reply:
            for _ in filter(None, reply.iter_lines()):
                arrivals.append(time.monotonic())
                if done.is_set():
                    return

    with repeating(listen):
        time.sleep(0.3)
        start = time.monotonic()
        send()
        time.sleep(max(0, start + 1 - time.monotonic()))
        end = time.monotonic()
    return sum(start < each < end for each in arrivals) / (end - start)


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True)
@click.option("--vocabulary", default=49152, help="The model's number of tokens.")
def main(arguments: tuple[str, ...], vocabulary: int) -> None:
    with launched(*arguments, "--no-speculation") as (url, process, _):
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        cases = {"the first grammar": {"max_tokens": 1, "guided_regex": "a"}} | bodies(vocabulary)
        sends = {
            name: partial(post, url, json.dumps({"prompt": "Hi"} | body).encode())
            for name, body in cases.items()
        } | {"60 half-sent bodies": partial(half_send, url)}
        click.echo(f"{'':30} status  CPU s     MB  stream")
        for name, send in sends.items():
            status, seconds, megabytes = cost(psutil.Process(process.pid), send)
            share = stream_speed(url, send) / stream_speed(url, lambda: None)
            click.echo(f"{name:30} {status:>6} {seconds:6.2f} {megabytes:6.0f} {share:6.2f}x")


if __name__ == "__main__":
    main()
