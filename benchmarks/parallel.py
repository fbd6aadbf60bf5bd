"""A model in one process, and split over two workers on the same cores, in turns."""

import statistics
import sys
from contextlib import ExitStack

import click
from compare import race, server

from plancha.bench.workloads import WORKLOADS

SPLITS = {"one process": [], "two stages": ["-pp", "2"], "two ranks": ["-tp", "2"]}


@click.command(help=__doc__)
@click.argument("model")
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(model: str, rounds: int) -> None:
    with ExitStack() as stack:
        contestants = {
            name: stack.enter_context(
                server(sys.executable, "-m", "plancha", "serve", model, *flags)
            )
            for name, flags in SPLITS.items()
        }
        for workload in ("solo", "prefill", "chat16"):
            scores = race(contestants, WORKLOADS[workload], rounds)
            for name, own in scores.items():
                ratios = (a / b for a, b in zip(own, scores["one process"], strict=True))
                click.echo(
                    f"{workload:8} {name:12} {statistics.median(own):7.1f} tokens/s, "
                    f"{statistics.median(ratios):.2f}x"
                )


if __name__ == "__main__":
    main()
