"""A graph as buffers and dispatches. Building it reads no matrix, and needs no device.

A value has a row of floats for each token, padded with zeros that products may read.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plancha.backends.wgpu import shader
from plancha.backends.wgpu.device import Buffer
from plancha.backends.wgpu.matrices import Matrix, Stack, padded
from plancha.backends.wgpu.messages import Adapter
from plancha.backends.wgpu.pool import Pool
from plancha.backends.wgpu.shader import Argument, Kernel, View
from plancha.backends.wgpu.step import Shape
from plancha.graph.layers import Rope
from plancha.graph.nodes import Graph, Node, Value
from plancha.graph.passes import FusedProject, last_uses

Grid = tuple[int, int, int]  # with a 0, the dispatch is left out
THREADS = 64  # in a workgroup, unless a kernel says otherwise


@dataclass(frozen=True)
class Settings:
    adapter: Adapter
    rows: int  # the most that a step has
    context: int
    pages: int
    slab_bytes: int  # into which weights and the pool are cut
    is_half: bool = False  # whether products are in f16
    has_drafts: bool = False


class Dispatch(NamedTuple):
    kernel: Kernel
    grid: Callable[[Shape], Grid]
    is_selected: bool  # whether it has only the wanted rows

    def grid_for(self, shape: Shape) -> Grid:
        return self.grid(shape.selected() if self.is_selected else shape)


def across(width: int, threads: int = THREADS) -> Callable[[Shape], Grid]:
    """A thread for each of so many numbers of each row."""
    return lambda shape: (-(-width // threads), shape.rows, 1)


class Program:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.graph, self.settings = graph, settings
        self.pool = Pool(graph, settings.pages, settings.slab_bytes)
        self.matrices: dict[Stack, Matrix] = {}
        self.dispatches: list[Dispatch] = []
        self.recurrent: list[Dispatch] = []  # those among them that change a state
        self.angles: dict[Rope, Buffer] = {}  # which the host writes
        self.views: dict[Value, View] = {}
        self.is_selected = False
        self.working: list[Buffer] = []  # these grow with the rows
        self.constants: list[Buffer] = []
        self.nothing = View(self.constant(np.zeros(4, np.float32)), 0, 0)  # for an unused binding
        self._scratch: dict[tuple[str, int], Buffer] = {}

    @property
    def buffers(self) -> list[Buffer]:
        slabs = (slab for matrix in self.matrices.values() for slab in matrix.slabs)
        weights = [buffer for slab in slabs for buffer in slab.buffers]
        return [*weights, *self.constants, *self.working, *self.pool.buffers]

    def placed_nodes(self, apart: Collection[Value]) -> Iterator[Node]:
        """Each node, once its outputs have views. Those `apart` have buffers of their own."""
        spare: dict[tuple[int, ...], list[Buffer]] = defaultdict(list)
        in_use: dict[Buffer, tuple[tuple[int, ...], set[Value]]] = {}
        for node, dying in zip(self.graph.nodes, last_uses(self.graph, apart), strict=True):
            for values in _neighbours(node):
                # Like widths leave the same padding unwritten.
                widths = tuple(each.width for each in values)
                stride, start = sum(map(padded, widths)), 0
                is_fresh = not spare[widths] or any(each in apart for each in values)
                buffer = self.per_row(stride) if is_fresh else spare[widths].pop()
                in_use[buffer] = widths, set(values)
                for value in values:
                    self.views[value] = View(buffer, start, stride)
                    start += padded(value.width)
            yield node
            for value in dying:
                widths, alive = in_use[buffer := self.views[value].buffer]
                alive.remove(value)
                if not alive:
                    spare[widths].append(buffer)

    def dispatch(
        self,
        files: str,
        grid: Callable[[Shape], Grid],
        definitions: str = "",
        **given: Argument | Value | None,
    ) -> Dispatch:
        if "reduce" in files.split():
            has_subgroups = self.settings.adapter.has_subgroups
            definitions += shader.WITH_SUBGROUPS if has_subgroups else shader.WITHOUT_SUBGROUPS
        arguments = {
            name: self.nothing if x is None else self.views[x] if isinstance(x, Value) else x
            for name, x in {"THREADS": THREADS, "is_selected": self.is_selected, **given}.items()
        }
        dispatch = Dispatch(shader.assemble(files, definitions, arguments), grid, self.is_selected)
        self.dispatches.append(dispatch)
        return dispatch

    def matrix(self, stack: Stack) -> Matrix:
        if stack not in self.matrices:
            self.matrices[stack] = Matrix(stack, self.settings.slab_bytes)
        return self.matrices[stack]

    def constant(self, array: NDArray[Any]) -> Buffer:
        content = array.astype(np.float32 if array.dtype.kind == "f" else np.uint32).tobytes()
        self.constants.append(Buffer(len(content), content))
        return self.constants[-1]

    def per_row(self, words: int) -> Buffer:
        self.working.append(Buffer(4 * words * self.settings.rows))
        return self.working[-1]

    def scratch(self, name: str, width: int, copies: int = 1) -> View:
        """So many rows for each token, which every layer may use in its turn."""
        key = f"{name} of {width}", copies
        if key not in self._scratch:
            self._scratch[key] = self.per_row(padded(width) * copies)
        return View(self._scratch[key], 0, padded(width))


def _neighbours(node: Node) -> list[list[Value]]:
    """Its outputs, by buffer. Those of a fused product lie side by side."""
    return [node.outputs] if isinstance(node, FusedProject) else [[x] for x in node.outputs]
