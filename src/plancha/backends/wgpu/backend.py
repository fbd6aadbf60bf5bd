"""Putting a program on its device, and running it."""

import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple, cast

import numpy as np

from plancha.backends.batch import (
    Batch,
    Chunk,
    LogitsRequest,
    LowRank,
    Sample,
    State,
    hidden_samples,
)
from plancha.backends.cpu.sampler import HostSampler
from plancha.backends.kv_layout import PAGE_TOKENS
from plancha.backends.wgpu.device import Device, DeviceError, new_number
from plancha.backends.wgpu.kernels import likeliest_tokens
from plancha.backends.wgpu.matrices import load_matrices
from plancha.backends.wgpu.messages import Call, Range, Reply, Write
from plancha.backends.wgpu.program import Dispatch, Program
from plancha.backends.wgpu.step import Shape, first_rows, lay_out, rope_angles
from plancha.errors import ModelError
from plancha.graph.nodes import Value
from plancha.graph.passes import adapter_layers
from plancha.progress import progress
from plancha.weights.formats import Floats

_LEAST_BUFFER_BYTES = 16
_REMEMBERED_SHAPES = 64


class Timing(NamedTuple):
    """Of one step. Times are in seconds."""

    dispatches: int
    host: float  # all but the wait for the GPU
    overlapped: float  # the part of that which went by while the GPU worked


