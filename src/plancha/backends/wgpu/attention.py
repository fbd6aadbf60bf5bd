"""The dispatches of attention."""

from typing import Any

import numpy as np

from plancha.backends.wgpu.pool import head_words
from plancha.backends.wgpu.program import Program, across
from plancha.backends.wgpu.rows import WIDE_THREADS
from plancha.backends.wgpu.shader import View
from plancha.errors import ModelError
from plancha.graph import nodes
from plancha.graph.layers import AttentionState, Index
from plancha.graph.nodes import Value
from plancha.graph.passes import FusedAttend

_NO_WINDOW = 1 << 30
_NO_SINK = -1e30
_TILE_QUERIES = 8
# Splits let one token's attention fill a GPU, and each needs a row of outputs for every token.
_MOST_SPLITS = 16
_SPLIT_NUMBERS = 1 << 16
_OTHER_WORKGROUP_BYTES = 3 << 10
_SCORING_WORKGROUPS = 64


def attend(program: Program, node: FusedAttend) -> None:
    state, dim = node.attention, node.attention.head_dim
    heads, queries = node.queries.width // dim, program.scratch("queries", node.queries.width)
    norms = [norm.weight.values() if norm else np.ones(dim) for norm in node.norms]
    rules: dict[str, Any] = {}
    for name, norm, angles in zip(("query", "key"), node.norms, node.angles, strict=True):
        rules[f"{name}_epsilon"] = float(norm.epsilon if norm else -1)
        rules[f"{name}_angles"], rules[f"{name}_pairs"] = angles, angles.width // 2 if angles else 0
    accessors, pages = program.pool.layer_access(node.layer, state, writes=True)
    program.dispatch(
        "reduce page store",
        lambda shape: (heads + 2 * state.kv_heads, shape.rows, 1),
        accessors,
        DIM=dim,
        heads=heads,
        queries=node.queries,
        keys=node.keys,
        values=node.values,
        norms=program.constant(np.hstack(norms)),
        out=queries,
        **rules,
        **pages,
    )
    _attend_to_pages(program, node, queries)


def attend_again(program: Program, node: nodes.AttendAgain) -> None:
    _attend_to_pages(program, node, node.queries)


def attend_bidirectionally(program: Program, node: nodes.AttendBidirectionally) -> None:
    rule = node.attention
    source = {
        "WORDS": head_words(rule.head_dim),
        "kv_heads": rule.kv_heads,
        "keys": node.keys,
        "values": node.values,
        "biases": program.nothing.buffer if rule.biases is None else program.constant(rule.biases),
        "offsets": 0 if rule.biases is None else rule.biases.shape[1],
        "reach": rule.window or _NO_WINDOW,
    }
    _attend(program, "own_keys", "", rule, node.queries, node.out, 1, source)


def choose_keys(program: Program, node: nodes.ChooseKeys) -> None:
    (dim, size, count), state = node.index, program.graph.states[node.layer]
    accessors, pages = program.pool.layer_access(node.layer, state, writes=True)
    chosen = _chosen(program, node.index)
    program.dispatch("page store_index", across(dim), accessors, keys=node.keys, dim=dim, **pages)
    program.dispatch(
        "page score_groups",
        lambda shape: (_SCORING_WORKGROUPS, shape.rows, 1),
        accessors,
        queries=node.queries,
        chosen=chosen,
        heads=node.queries.width // dim,
        dim=dim,
        group_tokens=size,
        **pages,
    )
    program.dispatch(
        "reduce choose_keys",
        lambda shape: (shape.rows, 1, 1),
        THREADS=WIDE_THREADS,
        chosen=chosen,
        group_tokens=size,
        count=count,
    )


def _chosen(program: Program, index: Index) -> View:
    return program.scratch("chosen keys", -(-program.settings.context // index.group_tokens))


def _attend_to_pages(
    program: Program, node: nodes.Attend | nodes.AttendAgain, queries: Value | View
) -> None:
    state, index = node.attention, node.attention.index
    accessors, pages = program.pool.layer_access(node.layer, state, writes=False)
    source = pages | {
        "IS_SPARSE": bool(index),
        "chosen": _chosen(program, index) if index else program.nothing,
        "group_tokens": index.group_tokens if index else 1,
        "reach": 1,
    }
    splits = max(2, min(_MOST_SPLITS, _SPLIT_NUMBERS // node.out.width))
    _attend(program, "page paged_keys", accessors, state, queries, node.out, splits, source)


def _attend(
    program: Program,
    files: str,
    definitions: str,
    state: AttentionState,
    queries: Value | View,
    out: Value,
    splits: int,
    source: dict[str, Any],
) -> None:
    dim, heads = state.head_dim, out.width // state.head_dim
    most = (program.settings.adapter.workgroup_bytes - _OTHER_WORKGROUP_BYTES) // (
        4 * _TILE_QUERIES
    )
    if dim > most:
        raise ModelError(f"this GPU has room for heads of {most} dimensions, and not of {dim}")
    sharing = heads // state.kv_heads
    between: dict[str, Any] = {
        "parts": program.scratch("parts", splits * out.width).buffer,
        "part_sizes": program.scratch("part sizes", 2 * splits * heads).buffer,
        "SPLITS": splits,
        "heads": heads,
    }
    program.dispatch(
        f"reduce {files} attend",
        lambda shape: (
            splits,
            state.kv_heads * -(-shape.longest_tile * sharing // _TILE_QUERIES),
            shape.tiles,
        ),
        definitions,
        DIM=dim,
        queries=queries,
        sharing=sharing,
        scale=float(state.scale),
        window=min(state.window or _NO_WINDOW, _NO_WINDOW),
        **between,
        **source,
    )
    sinks = program.constant(state.sinks.values() if state.sinks else np.full(heads, _NO_SINK))
    program.dispatch("merge", across(out.width), sinks=sinks, dim=dim, out=out, **between)
