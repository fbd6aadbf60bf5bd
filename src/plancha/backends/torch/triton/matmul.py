"""One kernel for the products of every weight format, for dense layers and for experts.

Weights are the left operand, in tiles of at least 64 rows. So one token goes through the same
matrix instruction as a thousand, and decoded weights go to it straight from registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from plancha.backends.torch import plain
from plancha.backends.torch.kernels import Finish
from plancha.backends.torch.matrices import STEP_COLUMNS, Matrix
from plancha.backends.torch.triton.common import as_halves, launch, levels
from plancha.graph.layers import SILU

# About two for each multiprocessor of a large GPU. It is fixed, as it decides the order of sums.
_WANTED_PROGRAMS = 256
_LEAST_PART_COLUMNS = 256
_EMBEDDED_ROWS = 16
_STEP = tl.constexpr(STEP_COLUMNS)


class _Tile(NamedTuple):
    tokens: int
    outputs: int
    warps: int
    stages: int


# Each fits the 99 KiB of shared memory that the smallest Ampere and Ada cards give a program.
_TILES = (_Tile(16, 64, 4, 4), _Tile(64, 64, 4, 3), _Tile(128, 128, 8, 3))


class Routing(NamedTuple):
    """A pair is a token and one of its chosen experts. The result has a row for each."""

    pairs: int
    members: torch.Tensor  # [expert, token]: each expert's pairs, in any order
    counts: torch.Tensor


def multiply(
    x: torch.Tensor, matrix: Matrix, finish: Finish, routing: Routing | None = None
) -> torch.Tensor:
    experts = len(routing.counts) if routing else 1
    rows, outputs = routing.pairs if routing else len(x), matrix.rows // experts
    out = x.new_empty((rows, outputs), dtype=torch.float32 if finish.is_precise else x.dtype)
    tile = next((each for each in _TILES if rows <= each.tokens * experts), _TILES[-1])
    part_columns = _part_columns(matrix) if not routing else matrix.columns
    parts = triton.cdiv(matrix.columns, part_columns)
    step = STEP_COLUMNS // 2 if tile is _TILES[-1] and matrix.coding == "dense" else STEP_COLUMNS
    is_spread = parts > 1 and tile is not _TILES[-1]
    partials = x.new_empty((parts, rows, outputs), dtype=torch.float32) if is_spread else None
    operand = None if finish.operand is None else finish.operand.contiguous()
    ending = finish.bias, finish.update, operand, out, *map(float, (finish.activation or SILU)[:4])
    grid = triton.cdiv(rows, tile.tokens * experts), triton.cdiv(outputs, tile.outputs)
    launch(
        _multiply,
        (*grid, parts if is_spread else experts),
        *(x, x.stride(0), *_weights(matrix), *ending, partials),
        *((routing.members, routing.counts) if routing else (None, None)),
        *(routing.members.shape[1] if routing else rows, rows // max(1, len(x))),
        *(outputs, matrix.columns, part_columns),
        CODING=matrix.coding,
        GROUP=matrix.group,
        RUN=step if matrix.coding == "dense" else matrix.run,
        IS_ACTIVATED=finish.activation is not None,
        IS_IN_PARTS=parts > 1 and not is_spread,
        IS_RAGGED=matrix.columns % step > 0,
        TOKENS=tile.tokens,
        OUTPUTS=tile.outputs,
        STEP=step,
        num_warps=tile.warps,
        STAGES=tile.stages - (tile is _TILES[-1] and matrix.bits == 8),
    )
    if is_spread:
        launch(
            _add_parts,
            (triton.cdiv(rows, 16), triton.cdiv(outputs, 64)),
            *(partials, parts, *ending, rows, outputs),
            IS_ACTIVATED=finish.activation is not None,
        )
    return out


def embed(ids: torch.Tensor, table: Matrix, scale: float) -> torch.Tensor:
    if table.coding == "dense":
        return plain.embed(ids, table, scale)
    out = ids.new_empty((len(ids), table.columns), dtype=table.dtype)
    launch(
        _embed,
        (triton.cdiv(len(ids), _EMBEDDED_ROWS), triton.cdiv(table.columns, STEP_COLUMNS)),
        *(ids, len(ids), *_weights(table), table.columns, float(scale), out),
        CODING=table.coding,
        GROUP=table.group,
        RUN=table.run,
        ROWS=_EMBEDDED_ROWS,
    )
    return out


def _part_columns(matrix: Matrix) -> int:
    """A matrix with few rows is also cut across, so that one token keeps the whole GPU reading."""
    parts = max(1, _WANTED_PROGRAMS // triton.cdiv(matrix.rows, _TILES[0].outputs))
    steps = triton.cdiv(max(matrix.columns // parts, _LEAST_PART_COLUMNS), STEP_COLUMNS)
    return int(steps * STEP_COLUMNS)


def _weights(matrix: Matrix) -> tuple[object, ...]:
    return *map(matrix.parts.get, ("codes", "scales", "zeros", "offsets")), matrix.rows


@triton.jit(do_not_specialize=["count", "pairs_per_input"])
def _multiply(
    x: tl.tensor,
    x_stride: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    all_rows: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    partials: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    pairs_per_input: tl.tensor,
    outputs: tl.tensor,
    columns: tl.tensor,
    part_columns: tl.tensor,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    IS_ACTIVATED: tl.constexpr,
    IS_IN_PARTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
    TOKENS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The grid is tiles of tokens, tiles of outputs, and either parts or experts."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    own = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    matrix_rows, is_output, layer = own, own < outputs, tl.program_id(2)
    if members is not None:
        matrix_rows += layer * outputs
        members += layer * count
        count = tl.load(counts + layer)
    for first in range(tl.program_id(0) * TOKENS, count, tl.num_programs(0) * TOKENS):
        rows = (first + tl.arange(0, TOKENS)).to(tl.int64)
        is_row = rows < count
        sources = rows
        if members is not None:
            rows = tl.load(members + rows, is_row, 0).to(tl.int64)
            sources = rows // pairs_per_input
        inputs = x + sources[None, :] * x_stride

        total = tl.zeros((OUTPUTS, TOKENS), tl.float32)
        begin = layer * part_columns if partials is not None else 0
        for part in range(tl.cdiv(columns, part_columns) if IS_IN_PARTS else 1):
            start = begin + part * part_columns
            sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
            stop = tl.cdiv(tl.minimum(start + part_columns, columns), STEP)
            for step in tl.range(start // STEP, stop, num_stages=STAGES):
                for run in tl.static_range(STEP // RUN):
                    dims = step * STEP + run * RUN + tl.arange(0, RUN)
                    is_dim = dims < columns if IS_RAGGED else tl.full((RUN,), True, tl.int1)
                    if CODING == "dense":
                        starts = codes + matrix_rows.to(tl.int64)[:, None] * columns
                        is_weight = is_output[:, None] & is_dim[None, :]
                        weights = tl.load(starts + dims[None, :], is_weight, 0.0)
                    else:
                        matrix = codes, scales, zeros, offsets, all_rows
                        weights = _decode(
                            matrix, matrix_rows, is_output, step, run, CODING, GROUP, RUN, DTYPE
                        )
                    is_input = is_row[None, :] & is_dim[:, None]
                    taken = tl.load(inputs + dims[:, None], is_input, 0.0)
                    sums = tl.dot(weights.to(DTYPE), taken, sums, input_precision="ieee")
            total = total + sums if IS_IN_PARTS else sums

        places = rows[None, :] * outputs + own[:, None]
        is_there = is_row[None, :] & is_output[:, None]
        if partials is not None:
            tl.store(partials + layer * count * outputs + places, total, is_there)
        else:
            total = _with_addends(
                total, update, places, is_there, bias, matrix_rows[:, None], is_output[:, None]
            )
            _finish(total, operand, out, places, is_there, slope, cubic, limit, shift, IS_ACTIVATED)


@triton.jit(do_not_specialize=["count", "parts"])
def _add_parts(
    partials: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    update: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    IS_ACTIVATED: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * 16 + tl.arange(0, 16))[:, None]
    own = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    places, is_there = rows * outputs + own, (rows < count) & (own < outputs)
    total = tl.zeros((16, 64), tl.float32)
    for part in tl.range(parts, num_stages=4):
        total += tl.load(partials + part * count * outputs + places, is_there, 0.0)
    total = _with_addends(total, update, places, is_there, bias, own, own < outputs)
    _finish(total, operand, out, places, is_there, slope, cubic, limit, shift, IS_ACTIVATED)


@triton.jit(do_not_specialize=["count"])
def _embed(
    ids: tl.tensor,
    count: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    all_rows: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, step = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    DTYPE: tl.constexpr = out.dtype.element_ty
    matrix, is_row = (codes, scales, zeros, offsets, all_rows), rows < count
    tokens = tl.load(ids + rows, is_row, 0)
    for run in tl.static_range(_STEP // RUN):
        weights = _decode(matrix, tokens, is_row, step, run, CODING, GROUP, RUN, DTYPE)
        dims = step * _STEP + run * RUN + tl.arange(0, RUN)[None, :]
        is_there = is_row[:, None] & (dims < columns)
        tl.store(out + rows[:, None] * columns + dims, weights.to(tl.float32) * scale, is_there)


@triton.jit
def _decode(
    matrix: tl.tuple,
    rows: tl.tensor,
    is_row: tl.tensor,
    step: tl.tensor,
    RUN_INDEX: tl.constexpr,
    CODING: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Some rows' weights in one run of a step. The compiler merges the loads that runs share."""
    codes, scales, zeros, offsets, all_rows = matrix
    bits: tl.constexpr = 8 if CODING == "int8" or CODING == "e4m3" else 4
    starts = codes + (step * all_rows + rows).to(tl.int64)[:, None] * (_STEP * bits // 32)
    own = RUN_INDEX * bits // 16 * (RUN // 2) + tl.arange(0, RUN // 2)[None, :]
    words = tl.load(starts + own, is_row[:, None], 0).to(tl.uint32) << RUN_INDEX * bits % 16
    place = all_rows, rows, is_row, step
    index: tl.constexpr = RUN_INDEX * RUN // GROUP
    factors = _of_group(scales, place, index, GROUP)
    if factors.dtype == DTYPE and factors.dtype == tl.bfloat16:
        # MXFP4 alone has such scales. Its products with them are exact, and go two at a time.
        halves = _side_by_side(words & 0x80008000 | words >> 6 & 0x01C001C0)
        weights = halves.to(DTYPE, bitcast=True) * tl.full((1, 1), 2.0**126, tl.float32).to(DTYPE)
        weights *= factors
    else:
        found = levels(_side_by_side(as_halves(words, CODING)), CODING)
        if zeros is not None:
            found -= _of_group(zeros, place, index, GROUP).to(tl.float16)
        weights = found.to(tl.float32) * factors.to(tl.float32)
        if offsets is not None:
            weights += _of_group(offsets, place, index, GROUP).to(tl.float32)
    return weights


@triton.jit
def _side_by_side(words: tl.tensor) -> tl.tensor:
    return tl.interleave(words.to(tl.uint16), (words >> 16).to(tl.uint16))


@triton.jit
def _of_group(
    part: tl.tensor, place: tl.tuple, INDEX: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    all_rows, rows, is_row, step = place
    paired: tl.constexpr = 32 // part.dtype.element_ty.primitive_bitwidth
    at = (step * (_STEP // GROUP // paired) + INDEX // paired) * all_rows + rows
    if paired == 1:
        found = tl.load(part + at, is_row, 0.0)
    else:
        word = tl.load(part.to(tl.pointer_type(tl.int32)) + at, is_row, 0)
        found = (word >> INDEX % 2 * 16).to(tl.int16).to(part.dtype.element_ty, bitcast=True)
    return found[:, None]


@triton.jit
def _with_addends(
    total: tl.tensor,
    update: tl.tensor,
    places: tl.tensor,
    is_there: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    is_output: tl.tensor,
) -> tl.tensor:
    """Small and large steps must add these in the same order."""
    if update is not None:
        total += tl.load(update + places, is_there)
    if bias is not None:
        total += tl.load(bias + outputs, is_output)
    return total


@triton.jit
def _finish(
    y: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    places: tl.tensor,
    is_there: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    IS_ACTIVATED: tl.constexpr,
) -> None:
    other = y if operand is None else tl.load(operand + places, is_there, 0.0).to(tl.float32)
    if IS_ACTIVATED:
        gate = tl.where(other > limit, limit, other)
        gate /= 1 + tl.exp(-gate * (slope + cubic * gate * gate))
        if operand is not None:
            gate *= tl.where(y > limit, limit, tl.where(y < -limit, -limit, y)) + shift
        y = gate
    elif operand is not None:
        y += other
    tl.store(out + places, y, is_there)
