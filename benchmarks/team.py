"""What named keys get of a busy server, and what logs and traces cost."""

import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import grpc
import httpx
from compare import listening, rates
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from plancha.bench.workloads import WORKLOADS
from plancha.toolkit.endpoint import Endpoint

_PLANCHA = sys.executable, "-m", "plancha"
_WEIGHTS = {"light": 1, "heavy": 3, "guest": 1}
_WARMING_SECONDS = 8


class Team:
    def __init__(self, address: str, secrets: dict[str, str]) -> None:
        self._http = httpx.Client(base_url=f"http://{address}", timeout=None)
        self._secrets = secrets
        self.tokens = dict.fromkeys(secrets, 0)
        self.gaps: list[float] = []

    def ask(self, key: str, prompt: int, output: int, n: int = 1) -> Iterator[float]:
        """Yields the seconds until each chunk."""
        body = {
            "prompt": random.choices(range(100, 30_000), k=prompt),
            "max_tokens": output,
            "n": n,
        }
        body |= {"stream": True, "ignore_eos": True}
        headers, last = {"x-api-key": self._secrets[key]}, time.monotonic()
        with self._http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["index"] == 0:
                    self.tokens[key] += n
                    yield -last + (last := time.monotonic())

    @contextmanager
    def flooded(self, clients: dict[str, int], n: int = 1) -> Iterator[None]:
        done = threading.Event()

        def keep_asking(key: str) -> None:
            while not done.is_set():
                for gap in self.ask(key, 16, random.randint(32, 96), n):
                    self.gaps.append(gap)
                    if done.is_set():
                        break

        with ThreadPoolExecutor(sum(clients.values())) as pool:
            load = [
                pool.submit(keep_asking, x) for x, count in clients.items() for _ in range(count)
            ]
            time.sleep(_WARMING_SECONDS)
            self.tokens, self.gaps = dict.fromkeys(self.tokens, 0), []
            try:
                yield
            finally:
                done.set()
        for each in load:
            each.result()

    def latencies(self) -> list[float]:
        def question() -> float:
            time.sleep(random.uniform(0.05, 0.4))
            return sum(self.ask("guest", 8, 1))

        return [question() for _ in range(25)]


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, required=True)
@click.option("--seconds", default=30)
def shares(arguments: list[str], seconds: int) -> None:
    """ARGUMENTS are those of `plancha serve`."""
    with TemporaryDirectory() as folder:
        file, secrets = f"--keys-file={Path(folder, 'keys')}", {}
        for name, weight in _WEIGHTS.items():
            command = [*_PLANCHA, "keys", "add", name, f"--weight={weight}", file]
            secrets[name] = subprocess.check_output(command, text=True).strip()
        probe = partial(Endpoint, api_key=secrets["guest"])
        with listening(*_PLANCHA, "serve", *arguments, file, probe=probe) as (address, _):
            team = Team(address, secrets)
            idle = statistics.median(team.latencies())
            with team.flooded({"light": 8}, n=8):
                time.sleep(3)
                step, busy = statistics.median(team.gaps), team.latencies()
            click.echo(
                f"One token takes {idle:.3f} s when idle. Beside a flood's steps of {step:.3f} s, "
                f"it takes {statistics.median(busy):.3f} s, and at most {max(busy):.3f} s."
            )
            for clients in {"light": 32}, {"light": 16, "heavy": 16}, {"light": 31, "guest": 1}:
                with team.flooded(clients):
                    time.sleep(seconds)
                    speeds = {key: round(team.tokens[key] / seconds, 1) for key in clients}
                click.echo(f"Clients {clients} get {speeds} tokens/s")


class _Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def Export(self, request: object, context: object) -> object:
        return trace_service_pb2.ExportTraceServiceResponse()


@main.command()
@click.argument("model")
@click.option("--rounds", default=5)
def overhead(model: str, rounds: int) -> None:
    """chat16 with logs and traces, in turns with chat16 without."""
    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(_Collector(), collector)
    url = f"http://127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    flags, ratios = ["--enable-log-requests", "--otlp-traces-endpoint", url], []
    serve = partial(listening, *_PLANCHA, "serve", model)
    with serve() as (plain, _), serve(*flags) as (watched, _):
        for turn in range(rounds + 1):
            _, *bodies = WORKLOADS["chat16"].bodies(16, str(turn), 30_000)
            order = [plain, watched][:: 1 if turn % 2 else -1]
            speeds = {each: rates(Endpoint(each), bodies)["throughput"] for each in order}
            ratios.append(speeds[watched] / speeds[plain])
    _, *ratios = ratios
    click.echo(
        f"With them, {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
    )


if __name__ == "__main__":
    main()
