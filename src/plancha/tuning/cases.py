"""Single steps that stand for the main kinds of load."""

import random
import time
from dataclasses import dataclass

from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sampling, state_of, tables_of
from plancha.backends.cpu.backend import CpuBackend
from plancha.engine.engine import Engine
from plancha.errors import PlanchaError


@dataclass(frozen=True)
class Case:
    sequences: int
    tokens: int  # that each computes
    context: int  # that each already has
    shares_context: bool = False


CASES = {
    "decode": Case(1, 1, 128),
    "decode4": Case(4, 1, 128),
    "decode16": Case(16, 1, 192),
    "shared16": Case(16, 1, 2048, shares_context=True),
    "deep": Case(1, 1, 4096),
    "prefill": Case(1, 256, 384),
}


def build_batch(engine: Engine, case: Case, seed: int = 0) -> Batch:
    """Fill the case's pages and return its batch. It overwrites the cache, which must be idle.

    Contexts are shortened to fit the model. Their pages are copies of one, which saves computing
    them, and they are really written, as untouched pages would all be the same memory.
    """
    backend, rng, size = engine.backend, random.Random(seed), engine.backend.page_tokens

    def tokens(count: int) -> list[int]:
        return [rng.randrange(engine.vocab_size) for _ in range(count)]

    count = min(case.tokens, engine.config.step_tokens, engine.max_model_len)
    old = min(case.context, engine.max_model_len - count) // size
    shared, own = (old, 1) if case.shares_context else (0, old + -(-count // size))
    needed = shared + own * case.sequences
    groups = len(backend.windows)
    if (
        needed * groups + case.sequences * backend.state_pages > backend.pages
        or engine.config.step_tokens < size
        or engine.max_model_len < size
    ):
        raise PlanchaError(
            f"measuring needs a KV cache of {needed * size} tokens, and steps of {size}"
        )
    states = [state_of(backend, index) for index in range(case.sequences)]
    for state in states if backend.state_pages else [None]:
        backend.run(Batch([Chunk(tokens(size), 0, tables_of([0], groups), state=state)], []))
    backend.run(Batch([], [], [(page % groups, page) for page in range(groups, needed * groups)]))
    tables = ([*range(shared), *range(at, at + own)] for at in range(shared, needed, own))
    chunks = [
        Chunk(tokens(count), old * size, tables_of(table, groups), state=state)
        for table, state in zip(tables, states, strict=True)
    ]
    return Batch(
        chunks, [LogitsRequest((index + 1) * count - 1, Sampling()) for index in range(len(chunks))]
    )


def time_step(backend: CpuBackend, batch: Batch) -> float:
    started = time.perf_counter()
    backend.run(batch)
    return time.perf_counter() - started
