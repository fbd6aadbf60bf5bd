"""Checking that a device gives the same bits in any batch. Its compiler has the last word."""

from collections.abc import Sequence
from itertools import accumulate, cycle
from typing import Protocol

import numpy as np

from plancha.backends.batch import Backend, Batch, Chunk, LogitsRequest, state_of, tables_of
from plancha.graph.nodes import Graph
from plancha.weights.formats import Floats


class Inspectable(Backend, Protocol):
    @property
    def logits(self) -> Floats:
        """Its first rows are those that the last step wanted."""


def trial_tokens(length: int, vocab_size: int) -> list[int]:
    return [7919 * at % vocab_size for at in range(length)]


def prompt_logits(backend: Inspectable, tokens: Sequence[int], sizes: Sequence[int]) -> Floats:
    """Those after each token, from chunks of these sizes in turn. It overwrites pages."""
    tables = tables_of(range(-(-len(tokens) // backend.page_tokens)), len(backend.windows))
    start, rows, turns = 0, [], cycle(sizes)
    while piece := tokens[start : start + next(turns)]:
        chunk = Chunk(piece, start, tables, state=state_of(backend))
        backend.run(Batch([chunk], [LogitsRequest(row) for row in range(len(piece))]))
        rows.append(backend.logits[: len(piece)].copy())
        start += len(piece)
    return np.concatenate(rows)


def encoded(backend: Backend, inputs: Sequence[Sequence[int]]) -> Floats:
    """An encoder's states for all the tokens, from one step."""
    spans = zip(accumulate(map(len, inputs), initial=0), inputs, strict=False)
    wanted = [LogitsRequest(row, hidden=True, rows=len(each)) for row, each in spans]
    samples = backend.run(Batch([Chunk(each, 0, [[]]) for each in inputs], wanted))
    return np.concatenate([np.asarray(each.hidden) for each in samples])


def whole_and_apart(
    backend: Inspectable, graph: Graph, sizes: Sequence[int], rows: int, context: int
) -> tuple[Floats, Floats]:
    """Results that must have the same bits: of steps as large as `rows`, and of these sizes."""
    if graph.is_encoder:
        lengths = [min(size, context, rows // len(sizes) or 1) for size in sizes][:rows]
        inputs = [trial_tokens(length, graph.vocab_size) for length in lengths]
        return encoded(backend, inputs), np.concatenate([encoded(backend, [x]) for x in inputs])
    room = (backend.pages - backend.state_pages) // len(backend.windows) * backend.page_tokens
    tokens = trial_tokens(min(sum(sizes), context, room), graph.vocab_size)
    pieces = [min(size, rows) for size in sizes]
    return prompt_logits(backend, tokens, [rows]), prompt_logits(backend, tokens, pieces)


def fault_in(whole: Floats, apart: Floats) -> str | None:
    if whole.tobytes() != apart.tobytes():
        return (
            "gave other bits for a prompt in pieces than for the same prompt whole, "
            "so answers would depend on the batch"
        )
    # These would have the same bits every time.
    return "gave logits that are not numbers" if np.isnan(whole).any() else None
