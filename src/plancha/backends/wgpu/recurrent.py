"""The dispatches of recurrent layers. Each takes its states out of their pages, and back."""

import numpy as np

from plancha.backends.wgpu.program import THREADS, Program
from plancha.graph import nodes

_LANES = 8  # threads that share one value dimension


def convolve(program: Program, node: nodes.Convolve) -> None:
    layer = node.convolution
    channels, taps = layer.weights.shape
    accessors, state = program.pool.add_state((taps - 1) * channels)
    dispatch = program.dispatch(
        "state convolve",
        lambda shape: (-(-channels // THREADS), shape.chunks, 1),
        accessors,
        TAPS=taps,
        x=node.x,
        out=node.out,
        weights=program.constant(np.vstack([layer.weights.T, layer.bias])),
        channels=channels,
        has_silu=layer.has_silu,
        **state,
    )
    program.recurrent.append(dispatch)


def recur(program: Program, node: nodes.Recur) -> None:
    rule, is_delta = node.rule, bool(node.strengths)
    keys, values = rule.key_heads * rule.key_dim, node.out.width
    workgroups = -(-rule.value_dim * _LANES // THREADS)
    words = rule.heads * workgroups * THREADS * -(-rule.key_dim // _LANES)
    accessors, state = program.pool.add_state(words)
    by_head = np.column_stack([rule.step_biases, rule.rates, rule.skips, rule.key_head_of_each])
    dispatch = program.dispatch(
        "reduce state recur",
        lambda shape: (workgroups, rule.heads, shape.chunks),
        accessors,
        KEY_DIM=rule.key_dim,
        IS_DELTA=is_delta,
        x=node.x,
        steps=node.steps,
        strengths=node.strengths,
        by_head=program.constant(by_head),
        out=node.out,
        value_dim=rule.value_dim,
        queries_start=0 if is_delta else values + keys,
        keys_start=keys if is_delta else values,
        values_start=2 * keys if is_delta else 0,
        **state,
    )
    program.recurrent.append(dispatch)
