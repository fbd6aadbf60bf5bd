"""The dispatches of embeddings, norms, and the other ops on one row."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plancha.backends.wgpu.packing import BLOCK_COLUMNS
from plancha.backends.wgpu.program import THREADS, Program, across
from plancha.backends.wgpu.shader import View
from plancha.graph import nodes
from plancha.graph.nodes import Value
from plancha.weights.tensor import Tensor

WIDE_THREADS = 256


class _Lookup(IntEnum):
    BY_TOKEN, BY_POSITION, BY_SEGMENT, BY_LIST = range(4)


_CONSTANTS = "".join(f"const {each.name} = {each.value}u;\n" for each in _Lookup)


def map_row(program: Program, name: str, node: nodes.Node, **settings: Any) -> None:
    """By the function of that name in shaders/rowwise.wgsl."""
    [out] = node.outputs
    settings |= zip("xy", node.inputs, strict=False)
    _map(program, name, out=out, width=out.width, **settings)


def gather(program: Program, x: Value, order: NDArray[Any], out: Value | View) -> None:
    """A column of -1 is zeros."""
    _map(program, "gather", x=x, order=program.constant(order), out=out, width=len(order))


def multiply(program: Program, node: nodes.Multiply) -> None:
    name = "multiply_by_sigmoid" if node.is_sigmoid else "multiply"
    map_row(program, name, node, size=node.x.width // node.gate.width)


def join(program: Program, node: nodes.Join) -> None:
    map_row(
        program, "join", node, size=node.out.width // node.heads, part=node.x.width // node.heads
    )


def rotate(program: Program, node: nodes.Rotate) -> None:
    map_row(program, "rotate", node, size=node.head_dim, part=node.angles.width // 2)


def rope_angles(program: Program, node: nodes.RopeAngles) -> None:
    """The host writes its rows, with no padding."""
    program.angles[node.rope] = buffer = program.views[node.out].buffer
    program.views[node.out] = View(buffer, 0, node.out.width)


def select(program: Program, node: nodes.Select) -> None:
    program.is_selected = True
    for x, out in zip(node.xs, node.out, strict=True):
        _map(program, "keep_wanted", x=x, out=out, width=out.width)


def normalise(program: Program, node: nodes.Normalise) -> None:
    norm = node.norm
    program.dispatch(
        "reduce norm",
        lambda shape: (node.x.width // norm.run, shape.rows, 1),
        THREADS=WIDE_THREADS if norm.run > 2 * WIDE_THREADS else THREADS,
        RUN=norm.run,
        HAS_BIASES=bool(norm.bias),
        x=node.x,
        out=node.out,
        weights=program.constant(norm.weight.values()),
        biases=program.constant(norm.bias.values()) if norm.bias else program.nothing.buffer,
        weight_count=norm.weight.columns,
        epsilon=float(norm.epsilon),
    )


def embed(program: Program, node: nodes.Embed) -> None:
    by = _Lookup.BY_POSITION if node.by_position else _Lookup.BY_TOKEN
    _look_up(program, node.table, by, node.out, scale=node.scale)


def embed_segments(program: Program, node: nodes.EmbedSegments) -> None:
    _look_up(program, node.table, _Lookup.BY_SEGMENT, node.out)


def embed_ngrams(program: Program, node: nodes.EmbedNgrams) -> None:
    multipliers, heads, separator = node.hashing
    listed = program.scratch("n-grams", len(heads))
    program.dispatch(
        "ngrams",
        across(len(heads)),
        history=node.history,
        multipliers=program.constant(np.array(multipliers, "<u8").view("<u4")),
        heads=program.constant(np.array(heads)),
        head_count=len(heads),
        separator=separator,
        out=listed,
    )
    _look_up(program, node.table, _Lookup.BY_LIST, node.out, listed)


def _look_up(
    program: Program,
    table: Tensor,
    by: _Lookup,
    out: Value,
    listed: View | None = None,
    scale: float = 1,
) -> None:
    matrix, width = program.matrix((table,)), -(-table.columns // (BLOCK_COLUMNS * THREADS))
    for slab in matrix.slabs:
        program.dispatch(
            "weights embed",
            lambda shape: (width, shape.rows, out.width // table.columns),
            _CONSTANTS + matrix.decoder,
            by=by,
            listed=listed,
            out=out,
            rows=table.rows,
            columns=table.columns,
            scale=float(scale),
            **matrix.arguments(slab),
        )


def _map(program: Program, name: str, *, number: float = 0, **given: Any) -> None:
    unused = {"x": None, "y": None, "order": program.nothing.buffer, "size": 0, "part": 0}
    compute = f"fn compute(row: u32, column: u32) -> f32 {{ return {name}(row, column); }}"
    program.dispatch(
        "rowwise", across(given["width"]), compute, number=float(number), **unused | given
    )