class WgpuBackend:
    page_tokens = PAGE_TOKENS

    def __init__(self, program: Program, device: Device, sampler: HostSampler) -> None:
        self.device, self.program = device, program
        self.pages = program.settings.pages
        self.page_bytes = program.pool.page_bytes
        self.kv_bytes = self.pages * self.page_bytes
        self.windows = program.pool.windows
        self.state_pages = program.pool.state_pages
        self.layers = adapter_layers(program.graph)
        self.has_one_tiling = False
        self.last_timing = Timing(0, 0, 0)
        self._sampler = sampler
        self._last = Batch((), ())
        self._tokens = likeliest_tokens(program)
        self._numbers = {id(each): new_number() for each in program.dispatches}
        self._unbound = set(self._numbers)
        self._grids = lru_cache(_REMEMBERED_SHAPES)(partial(_grids, program, self._numbers))
        buffers = program.buffers
        numbers = [*self._numbers.values(), *(each.number for each in buffers)]
        self._release = weakref.finalize(self, device.unwanted.append, numbers)
        device.call("allocate", {x.number: max(x.size, _LEAST_BUFFER_BYTES) for x in buffers})
        device.call("write", [(each.number, 0, each.content) for each in program.constants])
        load_matrices(program.matrices.values(), device, sampler.threads)

    @property
    def logits(self) -> Floats:
        """Those that the last step wanted."""
        value, rows = cast(Value, self.program.graph.logits), len(self._last.logits_requests)
        reply = self.device.call("run", [], bytes(4), [], self._ranges(value, range(rows)))
        return np.frombuffer(reply.content, np.float32).reshape(rows, value.width)

    def compile(self) -> None:
        """Or else each shader is compiled in the first step that needs it."""
        with progress("Compiling shaders", len(self.program.dispatches)) as advance:
            for dispatch in self.program.dispatches:
                self._bind(dispatch)
                advance(1)

    def close(self) -> None:
        self._release()
        with suppress(DeviceError):
            self.device.call("release", [])

    def prepare_adapter(self, updates: Sequence[LowRank | None]) -> object:
        raise ModelError("adapters cannot be used with the wgpu back end")

    def run(self, batch: Batch) -> list[Sample]:
        started, graph, requests = time.perf_counter(), self.program.graph, batch.logits_requests
        step, self._last = lay_out(batch, first_rows(batch.chunks)), batch
        if max(step.shape.rows, step.shape.wanted) > self.program.settings.rows:
            raise ValueError("the batch is too large")
        hidden = cast(Value, graph.hidden)
        with_state = [at for at, each in enumerate(requests) if each.hidden]
        reads = self._ranges(hidden, range(step.shape.wanted) if graph.is_encoder else with_state)
        on_host = [at for at, each in enumerate(requests) if not _is_plain_greedy(each)]
        if graph.logits and requests:
            reads += self._ranges(graph.logits, on_host)
            reads.append(Range(self._tokens.number, 0, 4 * len(requests)))
        writes: list[Write] = [
            (buffer.number, 0, rope_angles(rope, step.positions).tobytes())
            for rope, buffer in self.program.angles.items()
            if step.shape.rows
        ]
        calls = self._calls(step.shape._replace(has_one_tiling=self.has_one_tiling))
        reply: Reply = self.device.call("run", calls, step.integers, writes, reads)
        numbers = np.frombuffer(reply.content, np.float32)
        if graph.is_encoder:
            samples = hidden_samples(batch, numbers.reshape(-1, hidden.width))
        else:
            edges = len(with_state) * hidden.width, len(numbers) - len(requests)
            states, logits, tokens = np.split(numbers, edges)
            samples = [Sample(token, 0.0, 0, []) for token in tokens.view(np.int32).tolist()]
            wanted = [requests[at] for at in on_host]
            positions = step.positions[[each.row for each in wanted]].tolist()
            drawn = self._sampler.sample(logits.reshape(-1, graph.vocab_size), wanted, positions)
            for at, sample in zip(on_host, drawn, strict=True):
                samples[at] = sample
            for at, state in zip(with_state, states.reshape(-1, hidden.width), strict=True):
                samples[at] = samples[at]._replace(hidden=state.copy())
        host = time.perf_counter() - started - reply.waiting_seconds
        self.last_timing = Timing(len(calls), host, reply.recording_seconds)
        return samples

    def accept_drafts(self, chunks: Sequence[Chunk]) -> None:
        """The recurrent layers run again, on inputs that the last step has left."""
        last = zip(chunks, self._last.chunks, first_rows(self._last.chunks), strict=True)
        taken = {
            row + len(old.tokens) - cast(State, old.state).drafts: new
            for new, old, row in last
            if new.tokens
        }
        step = lay_out(Batch(list(taken.values()), ()), list(taken))
        calls = [(self._bind(each), *each.grid_for(step.shape)) for each in self.program.recurrent]
        self.device.call("run", calls, step.integers, [], [])

    def _calls(self, shape: Shape) -> list[Call]:
        dispatches, calls = self._grids(shape)
        for dispatch in dispatches if self._unbound else ():
            self._bind(dispatch)
        return calls

    def _bind(self, dispatch: Dispatch) -> int:
        number, (source, settings, buffers) = self._numbers[id(dispatch)], dispatch.kernel
        if id(dispatch) in self._unbound:
            numbers = [(buffer.number, writes) for buffer, writes in buffers]
            self.device.call("bind", number, source, settings, numbers)
            self._unbound.remove(id(dispatch))
        return number

    def _ranges(self, value: Value, rows: Sequence[int]) -> list[Range]:
        """Rows that lie together are read as one."""
        buffer, start, stride = self.program.views[value]
        ranges: list[Range] = []
        for row in rows:
            offset, size = 4 * (start + row * stride), 4 * value.width
            if ranges and ranges[-1].offset + ranges[-1].size == offset:
                offset, size = ranges[-1].offset, ranges.pop().size + size
            ranges.append(Range(buffer.number, offset, size))
        return ranges


def _grids(
    program: Program, numbers: dict[int, int], shape: Shape
) -> tuple[list[Dispatch], list[Call]]:
    used = [(each, grid) for each in program.dispatches if all(grid := each.grid_for(shape))]
    return [each for each, _ in used], [(numbers[id(each)], *grid) for each, grid in used]


def _is_plain_greedy(request: LogitsRequest) -> bool:
    """Whether the largest logit is all that is wanted."""
    if not (rule := request.sampling) or rule.temperature or request.logprobs is not None:
        return False
    is_penalised = rule.repetition_penalty != 1 or rule.frequency_penalty or rule.presence_penalty
    is_narrowed = request.allowed or request.banned or request.grouped_from or rule.only
    return not (is_penalised or is_narrowed or rule.logit_bias)
