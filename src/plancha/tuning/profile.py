"""Where a step's time goes, against what this machine can do."""

import time
from dataclasses import dataclass
from typing import cast

from plancha.backends.cpu.backend import Ceilings, CpuBackend, Timing
from plancha.engine.params import SamplingParams
from plancha.text.generator import Generator
from plancha.tuning.cases import Case, build_batch


@dataclass(frozen=True)
class OpProfile:
    """The time of a step's ops of one kind and shape, and their share of the machine's peaks."""

    name: str
    seconds: float
    bandwidth_share: float
    arithmetic_share: float


@dataclass(frozen=True)
class PythonProfile:
    streams: int
    step_seconds: float
    python_seconds: float


def profile_ops(
    generator: Generator, case: Case, ceilings: Ceilings, seconds: float
) -> list[OpProfile]:
    """Each op's median time, the slowest first, and then the whole step's."""
    backend, batch = cast(CpuBackend, generator.engine.backend), build_batch(generator.engine, case)
    runs: list[list[Timing]] = []
    deadline = time.monotonic() + seconds
    while len(runs) < 3 or time.monotonic() < deadline:
        runs.append(backend.profile(batch))

    totals: dict[str, list[float]] = {}
    for timings in zip(*runs, strict=True):
        op = sorted(timings, key=lambda timing: timing.seconds)[len(runs) // 2]
        peak = ceilings.integer_products if op.is_integer else ceilings.float_products
        for name in (op.name, "whole step"):
            sums = totals.setdefault(name, [0, 0, 0])
            sums[:] = (
                sums[0] + op.seconds,
                sums[1] + op.bytes / ceilings.bytes,
                sums[2] + op.products / peak,
            )
    ops = [
        OpProfile(name, spent, reading / spent, computing / spent)
        for name, (spent, reading, computing) in totals.items()
        if spent
    ]
    whole, *parts = sorted(ops, key=lambda op: -op.seconds)
    return [*parts, whole]


def profile_python(generator: Generator, streams: int, steps: int = 12) -> PythonProfile:
    """The time that scheduling adds to a step in which all streams decode."""
    engine, backend = generator.engine, cast(CpuBackend, generator.engine.backend)
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    requests = [engine.prepare([index % engine.vocab_size], params)[0] for index in range(streams)]
    try:
        for request in requests:
            engine.add(request)
        for _ in range(streams):  # until the pacer has let them all in
            if len(engine.step()) >= streams:
                break
        samples = []
        for _ in range(steps):
            started = time.perf_counter()
            decoded = len(engine.step())
            spent = time.perf_counter() - started
            samples.append((spent - backend.last_seconds, spent, decoded))
    finally:
        for request in requests:
            engine.abort(request)
        engine.cache.pool.forget()
    python, spent, decoded = sorted(samples)[steps // 2]
    return PythonProfile(decoded, spent, python)
