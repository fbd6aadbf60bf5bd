"""Embeddings through Plancha's HTTP, against ONNX Runtime and OpenVINO in process, in turns."""

import base64
import http.client
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np
from compare import listening, running
from tokenizers import Tokenizer

from plancha import topology

# Embeds some texts, and returns the seconds that it took and the vectors.
Embedder = Callable[[list[str]], tuple[float, np.ndarray]]

MODELS = ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"]
_RIVALS = {
    "float": [("ONNX Runtime", "float.onnx"), ("OpenVINO", "float.onnx")],
    "int8": [
        ("ONNX Runtime", "dynamic.onnx"),
        ("ONNX Runtime", "blocks.onnx"),
        ("OpenVINO", "static.xml"),
        ("OpenVINO", "weights.xml"),
    ],
}
_QUERIES = 40
# For the last contestant's threads to stop spinning.
_REST_SECONDS = 0.3


def passages(model: str, count: int, shortest: int, longest: int) -> list[str]:
    """Stretches of the licence, whose lengths in tokens are spread evenly."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokenizer = Tokenizer.from_pretrained(model)
    tokenizer.no_truncation()
    spans = tokenizer.encode(text, add_special_tokens=False).offsets
    starts = [at for at, span in enumerate(spans[:-longest]) if text[span[0] - 1] == " "]
    chance, texts = random.Random(longest), []
    for _ in range(count):
        first, length = chance.choice(starts), chance.randint(shortest, longest) - 2
        texts.append(text[spans[first][0] : spans[first + length - 1][1]])
    return texts


@contextmanager
def plancha(model: str, *flags: str) -> Iterator[Embedder]:
    def embed(texts: list[str]) -> tuple[float, np.ndarray]:
        connection = http.client.HTTPConnection(address)
        connection.connect()
        started = time.perf_counter()
        body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
        connection.request("POST", "/v1/embeddings", body, {"content-type": "application/json"})
        rows = json.load(connection.getresponse())["data"]
        vectors = [np.frombuffer(base64.b64decode(row["embedding"]), np.float32) for row in rows]
        seconds = time.perf_counter() - started
        connection.close()
        return seconds, np.array(vectors)

    with listening(sys.executable, "-m", "plancha", "serve", model, *flags) as (address, _):
        yield embed


def ask(worker: subprocess.Popen[str], peer: str, file: str, texts: list[str]):
    print(json.dumps([peer, file, texts]), file=worker.stdin, flush=True)
    answers = (line[7:] for line in worker.stdout if line.startswith("result "))
    seconds, rows = json.loads(next(answers, "null")) or sys.exit(f"{peer} has stopped")
    return seconds, np.array(rows)


def race(contestants: dict[str, Embedder], calls: list[list[str]], rounds: int) -> Iterator[tuple]:
    """Each one's name, its median seconds for a call, and its time over Plancha's."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):  # the first lets each compile for these shapes
        for name, embed in contestants.items():
            time.sleep(_REST_SECONDS)
            seconds[name].append(statistics.median(embed(texts)[0] for texts in calls))
    for name, (_, *own) in seconds.items():
        ratios = np.divide(own, seconds["Plancha"][1:])
        yield name, statistics.median(own), statistics.median(ratios)


def compare(peers: Path, model: str, tokens: int, rounds: int) -> None:
    workloads = {
        f"{longest} tokens": [passages(model, tokens // longest, longest // 4, longest)]
        for longest in (32, 256)
    }
    sample = [text for [texts] in workloads.values() for text in texts[:32]]
    workloads["a query"] = [[text] for text in passages(model, _QUERIES, 8, 16)]
    (folder := peers / "encoders" / Path(model).name).mkdir(parents=True, exist_ok=True)
    script = Path(__file__).with_name("encoder_worker.py")
    command = peers / "venv/bin/python", script, model, folder, topology.default_threads()
    for precision, rivals in _RIVALS.items():
        with ExitStack() as stack:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            worker = stack.enter_context(running(*command, **pipes))
            flags = ["--quantization", "q8"] if precision == "int8" else []
            contestants = {"Plancha": stack.enter_context(plancha(model, *flags))}
            contestants |= {" ".join(rival): partial(ask, worker, *rival) for rival in rivals}
            _, exact = ask(worker, *_RIVALS["float"][0], sample)
            for name, embed in contestants.items():
                cosine = (embed(sample)[1] * exact).sum(axis=1).min()
                click.echo(f"{precision:5} {'accuracy':10} {name:25} least cosine {cosine:.6f}")
            for workload, calls in workloads.items():
                for name, seconds, ratio in race(contestants, calls, rounds):
                    texts = len(calls[0])
                    rate = (
                        f"{texts / seconds:.1f} texts/s" if texts > 1 else f"{seconds * 1e3:.2f} ms"
                    )
                    note = "" if name == "Plancha" else f"; Plancha is {ratio:.2f}x"
                    click.echo(f"{precision:5} {workload:10} {name:25} {rate}{note}")


@click.command(help=__doc__)
@click.argument("peers", type=click.Path(exists=True, path_type=Path))
@click.argument("models", nargs=-1)
@click.option("--tokens", default=8192, help="A call's texts, times the longest one's tokens.")
@click.option("--rounds", default=5, type=click.IntRange(1))
def main(peers: Path, models: list[str], tokens: int, rounds: int) -> None:
    for model in models or MODELS:
        click.echo(model)
        compare(peers, model, tokens, rounds)


if __name__ == "__main__":
    main()
