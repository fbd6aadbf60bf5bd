"""The native sampler alone, for logits that were made elsewhere."""

from collections.abc import MutableMapping, Sequence
from dataclasses import replace

import numpy as np

from plancha import topology
from plancha._native import Program, Threads, instruction_sets
from plancha.backends.batch import Batch, Chunk, LogitsRequest, Sample
from plancha.backends.cpu.backend import row_buffer
from plancha.backends.cpu.schedule import Schedule
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.weights.formats import Floats

_ROWS_AT_ONCE = 16


class HostSampler:
    def __init__(self, vocab_size: int, threads: int, pools: MutableMapping[int, Threads]) -> None:
        """`pools` are by size, and are shared."""
        self.threads = threads
        self._pool = pools[threads] = pools.get(threads) or Threads(
            topology.place_threads(threads, topology.read_cores())
        )
        self._logits, no_pages = row_buffer(_ROWS_AT_ONCE, vocab_size), np.zeros((1, 0), np.uint8)
        self._program = Program(
            instruction_sets()[0], self._pool, Schedule(), _ROWS_AT_ONCE, no_pages, no_pages
        )
        self._program.set_vocabulary(vocab_size)
        self._program.sample(self._logits)

    def sample(
        self, logits: Floats, requests: Sequence[LogitsRequest], positions: Sequence[int]
    ) -> list[Sample]:
        """The positions are those of the tokens that the logits follow."""
        samples: list[Sample] = []
        for first in range(0, len(requests), _ROWS_AT_ONCE):
            own = slice(first, first + _ROWS_AT_ONCE)
            wanted = [replace(each, row=row) for row, each in enumerate(requests[own])]
            self._logits[: len(wanted)] = logits[own]
            # No op reads a page, but every token must have one.
            chunks = [Chunk([0], at, [[0] * (at // PAGE_TOKENS + 1)]) for at in positions[own]]
            samples += [Sample(*each) for each in self._program.run(Batch(chunks, wanted))]
        return samples
