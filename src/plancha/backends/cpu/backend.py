"""Turning a plan into a native program, and running it."""

import hashlib
import inspect
import platform
import time
from collections.abc import Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha import machine, topology
from plancha._native import Adapter, Program, Threads
from plancha.backends.batch import Batch, Chunk, LowRank, Sample, hidden_samples
from plancha.backends.cpu.kernels import Call, Callback
from plancha.backends.cpu.memory import reserve, reserve_on_disk
from plancha.backends.cpu.packing import Panels, pack_matrices, padded
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.cpu.schedule import Schedule, choose_schedule, schedule_path
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.graph.nodes import Value
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor

# Several times any CPU's cache.
_PROBE_BYTES = 1 << 29


class Timing(NamedTuple):
    name: str
    seconds: float
    bytes: float  # of weights, keys and values that the op must read
    products: float  # multiply-adds
    is_integer: bool


class TaskTimes(NamedTuple):
    """In seconds."""

    serial: float  # outside any job
    jobs: list[list[float]]


class Ceilings(NamedTuple):
    """The most that the machine does in a second."""

    bytes: float
    integer_products: float
    float_products: float


class CpuBackend:
    page_tokens = PAGE_TOKENS

    def __init__(
        self,
        plan: CpuPlan,
        *,
        pages: int,
        max_tokens: int,
        threads: int,
        instruction_set: str,
        schedule: str | Schedule = "default",
        thread_pools: MutableMapping[int, Threads] | None = None,
        slow_folder: Path | None = None,
        offload_folder: Path | None = None,
        host: "CpuBackend | None" = None,
    ) -> None:
        """`thread_pools` are by size, and are shared.

        A tower or a drafter works in the pages of its host, and borrows the matrices of both.
        """
        self.pages = pages
        self.kv_bytes = pages * plan.page_bytes
        self.page_bytes = plan.page_bytes
        self.windows = plan.kv.windows
        self.state_pages = plan.state.pages
        self.layers = plan.layers
        self.last_seconds = 0.0  # that the last step spent in native code
        self.schedule_path = schedule_path(plan.matrices, instruction_set, threads)
        if isinstance(schedule, str):
            schedule = choose_schedule(schedule, self.schedule_path)
        graph = plan.graph
        self._calls = [plan.kernels[type(node)](node) for node in graph.nodes]
        if graph.logits:
            self._calls.append(Call("sample", (graph.logits,)))
        elif graph.is_encoder:
            self._calls.append(Call("finish", ()))
        self._is_encoder = graph.is_encoder
        self._max_tokens = max_tokens
        self._allowed_threads = threads
        self._cores = topology.read_cores()
        self._instruction_set = instruction_set
        self._threads = {} if thread_pools is None else thread_pools
        self._kv: NDArray[np.uint8] = (
            host._kv
            if host
            else reserve(self.kv_bytes, huge_pages=True).reshape(pages, self.page_bytes)
        )
        self._slow_kv: NDArray[np.uint8] = (
            host._slow_kv if host else _slow_pool(pages, plan.kv.slow_page_bytes, slow_folder)
        )
        self._taps = plan.taps
        nodes = dict.fromkeys(each.node for each in self._placements(schedule))
        self._matrices: dict[Tensor, Panels] = host._matrices.copy() if host else {}
        if offload_folder:
            mapped = [each for each in plan.sparse_matrices if each not in self._matrices]
            self._matrices |= pack_matrices(mapped, threads, folder=offload_folder)
        resident = [each for each in plan.matrices if each not in self._matrices]
        self._matrices |= pack_matrices(resident, threads, list(nodes))
        owners = plan.buffer_owners
        buffers = {owner: row_buffer(max_tokens, owner.width) for owner in set(owners.values())}
        self._buffers = {value: buffers[owner] for value, owner in owners.items()}
        self._vocab_size = graph.vocab_size
        # Their first rows are those that the last step wanted. A part of a model may have neither.
        self.logits, self._hidden = (
            self._buffers[value] if value else np.empty((max_tokens, 0), np.float32)
            for value in (graph.logits, graph.hidden)
        )
        self.use(schedule)

    def use(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._program = self._build(self._pool())

    def prepare_adapter(self, updates: Sequence[LowRank | None]) -> object:
        return Adapter([each and (_padded(each.down), _padded(each.up.T)) for each in updates])

    def run(self, batch: Batch) -> list[Sample]:
        started = time.perf_counter()
        samples = self._program.run(batch)
        self.last_seconds = time.perf_counter() - started
        if self._is_encoder:
            return hidden_samples(batch, self._hidden)
        results = zip(batch.logits_requests, samples, strict=True)
        return [
            Sample._make((*result, self._hidden[row].copy() if wanted.hidden else None))
            for row, (wanted, result) in enumerate(results)
        ]

    def accept_drafts(self, chunks: Sequence[Chunk]) -> None:
        self._program.accept_drafts(Batch(chunks, ()))

    def tapped(self, rows: int) -> list[Floats]:
        layers = (
            [self._buffers[x][:rows].reshape(rows, -1, node.state.head_dim) for x in node.inputs]
            for node in self._taps
        )
        return [np.stack(each) for each in zip(*layers, strict=True)]

    def page(self, index: int) -> memoryview:
        return memoryview(self._kv[index])

    def write_page(self, index: int, content: bytes | memoryview) -> None:
        self.page(index)[:] = content

    def identity(self) -> bytes:
        digest = hashlib.sha256(Path(inspect.getfile(Program)).read_bytes())
        # The C library computes RoPE's sines.
        build = self._instruction_set, platform.libc_ver(), self.page_bytes
        for piece in self._pieces((build, *self._calls), {}):
            digest.update(piece)
        return digest.digest()

    def profile(self, batch: Batch) -> list[Timing]:
        return list(map(Timing._make, self._program.profile(batch)))

    def task_times(self, batch: Batch, threads: int, runs: int) -> Iterator[TaskTimes]:
        """Cut a step up for that many threads, and time each task on this one."""
        pool = Threads([topology.Placement()] * threads, is_simulated=True)
        program = self._build(pool)
        for _ in range(runs):
            seconds = sum(timing[1] for timing in program.profile(batch))
            jobs = pool.take_task_times()
            yield TaskTimes(seconds - sum(map(sum, jobs)), jobs)

    def ceilings(self) -> Ceilings:
        memory = reserve(min(_PROBE_BYTES, machine.available_memory() // 2), huge_pages=True)
        memory.fill(1)
        return Ceilings(*self._pool().ceilings(self._instruction_set, memory))

    def _build(self, pool: Threads) -> Program:
        program = Program(
            self._instruction_set, pool, self.schedule, self._max_tokens, self._kv, self._slow_kv
        )
        program.set_vocabulary(self._vocab_size)
        for method, arguments in self._calls:
            getattr(program, method)(*map(self._bind, arguments))
        return program

    def _bind(self, argument: object) -> object:
        if isinstance(argument, tuple):
            return tuple(map(self._bind, argument))
        if isinstance(argument, Callback):
            function, buffers = argument.function, [self._buffers[x] for x in argument.values]
            return lambda rows: function(*(buffer[:rows] for buffer in buffers))
        if isinstance(argument, Tensor):
            return (
                argument.format.name,
                argument.rows,
                argument.columns,
                self._matrices[argument],
            )
        return self._buffers[argument] if isinstance(argument, Value) else argument

    def _pieces(self, argument: object, numbers: dict[Value, int]) -> Iterator[bytes | memoryview]:
        """What is hashed for it. Values are numbered as they are first met."""
        if isinstance(argument, Tensor):
            argument = argument.format.name, argument.shape, self._matrices[argument]
        elif isinstance(argument, Value):
            argument = numbers.setdefault(argument, len(numbers)), argument.width
        if isinstance(argument, tuple):
            for each in argument:
                yield from self._pieces(each, numbers)
        elif isinstance(argument, np.ndarray):
            yield from self._pieces(argument.shape, numbers)
            yield np.ascontiguousarray(argument).data
        else:
            yield f"{argument!r};".encode()

    def _pool(self) -> Threads:
        placements = self._placements(self.schedule)
        pool = self._threads.get(len(placements)) or Threads(placements)
        self._threads[len(placements)] = pool
        return pool

    def _placements(self, schedule: Schedule) -> list[topology.Placement]:
        return topology.place_threads(schedule.threads(self._allowed_threads), self._cores)


def _slow_pool(pages: int, page_bytes: int, folder: Path | None) -> NDArray[np.uint8]:
    size = pages * page_bytes
    memory = (
        reserve_on_disk(size, folder, "lower kv_disk_bytes")
        if folder
        else reserve(size, huge_pages=True)
    )
    return memory.reshape(pages, page_bytes)


def _padded(rows: Floats) -> Floats:
    return np.ascontiguousarray(np.pad(rows, [(0, 0), (0, padded(rows.shape[1]) - rows.shape[1])]))


def row_buffer(rows: int, width: int) -> Floats:
    memory = reserve(4 * rows * padded(width), huge_pages=True)
    return memory.view(np.float32).reshape(rows, -1)[:, :width]
