"""A named tensor that stays in its file until its rows are asked for."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from plancha.errors import ModelError, brief
from plancha.weights.formats import F32, Blocks, Floats, Format

_PIECE_VALUES = 1 << 16  # larger pieces cost page faults, as the allocator maps each afresh


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    format: Format
    read: Callable[[int, int], Blocks]  # rows [start, stop), taking all but the last axis as rows
    reads_whole: bool = False  # whether reading any rows costs as much as reading all
    # If set, column i of this matrix multiplies input column_order[i].
    column_order: NDArray[np.int32] | None = None

    @classmethod
    def holding(cls, name: str, values: Floats) -> "Tensor":
        rows = values.reshape(-1, values.shape[-1])
        return cls(name, values.shape, F32, lambda start, stop: rows[start:stop])

    @classmethod
    def joining(cls, parts: Sequence["Tensor"]) -> "Tensor":
        """Matrices of one format and width, one below another."""
        starts = [*accumulate((part.rows for part in parts), initial=0)]

        def read(start: int, stop: int) -> Blocks:
            wanted = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
            return np.concatenate(
                [
                    parts[at].read(
                        max(0, start - starts[at]), min(stop, starts[at + 1]) - starts[at]
                    )
                    for at in wanted
                ]
            )

        return replace(parts[0], shape=(starts[-1], parts[0].columns), read=read)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return self.rows * self.format.row_bytes(self.columns)

    def decode(self, start: int, stop: int) -> Floats:
        return self.format.decode(self.read(start, stop))[:, : self.columns]

    def values(self) -> Floats:
        return np.ascontiguousarray(self.decode(0, self.rows)).reshape(self.shape)

    def equals(self, other: "Tensor") -> bool:
        """Whether the values are the same. It reads in pieces, and stops at a difference."""
        is_reordered = self.column_order is not None or other.column_order is not None
        if is_reordered or self.shape != other.shape:
            return False
        is_whole = self.reads_whole or other.reads_whole
        step = self.rows if is_whole else max(1, _PIECE_VALUES // self.columns)

        def piece(tensor: Tensor, start: int) -> bytes:
            read = tensor.read if self.format is other.format else tensor.decode
            return read(start, min(start + step, self.rows)).tobytes()

        return all(piece(self, row) == piece(other, row) for row in range(0, self.rows, step))

    def item(self, index: int) -> "Tensor":
        """One of a stack of matrices or vectors."""
        rows = self.rows // self.shape[0]
        return replace(
            self,
            shape=self.shape[1:],
            read=lambda start, stop: self.read(index * rows + start, index * rows + stop),
        )

    def take(self, outputs: NDArray[np.intp]) -> "Tensor":
        """Some rows of a matrix, or some elements of a vector."""
        if len(self.shape) == 1:
            return Tensor.holding(self.name, self.values()[outputs])

        def read(start: int, stop: int) -> Blocks:
            wanted = outputs[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        return replace(self, shape=(len(outputs), self.columns), read=read)

    def decoded(self) -> "Tensor":
        return replace(self, format=F32, read=self.decode)

    def flattened(self, *axes: int) -> "Tensor":
        """A convolution's kernels as the rows of a matrix, with their axes in this order."""
        each = self.rows // self.shape[0]

        def read(start: int, stop: int) -> Blocks:
            kernels = self.decode(start * each, stop * each).reshape(-1, *self.shape[1:])
            return kernels.transpose(0, *axes).reshape(stop - start, -1)

        return replace(self, shape=(self.shape[0], each * self.columns), format=F32, read=read)

    def transposed(self) -> "Tensor":
        if len(self.shape) != 2 or self.format.is_quantised:
            raise ModelError(f"{brief(self.name)} should be a matrix that is not quantised")
        return replace(
            self,
            shape=self.shape[::-1],
            read=lambda start, stop: np.ascontiguousarray(self.read(0, self.rows).T[start:stop]),
            reads_whole=True,
        )


def stored_tensor(
    name: str, shape: tuple[int, ...], format: Format, path: Path, offset: int
) -> Tensor:
    """A tensor at `offset` in a file, checked to lie within it.

    It is read rather than mapped: mapped pages would count as resident beside their packed copy,
    and a file that shrinks would kill the process.
    """

    def read(start: int, stop: int) -> Blocks:
        blocks = np.empty((stop - start, format.row_blocks(tensor.columns)), format.block)
        with path.open("rb") as file:
            file.seek(offset + start * format.row_bytes(tensor.columns))
            if file.readinto(blocks.view(np.uint8).data) != blocks.nbytes:
                raise ModelError(f"{path} was cut short while it was being read")
        return blocks

    tensor = Tensor(name, shape, format, read)
    if tensor.columns % format.block_columns:
        raise ModelError(
            f"{path} is damaged: {brief(name)} has {tensor.columns} columns, "
            f"which is not a whole number of {format.name} blocks"
        )
    size, end = path.stat().st_size, offset + tensor.nbytes
    if end > size:
        raise ModelError(
            f"{path} is cut off: it has {size:,} bytes, but {brief(name)} ends at byte {end:,}"
        )
    return tensor
