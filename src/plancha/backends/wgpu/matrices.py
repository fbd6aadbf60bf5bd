"""Matrices on the device, each cut by rows into slabs that fit a binding."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from plancha.backends.wgpu.device import Buffer, Device
from plancha.backends.wgpu.messages import Write
from plancha.backends.wgpu.packing import packing_of
from plancha.backends.wgpu.shader import Argument
from plancha.progress import progress
from plancha.weights.formats import Blocks
from plancha.weights.tensor import Tensor

PANEL = 16  # rows that are interleaved
TILE = 64  # each tensor and each slab has a whole number of these

# The bytes of a row that lie together, in its codes and in its extras.
_ELEMENT_BYTES = 16, 4
_WEIGHTS_PER_PIECE = 1 << 22

Stack = tuple[Tensor, ...]  # matrices of one format and width, one below the other


def padded(size: int) -> int:
    return size + -size % TILE


class Slab(NamedTuple):
    start: int
    rows: int
    buffers: tuple[Buffer, ...]  # its codes and its extras


class Matrix:
    def __init__(self, stack: Stack, slab_bytes: int) -> None:
        self.stack, form, self.columns = stack, stack[0].format, stack[0].columns
        self._packing = packing_of(form)
        self.decoder = (
            f"fn decode(row: Row, block: u32) -> Block {{ return {self._packing.decoder}; }}"
        )
        *self.starts, self.rows = accumulate((padded(each.rows) for each in stack), initial=0)
        sample = self._packed(np.zeros((1, form.row_blocks(self.columns)), form.block))
        self._row_bytes = [each.nbytes // TILE for each in sample]
        most = max(TILE, slab_bytes // max(self._row_bytes) // TILE * TILE)
        self.slabs = []
        for start in range(0, self.rows, most):
            rows = min(most, self.rows - start)
            buffers = tuple(Buffer(rows * size) for size in self._row_bytes)
            self.slabs.append(Slab(start, rows, buffers))

    @property
    def nbytes(self) -> int:
        return self.rows * sum(self._row_bytes)

    def arguments(self, slab: Slab) -> dict[str, Argument]:
        """Those of shaders/weights.wgsl."""
        (codes, extras), (code_bytes, extra_bytes) = slab.buffers, self._row_bytes
        return {
            "codes": codes,
            "extras": extras,
            "row_codes": code_bytes // _ELEMENT_BYTES[0],
            "row_extras": extra_bytes // _ELEMENT_BYTES[1],
            "slab_start": slab.start,
            "slab_rows": slab.rows,
        }

    def pieces(self) -> Iterator[tuple[Tensor, range, int]]:
        """Some rows of a tensor, and where in the stack they start."""
        for tensor, above in zip(self.stack, self.starts, strict=True):
            step = padded(-(-_WEIGHTS_PER_PIECE // self.columns))
            step = tensor.rows if tensor.reads_whole else step
            for start in range(0, tensor.rows, step):
                yield tensor, range(start, min(start + step, tensor.rows)), above + start

    def writes(self, tensor: Tensor, rows: range, first: int) -> Iterator[Write]:
        for at, panels in enumerate(self._packed(tensor.read(rows.start, rows.stop))):
            for start, count, buffers in self.slabs:
                own = panels[
                    max(0, start - first) // PANEL : max(0, start + count - first) // PANEL
                ]
                if own.size:
                    offset = max(0, first - start) * self._row_bytes[at]
                    yield buffers[at].number, offset, own.tobytes()

    def _packed(self, blocks: Blocks) -> Iterator[Blocks]:
        """Codes and then extras, as [panel, element, row of the panel], padded with zeros."""
        for part, size in zip(self._packing.pack(blocks), _ELEMENT_BYTES, strict=True):
            rows = np.ascontiguousarray(part).view(np.uint8)
            rows = rows.reshape(len(blocks), rows.size // len(blocks))
            rows = np.pad(rows, [(0, -len(rows) % TILE), (0, -rows.shape[1] % size)])
            shape = len(rows) // PANEL, PANEL, rows.shape[1] // size
            yield np.frombuffer(rows, f"V{size}").reshape(shape).swapaxes(1, 2)


def load_matrices(matrices: Iterable[Matrix], device: Device, threads: int) -> None:
    def load(matrix: Matrix, piece: tuple[Tensor, range, int]) -> None:
        device.call("write", list(matrix.writes(*piece)))

    pieces = [(matrix, piece) for matrix in matrices for piece in matrix.pieces()]
    with progress("Loading weights", len(pieces)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda each: load(*each), pieces):
            advance(1)
