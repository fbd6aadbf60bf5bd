"""Weights on the device. Quantised ones stay so for Triton, and are decoded for plain ops."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch

from plancha.backends.torch.device import Device, shared
from plancha.progress import progress
from plancha.weights.formats import BF16, LEVELS, MXFP4, Blocks, Groups
from plancha.weights.tensor import Tensor

Stack = tuple[Tensor, ...]  # matrices of one format and width, one below the other

STEP_COLUMNS = 128

_WEIGHTS_PER_PIECE = 1 << 22


@dataclass(eq=False)
class Matrix:
    """`parts` has the "codes", which are just [row, column] of weights if the coding is "dense".

    Otherwise they are [step, row, word], so that a kernel's tile lies together. Two or four runs of
    columns share their words: each half of a word has a code of each run, from its top bits down.
    The "scales", and any "zeros" and "offsets", are [word, row, group], with one or two groups to a
    word, as a GPU fetches nothing smaller ahead of its use.
    """

    rows: int
    columns: int
    dtype: torch.dtype  # in which it is multiplied
    coding: str = "dense"
    group: int = STEP_COLUMNS
    parts: dict[str, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def holding(cls, weights: torch.Tensor) -> "Matrix":
        return cls(len(weights), weights.shape[1], weights.dtype, parts={"codes": weights})

    @classmethod
    def planned(cls, stack: Stack, device: Device) -> "Matrix":
        """Its parts have their shapes, but no memory."""
        rows, first = sum(tensor.rows for tensor in stack), stack[0]
        if not (device.uses_triton and first.format.is_quantised):
            return cls.holding(torch.empty(rows, first.columns, dtype=device.dtype, device="meta"))
        sample = cast(Groups, first.format.unpack(np.zeros((1, 1), first.format.block)))
        group = sample.codes.size // sample.scales.size
        matrix = cls(rows, first.columns, device.dtype, sample.coding, group)
        steps = -(-first.columns // STEP_COLUMNS)
        words = STEP_COLUMNS * matrix.bits // 32
        matrix.parts["codes"] = torch.empty(steps, rows, words, dtype=torch.int32, device="meta")
        for name, values in _per_group(sample):
            dtype = (
                torch.float16 if values.itemsize <= 2 and group < STEP_COLUMNS else torch.float32
            )
            if first.format is MXFP4:  # its scales are powers of two
                dtype = torch.bfloat16
            paired = 4 // dtype.itemsize
            shape = steps * STEP_COLUMNS // group // paired, rows, paired
            matrix.parts[name] = torch.empty(shape, dtype=dtype, device="meta")
        return matrix

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def bits(self) -> int:
        if self.coding == "dense":
            return 8 * self.dtype.itemsize
        return 4 if len(LEVELS[self.coding]) == 16 else 8

    @property
    def run(self) -> int:
        """How many columns are decoded together."""
        return min(self.group, 32)


def load_matrices(matrices: Mapping[Stack, Matrix], device: torch.device, threads: int) -> None:
    pieces: list[tuple[Matrix, int, Tensor, int, int]] = []
    for stack, matrix in matrices.items():
        matrix.parts = {
            name: torch.empty_like(part, device=device) for name, part in matrix.parts.items()
        }
        above = 0
        for tensor in stack:
            rows = tensor.rows
            step = rows if tensor.reads_whole else max(1, _WEIGHTS_PER_PIECE // tensor.columns)
            pieces += [
                (matrix, above, tensor, start, min(start + step, rows))
                for start in range(0, rows, step)
            ]
            above += rows
    turn = threading.Lock()  # Metal takes commands from one thread at a time

    def load(matrix: Matrix, above: int, tensor: Tensor, start: int, stop: int) -> None:
        rows = slice(above + start, above + stop)
        for name, values in _read(matrix, tensor, start, stop):
            with turn:
                matrix.parts[name][..., rows, :].copy_(values)

    with progress("Loading weights", len(pieces)) as advance, ThreadPoolExecutor(threads) as pool:
        for _ in pool.map(lambda piece: load(*piece), pieces):
            advance(1)


def _read(
    matrix: Matrix, tensor: Tensor, start: int, stop: int
) -> Iterator[tuple[str, torch.Tensor]]:
    if tensor.format is BF16:
        yield "codes", shared(tensor.read(start, stop).view(np.int16)).view(torch.bfloat16)
    elif matrix.coding == "dense":
        yield "codes", shared(tensor.decode(start, stop))
    else:
        groups = cast(Groups, tensor.format.unpack(tensor.read(start, stop)))
        steps = len(matrix.parts["codes"])
        codes = _cut(groups.codes.view(np.uint8), steps, STEP_COLUMNS)
        runs = codes.reshape(steps, stop - start, -1, 16 // matrix.bits, matrix.run)
        halves: Blocks = np.zeros(runs[..., 0, :].shape, "<u2")
        for run in np.moveaxis(runs, -2, 0):
            halves = halves << matrix.bits | run
        yield "codes", shared(halves.reshape(steps, stop - start, -1).view("<i4"))
        for name, values in _per_group(groups):
            count, _, size = matrix.parts[name].shape
            yield name, shared(_cut(values, count, size))


def _cut(blocks: Blocks, count: int, size: int) -> Blocks:
    """Each row in so many pieces, padded with zeros, as [piece, row, element]."""
    rows = blocks.reshape(len(blocks), -1)
    rows = np.pad(rows, [(0, 0), (0, count * size - rows.shape[1])])
    return rows.reshape(len(rows), count, size).swapaxes(0, 1)


def _per_group(groups: Groups) -> list[tuple[str, Blocks]]:
    parts = {"scales": groups.scales, "zeros": groups.zeros, "offsets": groups.offsets}
    return [(name, values) for name, values in parts.items() if values is not None]
