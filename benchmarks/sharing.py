"""Several models in one server: how fair their turns are, and whether they stay in a budget."""

import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import httpx
from compare import listening
from encoders import MODELS, passages

_SERVE = sys.executable, "-m", "plancha", "serve"
_CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GREEDY = {"temperature": 0, "ignore_eos": True}


@click.group(help=__doc__)
def main() -> None:
    pass


def gaps(client: httpx.Client, model: str, tokens: int) -> list[float]:
    """The seconds to a stream's first chunk, and between the rest."""
    body = {"model": model, "prompt": "A lighthouse is", "max_tokens": tokens, "stream": True}
    times = [time.monotonic()]
    with client.stream("POST", "/v1/completions", json=body | _GREEDY) as reply:
        times += [time.monotonic() for line in reply.raise_for_status().iter_lines() if line]
    return [later - earlier for earlier, later in itertools.pairwise(times[:-1])]


@main.command()
@click.argument("chat", default=_CHAT)
@click.argument("embedder", default=MODELS[0])
@click.option("--texts", "count", default=10_000)
def pauses(chat: str, embedder: str, count: int) -> None:
    """A stream's pauses, alone and while texts are embedded in calls of 2,048."""
    texts = passages(embedder, count, 8, 64)
    bodies = [{"model": embedder, "input": texts[at : at + 2048]} for at in range(0, count, 2048)]
    with (
        listening(*_SERVE, chat, embedder) as (address, _),
        httpx.Client(base_url=f"http://{address}", timeout=None) as client,
        ThreadPoolExecutor(len(bodies)) as pool,
    ):
        alone, beside, started = gaps(client, chat, 200), [], time.monotonic()
        calls = [pool.submit(client.post, "/v1/embeddings", json=body) for body in bodies]
        while not all(call.done() for call in calls):
            beside += gaps(client, chat, 100)
        seconds = time.monotonic() - started
        done = sum(len(call.result().raise_for_status().json()["data"]) for call in calls)
    click.echo(f"{done} texts in {seconds:.0f} s")
    for name, own in ("alone", alone), ("beside them", beside):
        click.echo(f"{name}: {len(own) / sum(own):.1f} tokens/s, longest pause {max(own):.3f} s")


@main.command()
@click.option("--budget", default="1200M", help="It should hold any two of them, but not all.")
@click.option("--clients", default=16)
@click.option("--seconds", default=300)
def swaps(budget: str, clients: int, seconds: int) -> None:
    """Three models under mixed clients. Each reply is compared with the one that it gets alone."""
    embedder, reranker = MODELS[1], "cross-encoder/ms-marco-MiniLM-L6-v2"
    texts, questions = passages(embedder, 16, 8, 48), []
    for at, text in enumerate(texts[:8]):
        chat = {"model": _CHAT, "prompt": text, "max_tokens": 12, "logprobs": 1}
        ranking = {"model": reranker, "query": text, "documents": texts[at:][:8]}
        questions += [
            ("/v1/completions", chat | _GREEDY, "choices"),
            ("/v1/embeddings", {"model": embedder, "input": texts[at:][:2]}, "data"),
            ("/v1/rerank", ranking, "results"),
        ]

    def ask(path: str, body: dict, key: str) -> object:
        return client.post(path, json=body).json().get(key)

    def keep_asking(seed: int) -> Counter[str]:
        chance, tally = random.Random(seed), Counter[str]()
        while time.monotonic() < end:
            reply = ask(*questions[at := chance.randrange(len(questions))])
            tally["failed" if reply is None else "same" if reply == solo[at] else "different"] += 1
        return tally

    with (
        listening(*_SERVE, _CHAT, embedder, reranker, "--memory-budget", budget) as (address, pid),
        httpx.Client(base_url=f"http://{address}", timeout=None) as client,
        ThreadPoolExecutor(clients) as pool,
    ):
        solo = [ask(*question) for question in questions]
        end = time.monotonic() + seconds
        click.echo(dict(sum(pool.map(keep_asking, range(clients)), Counter())))
        report = client.get("/metrics").text + Path(f"/proc/{pid}/status").read_text()
    for line in report.splitlines():
        if line.startswith(("plancha:model_loads", "plancha:memory_budget", "VmHWM")):
            click.echo(line)


if __name__ == "__main__":
    main()
