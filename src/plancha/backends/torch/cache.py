"""The KV pool on the device, and its copies in the host's memory."""

import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from plancha.backends.calibration import hadamard_matrix, hadamard_order
from plancha.backends.kv_layout import PAGE_TOKENS, KvLayout
from plancha.backends.torch.device import Device, shared
from plancha.errors import ModelError
from plancha.graph.layer_groups import layer_groups
from plancha.graph.layers import AttentionState
from plancha.graph.nodes import Graph

NO_LIMIT = 2**30

# The codings of keys and of values.
_CODINGS = {
    "INT16": ("dense", "dense"),
    "FP8": ("e4m3", "e4m3"),
    "INT8": ("uint8", "uint8"),
    "K8V4": ("uint8", "uint4"),
    "INT4": ("uint4", "uint4"),
}
_RANGE_BYTES = 16
_ALIGNMENT = 64
# For a model with no attention, whose pages hold only recurrent states.
_STATE_SLOT_BYTES = 1024


class Slots(NamedTuple):
    """Each is [slot, head, ...]. Neighbouring 4-bit codes share a byte, the first being low."""

    keys: torch.Tensor
    values: torch.Tensor
    ranges: torch.Tensor  # the scale and the minimum of the key's codes, then of the value's


@dataclass(eq=False)
class CacheLayer:
    """One layer's attention, and what it keeps for each token, which is a row of `memory`."""

    group: int  # whose page table it uses
    kv_heads: int
    head_dim: int
    scale: float
    window: int
    sinks: torch.Tensor | None
    dtype: torch.dtype  # of dense keys and values
    codings: tuple[str, str]
    hadamard_order: int  # 1 if heads are not rotated
    mean_keys: torch.Tensor | None  # rotated, and taken off before coding
    index_dim: int = 0  # a slot ends with this many floats, for sparse attention
    memory: torch.Tensor = field(init=False)

    @property
    def kv_bytes(self) -> int:
        return sum(_aligned(self.kv_heads * size) for _, size in self._sections())

    @property
    def slot_bytes(self) -> int:
        return self.kv_bytes + _aligned(4 * self.index_dim)

    @property
    def index_keys(self) -> torch.Tensor:
        return self.memory[:, self.kv_bytes : self.kv_bytes + 4 * self.index_dim].view(
            torch.float32
        )

    def split(self, rows: torch.Tensor) -> Slots:
        views, start = [], 0
        for dtype, size in self._sections():
            section = rows[:, start : start + self.kv_heads * size].view(dtype)
            views.append(section.unflatten(1, (self.kv_heads, size // dtype.itemsize)))
            start += _aligned(self.kv_heads * size)
        return Slots(*views)

    def _sections(self) -> list[tuple[torch.dtype, int]]:
        """The type of each of a slot's three parts, and its bytes for one head."""
        if self.codings[0] == "dense":
            return [(self.dtype, self.head_dim * self.dtype.itemsize)] * 2 + [(torch.float32, 0)]
        codes = [(torch.uint8, self.head_dim >> (coding == "uint4")) for coding in self.codings]
        return [*codes, (torch.float32, _RANGE_BYTES)]


class Cache:
    def __init__(self, graph: Graph, layout: KvLayout, device: Device) -> None:
        layout.check(graph)
        self._layout = layout
        self._device = device
        self._groups = layer_groups(graph)
        self.windows = [group.window for group in self._groups]
        group_of = {layer: at for at, group in enumerate(self._groups) for layer in group.layers}
        self.layers = [self._layer(at, group_of[at], each) for at, each in enumerate(graph.states)]
        self._page_layers = max(1, *(len(group.layers) for group in self._groups))
        self._pool = self._host = torch.empty(0)
        # Metal takes commands from one thread at a time. Elsewhere, pages move during steps.
        self.turn = threading.Lock()
        self._moving = self.turn if device.target.type == "mps" else nullcontext()

    @property
    def page_bytes(self) -> int:
        return self._page_layers * PAGE_TOKENS * self._slot_bytes

    def _layer(self, index: int, group: int, state: AttentionState) -> CacheLayer:
        form, dim, mean_keys = self._layout.format, state.head_dim, None
        if form.calibration and (found := self._layout.calibration):
            found.check_heads(state.kv_heads, dim)
            turned = found.mean_keys[index] @ hadamard_matrix(dim).astype(np.float64)
            mean_keys = self._device.put(turned.astype(np.float32))
        return CacheLayer(
            group,
            state.kv_heads,
            dim,
            state.scale,
            min(state.window or NO_LIMIT, NO_LIMIT),
            self._device.put(state.sinks.values()) if state.sinks else None,
            torch.float16 if form.is_float16 else self._device.dtype,
            _CODINGS[form.kernel],
            hadamard_order(dim) if form.is_rotated else 1,
            mean_keys,
            state.index.dim if state.index else 0,
        )

    def allocate(self, pages: int) -> None:
        """A layer's pages lie together, so that attention touches few of the device's own pages."""
        shape = self._page_layers, pages, PAGE_TOKENS, self._slot_bytes
        self._pool = torch.empty(shape, dtype=torch.uint8, device=self._device.target)
        for group in self._groups:
            for layer, memory in zip(group.layers, self._pool, strict=False):
                self.layers[layer].memory = memory.flatten(0, 1)

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        for source, target in copies:
            if source != target:
                self._pool[:, target] = self._pool[:, source]

    def read(self, page: int) -> memoryview:
        with self._moving:
            return memoryview(self._pool[:, page].cpu().numpy().tobytes())

    def write(self, page: int, content: bytes | memoryview) -> None:
        with self._moving:
            target = self._pool[:, page]
            target.copy_(shared(np.frombuffer(content, np.uint8)).view(target.shape))

    def read_floats(self, pages: Sequence[int]) -> torch.Tensor:
        return self._pool[:, list(pages)].flatten().view(torch.float32)

    def write_floats(self, pages: Sequence[int], numbers: torch.Tensor) -> None:
        shape = self._page_layers, len(pages), *self._pool.shape[2:]
        self._pool[:, list(pages)] = numbers.view(torch.uint8).view(shape)

    def allocate_host(self, slots: int) -> None:
        self._host = torch.empty((slots, *self._pool[:, 0].shape), dtype=torch.uint8)
        if self._device.is_cuda:
            # PyTorch's own allocator of pinned memory would round the size up to a power of two.
            runtime = torch.cuda.cudart()
            if error := int(runtime.cudaHostRegister(self._host.data_ptr(), self._host.nbytes, 0)):
                raise ModelError(f"cannot pin kv_host_bytes of memory: CUDA error {error}")
            weakref.finalize(self, _unpin, self._host).atexit = False

    def offload(self, page: int, slot: int) -> None:
        """Like `reload`, it waits its turn among the device's other work, and the host goes on."""
        with self._moving:
            self._host[slot].copy_(self._pool[:, page], non_blocking=self._pool.is_cuda)

    def reload(self, slot: int, page: int) -> None:
        with self._moving:
            self._pool[:, page].copy_(self._host[slot], non_blocking=self._pool.is_cuda)

    @property
    def _slot_bytes(self) -> int:
        return max((layer.slot_bytes for layer in self.layers), default=_STATE_SLOT_BYTES)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _unpin(memory: torch.Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
