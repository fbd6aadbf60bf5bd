"""Repacking matrices into the panels that csrc/kernels/formats.h describes."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plancha._native import PANEL, interleave, place_memory, set_grids
from plancha.backends.cpu.memory import reserve, reserve_on_disk
from plancha.progress import progress
from plancha.weights.formats import BF16, GRIDS, Blocks
from plancha.weights.grid_formats import grid_words
from plancha.weights.tensor import Tensor

Panels = NDArray[np.uint8]  # [panel, byte]

# Small enough to be transposed within the cache, and large enough that Python's share is small.
_WEIGHTS_PER_PIECE = 1 << 20
# A thread's turn: several huge pages, as two threads that fault on one both clear it.
_RUN_BYTES = 16 << 20
_LEAST_NODE_BYTES = 4 << 20


def padded(width: int) -> int:
    return width + -width % PANEL


def packed_bytes(tensor: Tensor) -> int:
    return padded(tensor.rows) * tensor.format.row_bytes(padded(tensor.columns))


def pack_matrices(
    tensors: Sequence[Tensor], threads: int, nodes: Sequence[int] = (), folder: Path | None = None
) -> dict[Tensor, Panels]:
    """Pack them end to end in the order given, so that a step reads memory front to back.

    `nodes` are the NUMA nodes of the threads that will read them. With a folder, they go in a file.
    """
    if not tensors:
        return {}
    if any(tensor.format in GRIDS.values() for tensor in tensors):
        _load_grids()
    size = sum(map(packed_bytes, tensors))
    arena = (
        reserve_on_disk(size, folder, "name another offload_dir")
        if folder
        else reserve(size, huge_pages=True)
    )
    ends = np.cumsum([packed_bytes(tensor) for tensor in tensors])
    packed = {
        tensor: part.reshape(padded(tensor.rows) // PANEL, -1)
        for tensor, part in zip(tensors, np.split(arena, ends[:-1]), strict=True)
    }
    if len(nodes) > 1:
        place_memory(arena, nodes)
        for panels in packed.values():
            for node, share in zip(nodes, node_shares(panels, len(nodes)), strict=False):
                place_memory(share.reshape(-1), [node])

    runs = [(tensor, *run) for tensor, out in packed.items() for run in _runs(tensor, out)]
    with progress("Loading weights", len(arena)) as advance, ThreadPoolExecutor(threads) as pool:
        for done in pool.map(lambda run: _pack(*run), runs):
            advance(done)
    return packed


def node_shares(panels: Panels, nodes: int) -> list[Panels]:
    """The panels that each node's threads start on, as csrc/runtime/matmul.cpp cuts them.

    There are none if they are too small to be placed apart, which would break up huge pages.
    """
    if panels.nbytes < nodes * _LEAST_NODE_BYTES:
        return []
    return np.split(panels, [len(panels) * node // nodes for node in range(1, nodes)])


@cache
def _load_grids() -> None:
    set_grids(grid_words())


def _runs(tensor: Tensor, out: Panels) -> Iterator[tuple[int, Panels]]:
    """Each is its first row, and where it goes."""
    step = len(out) if tensor.reads_whole else max(1, _RUN_BYTES // out.shape[1])
    return ((first * PANEL, out[first : first + step]) for first in range(0, len(out), step))


def _pack(tensor: Tensor, first_row: int, out: Panels) -> int:
    step = (
        len(out) if tensor.reads_whole else max(1, _WEIGHTS_PER_PIECE // (PANEL * tensor.columns))
    )
    width = tensor.format.row_blocks(padded(tensor.columns))
    for first in range(0, len(out), step):
        piece, start = out[first : first + step], first_row + first * PANEL
        blocks = tensor.read(start, min(start + len(piece) * PANEL, tensor.rows))
        if blocks.shape != (padded(len(blocks)), width):
            whole = np.zeros((padded(len(blocks)), width), blocks.dtype)
            whole[: len(blocks), : blocks.shape[1]] = blocks
            blocks = whole
        _interleave(np.ascontiguousarray(blocks), piece, is_paired=tensor.format is BF16)
    return out.size


def _interleave(blocks: Blocks, out: Panels, *, is_paired: bool) -> None:
    """Give every element of a block a last axis: the rows of its panel."""
    if names := blocks.dtype.names:
        for name in {"fifth", "signs"}.intersection(names):
            blocks = blocks.copy()
            blocks[name] = _by_step(blocks[name])
        fields = [(blocks.dtype[n].base.itemsize, math.prod(blocks.dtype[n].shape)) for n in names]
    else:
        size = 4 if is_paired else blocks.itemsize
        fields = [(size, blocks[0].nbytes // size)]
    block_bytes = sum(size * count for size, count in fields)
    interleave(blocks.view(np.uint8).reshape(len(blocks), -1, block_bytes), fields, out)


def _by_step(words: Blocks) -> Blocks:
    """Move bit 4 * step + i of each word to bit `step` of its byte i."""
    return np.asarray(
        _by_step_table().take(words & 0xFFFF) | _by_step_table().take(words >> 16) << 4
    )


@cache
def _by_step_table() -> Blocks:
    bits = np.arange(16, dtype=np.uint32)
    halves = np.arange(1 << 16, dtype=np.uint32)[:, None]
    return np.asarray(((halves >> bits & 1) << bits % 4 * 8 + bits // 4).sum(1), np.uint32)
