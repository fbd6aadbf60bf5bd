"""Holding a back end to the NumPy one's results, and to its own bits in other batches."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling, tables_of
from plancha.backends.invariance import Inspectable, prompt_logits, whole_and_apart
from plancha.backends.loading import Bare
from plancha.backends.reference import ReferenceBackend
from plancha.backends.reference_sampler import sample_token
from plancha.graph.nodes import Graph
from plancha.tuning.check.graphs import GRAPHS, ROWS, graph_of

PAGES = 12
# Between them, these reach every back end's tilings, and cross pages.
_CHUNKS = (1, 7, 40, 3, 25)

Build = Callable[[Graph, int, int], Bare]


class Verdict(NamedTuple):
    """What a case does not test is None."""

    error: float | None = None  # as a share of the largest result
    allowed: float = 0
    is_invariant: bool | None = None

    @property
    def faults(self) -> list[str]:
        found = ["its bits change with the batch"] * (self.is_invariant is False)
        if self.error is not None and not self.error <= self.allowed:  # a NaN is not
            found.append(f"it is off by {self.error:.1e}, where {self.allowed:.1e} is allowed")
        return found


def judge(graph: Graph, build: Build) -> Verdict:
    backend, _, allowed = build(graph, PAGES, ROWS)
    whole, apart = whole_and_apart(backend, graph, _CHUNKS, ROWS, ROWS)
    oracle = cast(Inspectable, ReferenceBackend(graph, 4 * PAGES))
    expected, _ = whole_and_apart(oracle, graph, _CHUNKS, ROWS, ROWS)
    error = np.abs(whole - expected).max() / np.abs(expected).max()
    return Verdict(float(error), allowed, whole.tobytes() == apart.tobytes())


def judge_company(build: Build) -> Verdict:
    """Three sequences share a step: one starts, one decodes, and one goes on from copied pages."""
    backend = build(graph_of(GRAPHS["attention"]), PAGES, ROWS).backend
    tokens = [0] * 70
    alone = prompt_logits(backend, tokens, [ROWS])
    chunks = [
        Chunk(tokens[:20], 0, tables_of([5], 1)),
        Chunk(tokens[69:], 69, tables_of([0, 1, 2], 1)),
        Chunk(tokens[50:], 50, tables_of([0, 7, 6], 1)),
    ]
    rows = {19: 19, 20: 69, 21: 50, 40: 69}  # each with its position
    backend.run(Batch(chunks, [LogitsRequest(row) for row in rows], [(1, 7)]))
    return Verdict(is_invariant=backend.logits[:4].tobytes() == alone[[*rows.values()]].tobytes())


def judge_sampling(build: Build) -> Verdict:
    """Its error is the share of tokens that are not those which the logits define."""
    backend = build(graph_of(GRAPHS["SiLU"]), PAGES, ROWS).backend
    rules = Sampling(), Sampling(0.8, top_p=0.9, seed=5), Sampling(1.5, top_k=7, seed=6)
    wanted = [LogitsRequest(row, rules[row % 3]) for row in range(30)]
    samples = backend.run(Batch([Chunk([0] * 30, 0, [[0]])], wanted))
    rows = zip(backend.logits, wanted, samples, strict=False)
    wrong = [sample_token(x, each, each.row + 1).token != ours.token for x, each, ours in rows]
    return Verdict(float(np.mean(wrong)))
