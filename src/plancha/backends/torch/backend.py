"""Running a program on its device, and sampling there."""

import hashlib
from collections.abc import Sequence
from dataclasses import is_dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from plancha.backends.batch import (
    Batch,
    Chunk,
    LogitsRequest,
    LowRank,
    Sample,
    Sampling,
    tables_of,
)
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.torch.graphs import Graphs
from plancha.backends.torch.matrices import load_matrices
from plancha.backends.torch.program import Adapter, TorchProgram
from plancha.backends.torch.sampler import sample_tokens
from plancha.backends.torch.step import Step
from plancha.errors import ModelError
from plancha.graph.nodes import Value
from plancha.machine import dismiss_workers
from plancha.weights.formats import Floats

_HASHED_BYTES = 1 << 26


class TorchBackend:
    page_tokens = PAGE_TOKENS

    def __init__(self, program: TorchProgram, *, pages: int, threads: int) -> None:
        load_matrices(program.matrices, program.device.target, threads)
        program.cache.allocate(pages)
        self.device = program.device
        self.cache = program.cache
        self.pages = pages
        self.page_bytes = program.cache.page_bytes
        self.kv_bytes = pages * self.page_bytes
        self.windows = program.cache.windows
        self.state_pages = program.states.pages
        self.layers = program.layers
        self._graphs: Graphs | None = None
        self._program = program
        self._vocab_size = program.graph.vocab_size
        self._logits = torch.empty(0, self._vocab_size)
        self._turn = program.cache.turn

    @property
    def logits(self) -> Floats:
        """Those that the last step wanted."""
        return self._logits.cpu().numpy()

    def capture(self, rows: int, context: int) -> None:
        self._graphs = Graphs(self._program, rows, context)

    def warm_up(self, max_tokens: int) -> None:
        """Compile for large steps, and meet any lack of memory now. It overwrites pages."""
        for rows in (max_tokens, -(-max_tokens // 4)):
            logits_requests = [
                LogitsRequest(row, Sampling(1, top_p=0.5), logprobs=1) for row in range(rows)
            ]
            chunk = Chunk([0], 0, tables_of([0], len(self.windows)))
            self.run(Batch([chunk] * rows, logits_requests))

    def prepare_adapter(self, updates: Sequence[LowRank | None]) -> object:
        try:
            with self._turn:
                return Adapter(updates, self.device)
        except torch.OutOfMemoryError as error:
            raise ModelError(
                "the GPU has no room for the adapter; lower gpu_memory_utilization or max_loras"
            ) from error
        finally:
            dismiss_workers()

    def run(self, batch: Batch) -> list[Sample]:
        with self._turn:
            self.cache.copy(batch.page_copies)
            self._logits = torch.empty(0, self._vocab_size)  # so that two are never held
            if not batch.chunks:
                return []
            self._logits, hidden = (self._graphs and self._graphs.run(batch)) or self._program.run(
                Step.of(batch, self._program.tile_tokens, self.device.target)
            )
            if not batch.logits_requests:
                self._wait()
            after = [each.start + at + 1 for each in batch.chunks for at in range(len(each.tokens))]
            results = sample_tokens(
                self._logits, batch.logits_requests, [after[d.row] for d in batch.logits_requests]
            )
            if rows := [row for row, wanted in enumerate(batch.logits_requests) if wanted.hidden]:
                for row, state in zip(rows, hidden[rows].float().cpu().numpy(), strict=True):
                    results[row] = results[row]._replace(hidden=state)
            return results

    def accept_drafts(self, chunks: Sequence[Chunk]) -> None:
        with self._turn:
            self._program.states.accept_drafts(chunks)

    def page(self, index: int) -> memoryview:
        return self.cache.read(index)

    def write_page(self, index: int, content: bytes | memoryview) -> None:
        self.cache.write(index, content)

    def identity(self) -> bytes:
        digest = hashlib.sha256()
        order = {value: at for at, value in enumerate(self._program.values())}

        def add(argument: object) -> None:
            if isinstance(argument, Value):
                add(order[argument])
            elif isinstance(argument, torch.Tensor):
                add((str(argument.dtype), *argument.shape))
                for piece in argument.flatten().view(torch.uint8).split(_HASHED_BYTES):
                    digest.update(piece.cpu().numpy().data)
            elif isinstance(argument, tuple):
                for each in argument:
                    add(each)
            elif isinstance(argument, dict):
                add(tuple(each for each in argument.items() if each[0] != "memory"))
            elif is_dataclass(argument):
                add(vars(argument))
            else:
                digest.update(f"{argument!r};".encode())

        libraries = ["torch", "triton"] if self.device.uses_triton else ["torch"]
        add((str(self.device), *map(version, libraries)))
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        for call in self._program.calls:
            add((call.function.__name__, call.arguments))
        return digest.digest()

    def _wait(self) -> None:
        """Steps are sized by how long they take, so one must not return before its work is done."""
        if self.device.target.type != "cpu":
            torch.accelerator.synchronize()
