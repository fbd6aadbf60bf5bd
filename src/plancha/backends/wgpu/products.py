"""The dispatches of matrix products and of experts."""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from plancha.backends.wgpu.device import Buffer
from plancha.backends.wgpu.matrices import PANEL, TILE, Matrix, padded
from plancha.backends.wgpu.packing import BLOCK_COLUMNS
from plancha.backends.wgpu.program import Grid, Program, across
from plancha.backends.wgpu.rows import gather
from plancha.backends.wgpu.shader import View
from plancha.backends.wgpu.step import Shape
from plancha.graph import nodes
from plancha.graph.layers import SILU, Activation, Linear
from plancha.graph.nodes import Value
from plancha.graph.passes import FusedProject

FEW_ROWS = 16  # with more, it pays to decode weights into workgroup memory
_PARTS = 16
_FEW_TOKENS = 4


class _Finish(IntEnum):
    STORE, ADD, ACTIVATE, GATE = range(4)


class _Routing(IntEnum):
    NO_ROUTES, EACH_ROW, GROUPED = range(3)


_CONSTANTS = "".join(f"const {each.name} = {each.value}u;\n" for each in (*_Finish, *_Routing))


def can_stack(first: nodes.Project, second: nodes.Project) -> bool:
    is_plain = not any(each.add_to or each.activation for each in (first, second))
    return is_plain and first.layer.weight.format is second.layer.weight.format


def project(program: Program, node: FusedProject) -> None:
    first, layers = node.parts[0], [part.layer for part in node.parts]
    matrix = program.matrix(tuple(layer.weight for layer in layers))
    outputs = matrix.starts[-1] + layers[-1].weight.rows
    finish = _finish(program, layers, first.activation, first.add_to or first.gate)
    _multiply(program, matrix, 1, x=first.x, out=first.out, outputs=outputs, **finish)


def project_heads(program: Program, node: nodes.ProjectHeads) -> None:
    matrix, heads = program.matrix(tuple(node.weights)), len(node.weights)
    x, step, columns = program.views[node.x], node.x.width // heads, matrix.columns
    if step % 4 or columns % BLOCK_COLUMNS:  # so a head's last block would reach beyond it
        order = np.full((heads, padded(columns)), -1)
        order[:, :columns] = np.arange(node.x.width).reshape(heads, -1)[:, -columns:]
        x, step = program.scratch("heads", order.size), padded(columns)
        gather(program, node.x, order.ravel(), x)
    else:
        x = x._replace(start=x.start + step - columns)
    outputs, finish = node.weights[0].rows, _finish(program, (), None, None)
    finish |= {"input_step": step, "output_step": outputs}
    _multiply(program, matrix, heads, x=x, out=node.out, outputs=outputs, **finish)


def mix_experts(program: Program, node: nodes.MixExperts) -> None:
    """A token's experts have consecutive rows of each product."""
    experts, chosen = node.experts, node.experts.routing.chosen
    choices, shares, groups = _route(program, node)

    def multiply(
        name: str, layers: Sequence[Linear], x: Value | View, *finish: Any, uses: int = chosen
    ) -> View:
        matrix, outputs = program.matrix(tuple(x.weight for x in layers)), layers[0].weight.rows
        out, routes = program.scratch(name, outputs, chosen), (chosen, choices, groups)
        arguments = _finish(program, layers, *finish) | {"outputs": outputs, "uses": uses}
        _multiply(program, matrix, len(layers), routes, x=x, out=out, **arguments)
        return out

    gates = multiply("gates", experts.gates, node.x, None, None) if experts.gates else None
    hidden = multiply("ups", experts.ups, node.x, experts.activation, gates)
    program.dispatch(
        "mix",
        across(node.out.width),
        outputs=multiply("downs", experts.downs, hidden, None, None, uses=1),
        shares=shares,
        start=node.add_to,
        has_start=bool(node.add_to),
        out=node.out,
        width=node.out.width,
        chosen=chosen,
    )


