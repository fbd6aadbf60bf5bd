"""Plancha against llama.cpp, ik_llama.cpp and OpenVINO GenAI on one GGUF file, in turns."""

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import gguf
import httpx

from plancha import PlanchaError, _native, topology
from plancha.backends.cpu.memory import reserve
from plancha.bench.load import run_load, summarise
from plancha.bench.report import plot_results
from plancha.bench.workloads import WORKLOADS, Workload
from plancha.toolkit.endpoint import Endpoint, Json

# Runs some requests at once, and returns their rates.
Contestant = Callable[[list[Json]], Json]

_NAMES = ["solo", "prefill", "chat16", "agent16", "deep"]
_PEERS = ["llama.cpp", "ik_llama.cpp", "OpenVINO GenAI"]
# The fastest that we found: repacked weights, merged matrices and long batches.
_IK_FLAGS = "-rtr -muge -mqkv -ub 1024 --log-disable"
_VOCABULARY = 30_000

# This and the benchmarks that import it measure the CPU, even beside a GPU.
os.environ["PLANCHA_NO_GPU"] = "1"
# Greedy text after a random prompt loops, which would flatter speculation.
os.environ["PLANCHA_NO_SPECULATION"] = "1"


@contextmanager
def running(*command: object, **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def listening(*command: object, probe: Callable[[str], object] = Endpoint) -> Iterator[tuple]:
    """A server's address and process id, once `probe` no longer fails on it."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running(*command, "--host", "127.0.0.1", "--port", port, **quiet) as process:
        while True:
            try:
                probe(f"127.0.0.1:{port}")
                break
            except PlanchaError:
                if process.poll() is not None:
                    sys.exit(f"This would not start: {' '.join(map(str, command))}")
                time.sleep(0.02)
        yield f"127.0.0.1:{port}", process.pid


@contextmanager
def endpoint(*command: object) -> Iterator[Endpoint]:
    def complete(address: str) -> None:
        Endpoint(address).post("/completions", {"prompt": "a", "max_tokens": 1})

    with listening(*command, probe=complete) as (address, _):
        yield Endpoint(address)


def rates(found: Endpoint, bodies: list[Json]) -> Json:
    summary = summarise([run_load(found, bodies, len(bodies), None, "", int)], None, None)
    return sys.exit(summary["error"]) if summary["error"] else summary


@contextmanager
def server(*command: object) -> Iterator[Contestant]:
    with endpoint(*command) as found:
        yield partial(rates, found)


@contextmanager
def llama_server(workload: Workload, *command: object) -> Iterator[Contestant]:
    """It caches by slot, and cannot cut a recurrent state back.

    So it is warmed to its best case, in which every slot ends just where the shared prefix does.
    """
    with TemporaryDirectory() as folder, endpoint(*command, "--slot-save-path", folder) as found:

        def move(action: str, slot: int) -> None:
            url = f"http://{found.url}/slots/{slot}?action={action}"
            httpx.post(url, json={"filename": "prefix"}, timeout=None).raise_for_status()

        def run(bodies: list[Json]) -> Json:
            if not (workload.prefix and len(bodies) == 1):
                return rates(found, bodies)
            if not Path(folder, "prefix").exists():
                prefix = bodies[0]["prompt"][: workload.prefix]
                found.post("/completions", {"prompt": prefix, "max_tokens": 1, "id_slot": 0})
                move("save", 0)
            for slot in range(workload.clients):
                move("restore", slot)
            return {}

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
    scores: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds):
        warming, *bodies = workload.bodies(workload.clients, str(turn), _VOCABULARY)
        for name, run in contestants.items():
            run([warming])
            scores[name].append(run(bodies)[workload.rate])
    return scores


def command_of(who: str, peers: Path, model: Path, workload: Workload) -> list[object]:
    if who == "Plancha":
        return [sys.executable, "-m", "plancha", "serve", model, "--schedule", "default"]
    # A private context for each client is llama-server's fastest setting.
    slots = "--parallel", workload.clients, "--ctx-size", workload.clients * (workload.length + 256)
    common = "--model", model, "--threads", topology.default_threads(), *slots
    if who == "llama.cpp":
        return [peers / "build/bin/llama-server", *common]
    # With several slots its flash attention fails an assertion, which drops every connection.
    attention = "--flash-attn", "on" if workload.clients == 1 else "off"
    return [peers / "ik-build/bin/llama-server", *common, *_IK_FLAGS.split(), *attention]


def share_of_limit(model: Path, workload: Workload, rate: float) -> str:
    """Of the bandwidth for one stream, and otherwise of the multiply-adds. Only weights count."""
    reader, size, products = gguf.GGUFReader(model), 0.0, 0.0
    facts = {key.split(".", 1)[-1]: field for key, field in reader.fields.items()}
    is_tied = all(tensor.name != "output.weight" for tensor in reader.tensors)
    # Throughput counts generated tokens, and each has had its share of a prompt read.
    rows = 1 + workload.prompt / workload.output if workload.rate == "throughput" else 1
    # Layers that share another's cache are not run for a prompt.
    layers, shared = facts["block_count"].contents(), facts.get("attention.shared_kv_layers")
    unprompted = tuple(
        f"blk.{layers - 1 - at}." for at in range(shared.contents() if shared else 0)
    )
    for tensor in reader.tensors:
        used, times = 1.0, rows
        if "_exps" in tensor.name:
            used = facts["expert_used_count"].contents() / facts["expert_count"].contents()
        elif tensor.name in ("token_embd.weight", "output.weight"):
            used, times = is_tied or tensor.name == "output.weight", workload.rate != "prefill"
        elif tensor.name == "per_layer_token_embd.weight":
            used = 0
        elif tensor.name.startswith(unprompted):
            times = workload.rate != "prefill"
        size += used * tensor.n_bytes
        products += used * times * tensor.n_elements

    memory = reserve(1 << 30, huge_pages=True)
    memory.fill(1)
    threads = topology.place_threads(topology.default_threads(), topology.read_cores())
    bandwidth, arithmetic, _ = _native.Threads(threads).ceilings(
        _native.instruction_sets()[0], memory
    )
    if workload.rate == "decode":
        return f"{size * rate / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
    return f"{products * rate / arithmetic:.0%} of {arithmetic / 1e9:.0f} G multiply-adds/s"


def time_launches(commands: dict[str, list[object]], rounds: int) -> None:
    seconds: dict[str, list[float]] = {who: [] for who in commands}
    for _ in range(rounds + 1):  # the first brings the file into the system's cache
        for who, command in commands.items():
            started = time.monotonic()
            with endpoint(*command):
                seconds[who].append(time.monotonic() - started)
    for who, (_, *own) in seconds.items():
        click.echo(f"launch   {who:15} {statistics.median(own):7.2f} s to the first token")


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("file", default="360M-Q4_0")
@click.option(
    "--workload", "names", multiple=True, default=_NAMES, type=click.Choice([*_NAMES, "launch"])
)
@click.option("--peer", "rivals", multiple=True, default=_PEERS, type=click.Choice(_PEERS))
@click.option("--rounds", default=3, type=click.IntRange(1))
@click.option("--plot", type=click.Path(path_type=Path), help="Draw the medians in this file.")
def main(
    peers: Path, file: str, names: list[str], rivals: list[str], rounds: int, plot: Path | None
) -> None:
    model, results = peers / "gguf" / f"{file}.gguf", []
    click.echo(f"{file}, on {_native.instruction_sets()[0]}")
    for name in names:
        workload = WORKLOADS["solo" if name == "launch" else name]
        # Each of ik_llama.cpp's slots reads a shared prefix anew, which takes too long to race.
        left_out = {"OpenVINO GenAI", "ik_llama.cpp"} if workload.prefix else {"OpenVINO GenAI"}
        servers = [who for who in ("Plancha", *rivals) if who not in left_out]
        commands = {who: command_of(who, peers, model, workload) for who in servers}
        if name == "launch":
            time_launches(commands, rounds)
            continue
        with ExitStack() as stack:
            starts = dict.fromkeys(servers, server) | {"llama.cpp": partial(llama_server, workload)}
            contestants = {who: stack.enter_context(starts[who](*commands[who])) for who in servers}
            if "OpenVINO GenAI" in rivals:
                contestants["OpenVINO GenAI"] = stack.enter_context(openvino(peers, model))
            scores = race(contestants, workload, rounds)
        for who, own in scores.items():
            ratio = statistics.median(a / b for a, b in zip(scores["Plancha"], own, strict=True))
            rate = statistics.median(own)
            note = share_of_limit(model, workload, rate) if who == "Plancha" else f"{ratio:.2f}x"
            lead = "" if who == "Plancha" else "Plancha is "
            click.echo(f"{name:8} {who:15} {rate:7.1f} tokens/s; {lead}{note}")
            results.append({"workload": name, "server": who, "score": "rate", "rate": rate})
    if plot:
        plot_results(results, plot)


if __name__ == "__main__":
    main()
