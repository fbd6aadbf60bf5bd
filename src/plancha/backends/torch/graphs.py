"""CUDA graphs. Launching a small step's kernels from Python takes longer than running them."""

from typing import NamedTuple

import torch

from plancha.backends.batch import Batch
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.torch.program import TorchProgram
from plancha.backends.torch.step import Shape, Step, lay_out
from plancha.progress import progress

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

Outputs = tuple[torch.Tensor, torch.Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    outputs: Outputs


def graph_sizes(rows: int) -> list[int]:
    """Those that it takes to serve up to so many rows."""
    return [size for size, smaller in zip(_SIZES, (0, *_SIZES), strict=False) if smaller < rows]


class Graphs:
    """A step is padded to the next size. Its kernels read all that varies from one buffer."""

    def __init__(self, program: TorchProgram, rows: int, context: int) -> None:
        groups = len(program.cache.windows)
        shapes = [Shape(size, size, size, groups) for size in graph_sizes(rows)]
        pages = shapes[-1].rows * groups * -(-context // PAGE_TOKENS)
        size = shapes[-1].sections()[-1].start + pages
        self._integers = torch.zeros(size, dtype=torch.int64, device=program.device.target)
        self._tile_tokens = program.tile_tokens
        self._captured: dict[Shape, _Captured] = {}
        # They share their working memory, so the largest goes first. One's outputs last only until
        # the next replay.
        pool = torch.cuda.graph_pool_handle()
        with progress("Capturing CUDA graphs", len(shapes)) as advance:
            for shape in reversed(shapes):
                self._fill(Batch((), ()), shape)
                step, graph = Step.over(self._integers, shape), torch.cuda.CUDAGraph()
                program.run(step)  # which compiles the kernels, as a capture cannot
                # Another model's thread may be using the GPU meanwhile.
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    self._captured[shape] = _Captured(graph, program.run(step))
                advance(1)

    def run(self, batch: Batch) -> Outputs | None:
        """None if no graph fits the batch."""
        rows = max(sum(len(chunk.tokens) for chunk in batch.chunks), len(batch.logits_requests))
        shape = min((each for each in self._captured if each.rows >= rows), default=None)
        if not shape or any(chunk.adapter for chunk in batch.chunks):
            return None
        self._fill(batch, shape)
        graph, (logits, hidden) = self._captured[shape]
        graph.replay()
        return logits[: len(batch.logits_requests)], hidden[: len(batch.logits_requests)]

    def _fill(self, batch: Batch, shape: Shape) -> None:
        integers = lay_out(batch, shape, self._tile_tokens)
        self._integers[: len(integers)].copy_(torch.from_numpy(integers))
