"""Measurements of one KV format or policy: accuracy, recall, memory and throughput."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from plancha.backends.batch import Batch, Chunk, LogitsRequest, state_of, tables_of
from plancha.backends.cpu.backend import CpuBackend
from plancha.engine.engine import Engine
from plancha.engine.request import Request
from plancha.errors import PlanchaError
from plancha.kv.manager import KvCacheManager
from plancha.kv.pool import PagePool
from plancha.kv.sequence import Sequence as KvSequence
from plancha.weights.formats import Floats

_DOORS = ("red", "green", "blue", "white", "black", "yellow", "silver", "golden")


@dataclass(frozen=True)
class RecallTest:
    """A needle-in-a-haystack test: a prompt with planted facts, more text, then questions."""

    tokens: list[int]
    prompt: int
    output: int
    answers: list[range]  # positions

    @classmethod
    def of(
        cls,
        text: Sequence[int],
        encode: Callable[[str], list[int]],
        prompt: int,
        output: int,
        seed: int = 0,
    ) -> "RecallTest":
        rng = random.Random(seed)
        leads = [encode(f"\nThe secret code of the {door} door is") for door in _DOORS]
        codes = [encode(f" {rng.randrange(10_000, 100_000)}") for _ in _DOORS]
        facts = [lead + code + encode(".\n") for lead, code in zip(leads, codes, strict=True)]
        if (filler := prompt - sum(map(len, facts))) < 2 * len(facts):
            least = prompt - filler + 2 * len(facts)
            raise PlanchaError(f"a context must have at least {least} tokens, to hold the facts")
        gap = filler // 2 // len(facts)  # so that they lie in the first half of it
        tokens = [
            token
            for at, fact in enumerate(facts)
            for token in (*text[at * gap : (at + 1) * gap], *fact)
        ]
        tokens += text[len(facts) * gap : filler + output]
        answers = []
        for lead, code in rng.sample(list(zip(leads, codes, strict=True)), len(facts)):
            answers.append(range(len(tokens) + len(lead), len(tokens) + len(lead) + len(code)))
            tokens += lead + code + encode(".")
        return cls(tokens, prompt, output, answers)


@dataclass(frozen=True)
class RecallResult:
    logprobs: Floats  # after each token of the text that follows the prompt
    recall: float
    read_bytes: float  # of keys and values, in the step after that text


def run_recall(engine: Engine, test: RecallTest) -> RecallResult:
    """Run the test with teacher forcing. It overwrites the cache, which must be empty."""
    backend, retention = cast(CpuBackend, engine.backend), engine.cache.retention_for(test.prompt)
    pages, asked = range(-(-len(test.tokens) // backend.page_tokens)), test.prompt + test.output
    if len(pages) * len(backend.windows) + backend.state_pages > backend.pages:
        raise PlanchaError(f"measuring needs a KV cache of {len(test.tokens)} tokens")
    tables = tables_of(pages, len(backend.windows))

    def batch(start: int, end: int) -> Batch:
        logits_requests = (
            [LogitsRequest(row) for row in range(end - start)] if start >= test.prompt else []
        )
        return Batch(
            [Chunk(test.tokens[start:end], start, tables, None, retention, state_of(backend))],
            logits_requests,
        )

    def logits(start: int, end: int) -> Floats:
        rows = []
        for first in range(start, end, engine.config.step_tokens):
            samples = backend.run(batch(first, min(end, first + engine.config.step_tokens)))
            rows.append(backend.logits[: len(samples)].copy())
        return np.concatenate(rows)

    logits(0, test.prompt)
    logprobs = logits(test.prompt, asked)
    logprobs -= logprobs.max(axis=1, keepdims=True)
    logprobs -= np.log(np.exp(logprobs).sum(axis=1, keepdims=True))
    read = sum(
        op.bytes for op in backend.profile(batch(asked, asked + 1)) if op.name == "attention"
    )
    guesses = dict(enumerate(logits(asked + 1, len(test.tokens)).argmax(axis=1), asked + 2))
    recalled = [all(guesses[at] == test.tokens[at] for at in answer) for answer in test.answers]
    return RecallResult(logprobs, statistics.mean(recalled), read)


def differences(expected: Floats, actual: Floats) -> tuple[float, float]:
    """The mean KL divergence, and how often the likeliest token is the same."""
    divergences = [np.exp(a) @ (a - b) for a, b in zip(expected, actual, strict=True)]
    agreement = np.mean(expected.argmax(axis=1) == actual.argmax(axis=1))
    return max(0.0, float(np.mean(divergences))), float(agreement)


def pages_held(engine: Engine, prompt: int, output: int) -> tuple[int, int]:
    """The pages that a request holds at its end, and at its peak."""
    length, windows = prompt + output, engine.cache.windows
    pool = PagePool(length * len(windows), engine.backend.page_tokens, prefix_caching=False)
    cache, most = KvCacheManager(pool, windows), 0
    sequence = KvSequence([0] * prompt, retention=engine.cache.retention_for(prompt))
    cache.lookup(sequence)
    while sequence.computed < length:
        sequence.tokens += [0] * (not sequence.remaining)
        end = min(len(sequence.tokens), sequence.computed + engine.config.step_tokens)
        cache.allocate(sequence, end)
        most = max(most, pool.pages - pool.available)
        cache.commit(sequence, end)
    return pool.pages - pool.available, most


@dataclass
class Replay:
    """The timings of a load: when each request's tokens came, in seconds from its arrival."""

    times: list[list[float]] = field(default_factory=list)
    seconds: float = 0.0
    most_running: int = 0

    @property
    def throughput(self) -> float:
        return sum(map(len, self.times)) / self.seconds


def replay(engine: Engine, requests: Sequence[Request], rate: float) -> Replay:
    """Serve the requests in real time, with Poisson arrivals at `rate` a second."""
    rng, result = random.Random(0), Replay([[] for _ in requests])
    arrivals = np.cumsum([0, *(rng.expovariate(1) / rate for _ in requests[1:])])
    places = {request: at for at, request in enumerate(requests)}
    started, arrived = time.monotonic(), 0
    while arrived < len(requests) or engine.has_work:
        if not engine.has_work:
            time.sleep(max(0, started + arrivals[arrived] - time.monotonic()))
        while arrived < len(requests) and started + arrivals[arrived] <= time.monotonic():
            engine.add(requests[arrived])
            arrived += 1
        outputs = engine.step()
        result.seconds = time.monotonic() - started
        result.most_running = max(result.most_running, len({output.request for output in outputs}))
        for at in (places[output.request] for output in outputs):
            result.times[at].append(result.seconds - float(arrivals[at]))
    return result
