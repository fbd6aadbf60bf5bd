"""What a step costs apart from its kernels, and how a long prompt shares it."""

import random
import statistics
import time

import click

from plancha import SamplingParams
from plancha.config import Config
from plancha.engine.engine import Engine
from plancha.runtime import Runtime


def noise(engine: Engine, length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(3, engine.vocab_size), k=length)


def step_microseconds(model: str, policy: str, running: int, waiting: int) -> float:
    config = Config.of(max_num_seqs=running, max_num_batched_tokens=512, scheduling_policy=policy)
    with Runtime() as runtime:
        engine = runtime.load(model, config).engine
        params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
        for seed in range(running + waiting):
            engine.add(engine.prepare(noise(engine, 4, seed), params)[0])
        while len(engine.step()) < running:
            pass
        times = []
        for _ in range(64):
            started = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - started - engine.backend.last_seconds)
    return statistics.median(times) / running * 1e6


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model")
def overhead(model: str) -> None:
    """Microseconds of Python for each running request in a step."""
    for policy in ("fcfs", "priority"):
        for running, waiting in [(16, 0), (64, 0), (256, 0), (16, 4000), (256, 4000)]:
            cost = step_microseconds(model, policy, running, waiting)
            click.echo(f"{policy:8} {running:3} running, {waiting:4} waiting: {cost:5.1f}")


def read_prompt(engine: Engine, length: int, seed: int, has_company: bool) -> tuple[float, int]:
    """The long prompt's seconds, and the steps to the first token of one that comes behind it."""
    [long] = engine.prepare(noise(engine, length, seed), SamplingParams(max_tokens=1))
    [short] = engine.prepare(noise(engine, 3, ("short", seed)), SamplingParams(ignore_eos=True))
    started, steps = time.perf_counter(), 0
    for request in (long, short)[: 1 + has_company]:
        engine.add(request)
    while engine.has_work:
        steps += not short.generated
        if any(output.request is long for output in engine.step()):
            seconds = time.perf_counter() - started
    return seconds, steps


@main.command()
@click.argument("model")
@click.option("--tokens", default=30_000, help="The long prompt's length.")
@click.option("--rounds", default=3)
def fairness(model: str, tokens: int, rounds: int) -> None:
    """A 3-token prompt behind a long one, in turns with the long one alone."""
    engine = Runtime().load(model, Config.of()).engine
    for at in range(rounds):
        alone, _ = read_prompt(engine, tokens, 2 * at, has_company=False)
        shared, steps = read_prompt(engine, tokens, 2 * at + 1, has_company=True)
        click.echo(f"first token in step {steps}; the long one took {shared / alone:.3f}x as long")


if __name__ == "__main__":
    main()
