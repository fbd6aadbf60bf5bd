"""Plancha against llama.cpp and OpenVINO GenAI on one GGUF file, in turns."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from plancha import PlanchaError, machine
from plancha.bench.load import run_load, summarise
from plancha.bench.report import plot_results
from plancha.bench.workloads import WORKLOADS, Workload
from plancha.toolkit.endpoint import Endpoint, Json

# Runs some requests at once, and returns their rates.
Contestant = Callable[[list[Json]], Json]

_NAMES = ["solo", "prefill", "chat16", "agent16", "deep"]
_VOCABULARY = 30_000

# This and the benchmarks that import it measure the CPU, even beside a GPU.
os.environ["PLANCHA_NO_GPU"] = "1"


@contextmanager
def running(*command: object, **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def endpoint(*command: object) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running(*command, "--host", "127.0.0.1", "--port", port, **quiet) as process:
        while True:
            try:
                found = Endpoint(f"127.0.0.1:{port}")
                found.post("/completions", {"prompt": "a", "max_tokens": 1})
                break
            except PlanchaError:
                if process.poll() is not None:
                    sys.exit(f"This would not start: {' '.join(map(str, command))}")
                time.sleep(0.2)
        yield found


@contextmanager
def server(*command: object) -> Iterator[Contestant]:
    with endpoint(*command) as found:

        def run(bodies: list[Json]) -> Json:
            summary = summarise([run_load(found, bodies, len(bodies), None, "", int)], None, None)
            return sys.exit(summary["error"]) if summary["error"] else summary

        yield run


@contextmanager
def openvino(peers: Path, model: Path) -> Iterator[Contestant]:
    worker = peers / "venv/bin/python", Path(__file__).with_name("openvino_worker.py"), model
    with running(*worker, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def run(bodies: list[Json]) -> Json:
            print(json.dumps(bodies), file=process.stdin, flush=True)
            answers = (line[6:] for line in process.stdout if line.startswith("rates "))
            return json.loads(next(answers, "null")) or sys.exit("OpenVINO has stopped")

        run([{"prompt": [100], "max_tokens": 2}])  # so that it has loaded before anyone is timed
        yield run


def race(
    contestants: dict[str, Contestant], workload: Workload, rounds: int
) -> dict[str, list[float]]:
    if workload.prefix:  # llama-server caches by slot, so every slot must have seen the prefix
        contestants["llama.cpp"](
            [
                body | {"max_tokens": 2}
                for body in workload.bodies(workload.clients, "slots", _VOCABULARY)[1:]
            ]
        )
    scores: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds):
        warming, *bodies = workload.bodies(workload.clients, str(turn), _VOCABULARY)
        for name, run in contestants.items():
            run([warming])
            scores[name].append(run(bodies)[workload.rate])
    return scores


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("gguf", default="360M-Q4_0")
@click.option("--workload", "names", multiple=True, default=_NAMES, type=click.Choice(_NAMES))
@click.option("--rounds", default=3, type=click.IntRange(1))
@click.option("--openvino/--no-openvino", "with_openvino", default=True)
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the medians in this file.")
def main(
    peers: Path, gguf: str, names: list[str], rounds: int, with_openvino: bool, plot: Path | None
) -> None:
    model, results = peers / "gguf" / f"{gguf}.gguf", []
    for name in names:
        workload = WORKLOADS[name]
        # A private context for each client is llama-server's fastest setting.
        slots = (
            "--parallel",
            workload.clients,
            "--ctx-size",
            workload.clients * (workload.length + 256),
        )
        with ExitStack() as stack:
            contestants = {
                "Plancha": server(
                    sys.executable, "-m", "plancha", "serve", model, "--schedule", "default"
                ),
                "llama.cpp": server(
                    peers / "build/bin/llama-server",
                    "--model",
                    model,
                    "--threads",
                    machine.usable_threads(),
                    *slots,
                ),
            } | ({"OpenVINO GenAI": openvino(peers, model)} if with_openvino else {})
            scores = race(
                {who: stack.enter_context(each) for who, each in contestants.items()},
                workload,
                rounds,
            )
        for who, own in scores.items():
            ratio = statistics.median(a / b for a, b in zip(scores["Plancha"], own, strict=True))
            rate = statistics.median(own)
            click.echo(f"{name:8} {who:15} {rate:7.1f} tokens/s; Plancha is {ratio:.2f}x")
            results.append({"workload": name, "server": who, "score": "rate", "rate": rate})
    if plot:
        plot_results(results, plot)


if __name__ == "__main__":
    main()
