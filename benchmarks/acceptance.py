"""Whether speculation gains what it should, with a drafter whose acceptance is known.

With acceptance a, k guesses, and a guess's and a row's costs c and r as shares of a step, that is
(1 - a^(k+1)) / ((1 - a) * (1 + k * (c + r))).
"""

import random
import statistics
import time
from collections.abc import Mapping

import click
from speculation import TASKS, decode

from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling
from plancha.config import Config
from plancha.engine.request import Request
from plancha.engine.speculation.acceptance import GRADES, DraftToken
from plancha.engine.speculation.costs import GuessCosts
from plancha.engine.speculation.source import Offer, Source
from plancha.engine.speculation.speculator import Speculator
from plancha.runtime import Runtime

_GUESS_COST = 0.1


class Scripted:
    def __init__(self, answer: list[int], acceptance: float, seconds: float, seed: int) -> None:
        self._answer, self._acceptance, self._seconds = answer, acceptance, seconds
        self._rng = random.Random(seed)

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, list[DraftToken]]:
        [(request, offer)] = offers.items()
        time.sleep(self._seconds * offer.most)
        truth = self._answer[len(request.tokens) :][: offer.most]
        guesses = (token ^ (self._rng.random() > self._acceptance) for token in truth)
        return {request: [DraftToken(token, GRADES - 1) for token in guesses]}

    def forget(self, request: Request) -> None:
        pass


class FreeRows(GuessCosts):
    """So that every guess is checked, as the formula assumes."""

    def row_share(self, rows: int) -> float:
        return 0


@click.command(help=__doc__)
@click.argument("model")
def main(model: str) -> None:
    generator = Runtime().load(model, Config.of(backend="cpu", speculation=False))
    engine = generator.engine

    def step_seconds(rows: int) -> float:
        wanted = [LogitsRequest(row, Sampling()) for row in range(rows)]
        started = time.perf_counter()
        engine.backend.run(Batch([Chunk([0] * rows, 120, [[0] * 8])], wanted))
        return time.perf_counter() - started

    for a, k in ((0.5, 2), (0.7, 3), (0.9, 5)):
        pairs = [(step_seconds(1), step_seconds(k + 1)) for _ in range(9)]
        one, many = map(statistics.median, zip(*pairs, strict=True))
        r, plain, guessed = (many / one - 1) / k, 0.0, 0.0
        for seed, prompts in enumerate(TASKS["chat"]):
            engine.speculator = None
            seconds, [answer] = decode(generator, prompts, "chat", 0)
            engine.speculator = Speculator(Source(Scripted(answer, a, _GUESS_COST * one, seed), k))
            engine.speculator.costs = FreeRows()
            plain, guessed = plain + seconds, guessed + decode(generator, prompts, "chat", 0)[0]
        expected = (1 - a ** (k + 1)) / ((1 - a) * (1 + k * (_GUESS_COST + r)))
        click.echo(f"a {a}, k {k}, r {r:.3f}: {plain / guessed:.2f}x, where {expected:.2f}x is due")


if __name__ == "__main__":
    main()
