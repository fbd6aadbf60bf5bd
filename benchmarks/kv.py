"""The KV cache's figures that `plancha kv compare` does not give."""

import random
import statistics
import sys
import tempfile
import time
from itertools import pairwise

import click
from compare import server

from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.engine.params import SamplingParams
from plancha.runtime import Runtime
from plancha.tuning.kv_trials import replay

_PAGE_TOKENS = 32


def load(model: str, **options: object) -> Engine:
    return Runtime().load(model, Config.of(schedule="default", **options)).engine


def noise(length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 30_000), k=length)


def start(engine: Engine, prompt: list[int], output: int) -> None:
    """Compute a prompt, and leave its request decoding."""
    [request] = engine.prepare(prompt, SamplingParams(seed=0, max_tokens=output, ignore_eos=True))
    engine.add(request)
    while not engine.step():
        pass


def step_seconds(engine: Engine, steps: int) -> float:
    times = [time.perf_counter()]
    for _ in range(steps):
        engine.step()
        times.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(times))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
def deep(model: str) -> None:
    """Each format's decoding rate after 4,096 tokens, in turns."""
    engines = {
        name: load(model, kv_cache_dtype=name, kv_cache_memory_bytes=1 << 29)
        for name in ("float16", "fp8", "int8", "k8v4", "int4")
    }
    for engine in engines.values():
        start(engine, noise(4096, 0), 256)
    turns = [{name: step_seconds(each, 16) for name, each in engines.items()} for _ in range(9)]
    for name in engines:
        rate = statistics.median(1 / turn[name] for turn in turns)
        ratio = statistics.median(turn["float16"] / turn[name] for turn in turns)
        click.echo(f"{name:8} {rate:5.1f} tokens/s, {ratio:.2f}x")


@main.command()
@click.argument("model")
def sliding(model: str) -> None:
    """Pages and step time over 8,000 tokens, with a window of 1,024 and without."""
    engines = {
        "full": load(model),
        "sliding": load(model, kv_policy="prefix-sliding", kv_budget=1024),
    }
    for engine in engines.values():
        start(engine, noise(128, 0), 8002)
    for output in range(1000, 8001, 1000):
        for name, engine in engines.items():
            step_seconds(engine, 900)
            seconds, pool = step_seconds(engine, 100), engine.cache.pool
            click.echo(f"{output} {name:8} {pool.pages - pool.available} pages, {seconds:.4f} s")


@main.command()
@click.argument("model")
def restart(model: str) -> None:
    """The first token of a 4,096-token prompt, cold and then after kill -9."""
    body = {"prompt": noise(4096, 0), "max_tokens": 1, "temperature": 0}
    with tempfile.TemporaryDirectory() as folder:
        rates = []
        for _ in range(2):
            with server(
                sys.executable, "-m", "plancha", "serve", model, "--kv-disk-dir", folder
            ) as run:
                rates.append(run([body])["prefill"])
                time.sleep(1)  # pages are written in the background
    cold, warm = (4096 / rate for rate in rates)
    click.echo(f"cold {cold:.2f} s, after a restart {warm:.3f} s: {cold / warm:.0f}x")


@main.command()
@click.argument("model")
@click.option("--rate", default=3.0, help="Requests a second.")
@click.option("--ttft", default=5.0)
@click.option("--tbt", default=0.2)
def slo(model: str, rate: float, ttft: float, tbt: float) -> None:
    """32 requests of 128 tokens in and 256 out, in a pool that holds four."""
    params = SamplingParams(seed=0, max_tokens=256, ignore_eos=True)
    page_bytes = load(model).backend.page_bytes
    for policy in ("fcfs", "slo"):
        with tempfile.TemporaryDirectory() as folder:
            engine = load(
                model,
                scheduling_policy=policy,
                ttft_target=ttft,
                tbt_target=tbt,
                kv_disk_dir=folder,
                kv_cache_memory_bytes=4 * 384 // _PAGE_TOKENS * page_bytes,
                max_model_len=384,
            )
            requests = [engine.prepare(noise(128, at), params)[0] for at in range(32)]
            result = replay(engine, requests, rate)
            engine.cache.tiers.disk.flush()
        prompt = [times[0] <= ttft for times in result.times]
        steady = [(times[-1] - times[0]) / (len(times) - 1) <= tbt for times in result.times]
        pause = max(b - a for times in result.times for a, b in pairwise(times))
        click.echo(
            f"{policy:4}: first token in time {statistics.mean(prompt):.0%}, "
            f"mean gap in time {statistics.mean(steady):.0%}, "
            f"both {statistics.mean(map(min, prompt, steady)):.0%}; "
            f"longest gap {pause:.1f} s; {result.throughput:.0f} tokens/s"
        )


if __name__ == "__main__":
    main()
