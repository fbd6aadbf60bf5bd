"""Word problems of several steps, as CSV for `plancha critic`. Each seed gives other ones."""

import csv
import random
import sys

import click

_NAMES = ("Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana")
_THINGS = ("apples", "pencils", "stamps", "coins", "books", "shells", "marbles", "tickets")


def problem(rng: random.Random, steps: int) -> tuple[str, int]:
    who, things, count = rng.choice(_NAMES), rng.choice(_THINGS), rng.randint(40, 99)
    sentences = [f"{who} has {count} {things}."]
    for _ in range(steps):
        few, some = rng.randint(2, 6), rng.randint(3, 9)
        events = {
            f"buys {few} packs of {some}": count + few * some,
            f"is given {some + 10} more": count + some + 10,
            f"finds as many again as {who} has, and {few} more": 2 * count + few,
            f"gives {some} each to {few} friends": count - few * some,
            f"gives away {few}, and loses {some}": count - few - some,
        }
        event, count = rng.choice([each for each in events.items() if each[1] > 0])
        sentences.append(f"Then {who} {event}.")
    return " ".join([*sentences, f"How many {things} does {who} have now?"]), count


@click.command(help=__doc__)
@click.argument("seed", type=int)
@click.option("--count", default=100, type=click.IntRange(1))
@click.option("--steps", default=2, type=click.IntRange(1))
def main(seed: int, count: int, steps: int) -> None:
    rng, writer = random.Random(seed), csv.writer(sys.stdout)
    writer.writerows([("question", "answer"), *(problem(rng, steps) for _ in range(count))])


if __name__ == "__main__":
    main()
