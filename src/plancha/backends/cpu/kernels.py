"""The CPU's kernel for each type of node: a call that adds an op to the native program.

In its arguments, values stand for their buffers and tensors for their packed matrices.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plancha._native import PANEL, Finish
from plancha.backends.cpu import kv_plan, state_plan
from plancha.backends.cpu.packing import padded
from plancha.graph import nodes
from plancha.graph.layers import SILU, Linear
from plancha.graph.nodes import Node, Value
from plancha.graph.passes import FusedProject
from plancha.weights.formats import Floats
from plancha.weights.tensor import Tensor

_NO_WINDOW = 2**31 - 1


class Call(NamedTuple):
    method: str  # of the Program in csrc/bindings.cpp
    arguments: tuple[object, ...]


@dataclass
class Callback:
    """Python that the program calls, with the step's rows of each value."""

    function: Callable[..., None]
    values: list[Value]


Kernel = Callable[[Any], Call]


def _row_op(name: str, node: Node, *weights: Floats, number: float = 0, size: int = 0) -> Call:
    """One of `kRowOps`, in csrc/kernels/rowwise.h."""
    return Call("map_rows", (name, tuple(node.inputs), *node.outputs, weights, number, size))


def _embed(node: nodes.Embed) -> Call:
    if node.by_position:
        return Call("embed_positions", (node.table, node.out))
    return Call("embed", (node.table, node.scale, node.out))


def _normalise(node: nodes.Normalise) -> Call:
    weights = (each.values() for each in (node.norm.weight, node.norm.bias) if each)
    return _row_op("norm", node, *weights, number=node.norm.epsilon, size=node.norm.run)


def _project(node: FusedProject) -> Call:
    def product(part: nodes.Project) -> tuple[object, ...]:
        if part.activation:
            finish, operand = Finish.GATE if part.gate else Finish.ACTIVATE, part.gate
        else:
            finish, operand = Finish.ADD if part.add_to else Finish.STORE, part.add_to
        return _weights(part.layer), finish, part.activation or SILU, operand, part.out

    return Call("project", (node.parts[0].x, tuple(map(product, node.parts))))


def _mix_experts(node: nodes.MixExperts) -> Call:
    experts = node.experts
    layers = [tuple(map(_weights, each)) for each in (experts.gates, experts.ups, experts.downs)]
    routing = experts.activation, experts.routing
    return Call("mix_experts", (node.x, node.scores, *layers, *routing, node.add_to, node.out))


def _rope_angles(node: nodes.RopeAngles) -> Call:
    rope = node.rope
    magnitude, axes = (rope.magnitude, rope.growth, rope.period), np.array(rope.axes, np.int32)
    return Call("rope_angles", (rope.frequencies, *magnitude, rope.lag, axes, node.out))


def _choose_keys(node: kv_plan.PagedChooseKeys) -> Call:
    sizes = node.index.group_tokens, node.index.chosen_groups
    return Call("choose_keys", (node.queries, node.keys, *sizes, node.group, node.offset))


def _embed_ngrams(node: nodes.EmbedNgrams) -> Call:
    multipliers, heads, separator = node.hashing
    hashing = np.array(multipliers, np.uint64), np.array(heads, np.int32), separator
    return Call("embed_ngrams", (node.history, node.table, node.table.columns, *hashing, node.out))


def _attend(node: kv_plan.PagedAttend) -> Call:
    state = node.state
    rule = state.scale, state.window or _NO_WINDOW, state.sinks and state.sinks.values()
    call = *node.inputs, node.cache, *rule, state.sees_spans, state.skips_first
    if node.sketch:
        return Call("attend_fetched", (call, *node.sketch, node.out))
    if state.index:
        return Call("attend_chosen", (call, node.out))
    return Call("attend_heavy_hitters" if node.evicts else "attend", (call, node.out))


def _attend_again(node: kv_plan.PagedAttendAgain) -> Call:
    state = node.attention
    rule = state.kv_heads, state.scale, state.window or _NO_WINDOW, state.sees_spans
    return Call("attend_again", (node.queries, node.cache, *rule, node.out))


def _attend_memory(node: kv_plan.PagedAttendMemory) -> Call:
    rule = node.attention.kv_heads, node.attention.scale
    return Call("attend_memory", (node.queries, node.cache, *rule, node.out))