def _route(program: Program, node: nodes.MixExperts) -> tuple[Buffer, Buffer, Buffer]:
    """Each token's experts and their shares, and for many rows each expert's choices."""
    routing, count = node.experts.routing, len(node.experts.ups)
    choices, shares = (program.scratch(x, routing.chosen).buffer for x in ("choices", "shares"))
    by_expert = np.zeros((count, 2), np.float32)
    by_expert[:, 0] = 0 if routing.bias is None else routing.bias
    by_expert[:, 1] = 1 if routing.scales is None else routing.scales
    program.dispatch(
        "reduce route",
        lambda shape: (shape.rows, 1, 1),
        EXPERTS=count,
        scores=node.scores,
        by_expert=program.constant(by_expert),
        choices=choices,
        shares=shares,
        chosen=routing.chosen,
        normalise=routing.normalise,
        is_sigmoid=routing.is_sigmoid,
        epsilon=float(routing.epsilon),
        groups=routing.groups if routing.is_sigmoid else 1,
        chosen_groups=routing.chosen_groups,
    )
    groups = program.scratch("routes", 2 * count).buffer
    program.dispatch(
        "group_choices",
        lambda shape: (count * (_tile_tokens(shape, True) == TILE), 1, 1),
        choices=choices,
        routes=groups,
        route_words=program.settings.rows + 1,
        chosen=routing.chosen,
    )
    return choices, shares, groups


def _finish(
    program: Program,
    layers: Sequence[Linear],
    activation: Activation | None,
    operand: Value | View | None,
) -> dict[str, Any]:
    if activation:
        finish = _Finish.GATE if operand else _Finish.ACTIVATE
    else:
        finish = _Finish.ADD if operand else _Finish.STORE
    biases = program.nothing.buffer
    if has_biases := any(layer.bias for layer in layers):
        each = (x.bias.values() if x.bias else np.zeros(x.weight.rows) for x in layers)
        biases = program.constant(np.hstack([np.pad(x, (0, -len(x) % TILE)) for x in each]))
    rule = {
        name: value if isinstance(value, bool) else float(value)
        for name, value in (activation or SILU)._asdict().items()
    }
    return rule | {"finish": finish, "operand": operand, "biases": biases, "has_biases": has_biases}


def _multiply(
    program: Program,
    matrix: Matrix,
    count: int,
    routes: tuple[int, Buffer, Buffer] | None = None,
    **given: Any,
) -> None:
    """The stack is `count` matrices. `routes` has a token's number of choices, and `_route`'s."""
    settings, blocks = program.settings, -(-matrix.columns // BLOCK_COLUMNS)
    chosen, choices, groups = routes or (1, program.nothing.buffer, program.nothing.buffer)
    number = "enable f16;\nalias Number = f16;\n" if settings.is_half else "alias Number = f32;\n"
    arguments = dict(sorted(({"uses": 1, "input_step": 0, "output_step": 0} | given).items()))
    for tokens, slab in product((1, TILE) if routes else (1, _FEW_TOKENS, TILE), matrix.slabs):
        is_many = tokens == TILE
        routing = _Routing.GROUPED if is_many else _Routing.EACH_ROW
        routing = routing if routes else _Routing.NO_ROUTES
        # Which slab has a choice's weights is known only on the device.
        height = slab.rows if count == 1 else matrix.rows // count
        depth = (chosen, 1) if routing is _Routing.EACH_ROW else (1, count)
        program.dispatch(
            f"weights product {'many_rows' if is_many else 'few_rows'}",
            partial(_grid, tokens, bool(routes), height // (TILE if is_many else PANEL), *depth),
            number + _CONSTANTS + matrix.decoder,
            TOKENS=tokens,
            IS_HALF=settings.is_half,
            routing=routing,
            routes=groups if is_many else choices,
            route_words=settings.rows + 1,
            blocks=blocks,
            span=-(-blocks // _PARTS),
            height=matrix.rows // count,
            first_output=slab.start if count == 1 else 0,
            **matrix.arguments(slab),
            **arguments,
        )


def _tile_tokens(shape: Shape, is_routed: bool) -> int:
    """How many rows a workgroup takes in this step."""
    if shape.rows > FEW_ROWS and not shape.has_one_tiling:
        return TILE
    return 1 if is_routed or (shape.rows == 1 and not shape.has_one_tiling) else _FEW_TOKENS


def _grid(tokens: int, is_routed: bool, width: int, copies: int, depth: int, shape: Shape) -> Grid:
    is_used = tokens == _tile_tokens(shape, is_routed)
    return width * is_used, -(-shape.rows // tokens) * copies, depth