def _attend_bidirectionally(node: nodes.AttendBidirectionally) -> Call:
    rule, biases = node.attention, np.empty(0, np.float32)
    if rule.biases is not None:
        biases = np.pad(rule.biases, [(0, 0), (0, PANEL)]).ravel()
    settings = rule.head_dim, rule.scale, rule.window or _NO_WINDOW, biases
    return Call("attend_bidirectionally", (*node.inputs, *settings, node.out))


def _project_heads(node: nodes.ProjectHeads) -> Call:
    return Call("project_heads", (node.x, tuple(node.weights), node.weights[0].columns, node.out))


def _convolve(node: state_plan.PagedConvolve) -> Call:
    layer, spare = node.convolution, padded(node.x.width) - node.x.width
    weights = np.pad(np.vstack([layer.weights.T, layer.bias]), [(0, 0), (0, spare)]).ravel()
    return Call("convolve", (node.x, weights, layer.has_silu, node.places, node.out))


def _convolve_chunk(node: nodes.ConvolveChunk) -> Call:
    return Call("convolve_chunk", (node.x, node.changes, node.weights.ravel(), node.out))


def _recur(node: state_plan.PagedRecur) -> Call:
    rule, inputs = node.rule, (node.x, node.steps, node.strengths)
    heads = np.stack([rule.step_biases, rule.rates, rule.skips], axis=1)
    keys = rule.key_heads, rule.key_dim, rule.keys_alternate
    return Call("recur", (*inputs, *keys, heads, node.places, node.out))


def _weights(layer: Linear) -> tuple[Tensor, Floats | None]:
    spare = padded(layer.weight.rows) - layer.weight.rows
    return layer.weight, np.pad(layer.bias.values(), (0, spare)) if layer.bias else None


KERNELS: dict[type[Node], Kernel] = {
    nodes.Embed: _embed,
    nodes.EmbedSegments: lambda node: Call("embed_segments", (node.table, node.out)),
    nodes.Given: lambda node: Call("given", (node.first_column, node.otherwise, node.out)),
    nodes.TokenNumbers: lambda node: Call("token_numbers", (node.out,)),
    nodes.EmbedNgrams: _embed_ngrams,
    nodes.Add: lambda node: _row_op("add", node),
    nodes.Multiply: lambda node: _row_op("multiply", node, size=int(node.is_sigmoid)),
    nodes.Scale: lambda node: _row_op("scale", node, number=node.factor),
    nodes.Cap: lambda node: _row_op("cap", node, number=node.limit),
    nodes.Clamp: lambda node: _row_op("clamp", node, np.array(node.bounds, np.float32)),
    nodes.SignedRoot: lambda node: _row_op("signed_root", node, number=node.floor),
    nodes.Join: lambda node: _row_op("join", node, size=node.heads),
    nodes.Normalise: _normalise,
    nodes.GatherColumns: lambda node: Call("gather", (node.x, node.order, node.out)),
    FusedProject: _project,
    nodes.ProjectHeads: _project_heads,
    nodes.MixExperts: _mix_experts,
    nodes.RopeAngles: _rope_angles,
    nodes.Rotate: lambda node: _row_op("rotate", node, size=node.head_dim),
    kv_plan.Hadamard: lambda node: _row_op("hadamard", node, size=node.order),
    kv_plan.Rebase: lambda node: _row_op("rebase", node, node.basis, size=node.head_dim),
    kv_plan.PagedChooseKeys: _choose_keys,
    kv_plan.PagedAttend: _attend,
    kv_plan.PagedAttendAgain: _attend_again,
    kv_plan.PagedStore: lambda node: Call("store_only", (node.keys, node.values, node.cache)),
    kv_plan.PagedKeepRow: lambda node: Call("keep_row", (node.x, *node.place)),
    kv_plan.PagedPreviousRow: lambda node: Call("previous_row", (*node.place, node.out)),
    nodes.ConvolveChunk: _convolve_chunk,
    kv_plan.PagedMemorise: lambda node: Call("memorise", (node.keys, node.values, node.cache)),
    kv_plan.PagedAttendMemory: _attend_memory,
    nodes.AttendBidirectionally: _attend_bidirectionally,
    state_plan.PagedConvolve: _convolve,
    state_plan.PagedRecur: _recur,
    nodes.Select: lambda node: Call("select", (tuple(zip(node.xs, node.out, strict=True)),)),
}
