"""The wgpu back end's kernel for each type of node, and a whole step's program."""

from collections.abc import Callable
from functools import partial
from typing import Any

from plancha.backends.wgpu import attention, products, recurrent, rows
from plancha.backends.wgpu.device import Buffer
from plancha.backends.wgpu.program import Grid, Program, Settings
from plancha.backends.wgpu.rows import WIDE_THREADS, map_row
from plancha.backends.wgpu.step import Shape
from plancha.graph import nodes, passes
from plancha.graph.nodes import Graph, Node

KERNELS: dict[type[Node], Callable[[Program, Any], None]] = {
    nodes.Embed: rows.embed,
    nodes.EmbedSegments: rows.embed_segments,
    nodes.TokenNumbers: lambda program, node: map_row(program, "token_number", node),
    nodes.EmbedNgrams: rows.embed_ngrams,
    nodes.Add: lambda program, node: map_row(program, "add", node),
    nodes.Multiply: rows.multiply,
    nodes.Scale: lambda program, node: map_row(program, "scale", node, number=node.factor),
    nodes.Cap: lambda program, node: map_row(program, "cap", node, number=node.limit),
    nodes.SignedRoot: lambda program, node: map_row(
        program, "signed_root", node, number=node.floor
    ),
    nodes.Join: rows.join,
    nodes.Normalise: rows.normalise,
    nodes.GatherColumns: lambda program, node: rows.gather(program, node.x, node.order, node.out),
    passes.FusedProject: products.project,
    nodes.ProjectHeads: products.project_heads,
    nodes.MixExperts: products.mix_experts,
    nodes.RopeAngles: rows.rope_angles,
    nodes.Rotate: rows.rotate,
    nodes.ChooseKeys: attention.choose_keys,
    passes.FusedAttend: attention.attend,
    nodes.AttendAgain: attention.attend_again,
    nodes.AttendBidirectionally: attention.attend_bidirectionally,
    nodes.Convolve: recurrent.convolve,
    nodes.Recur: recurrent.recur,
    nodes.Select: rows.select,
}


def build_program(graph: Graph, settings: Settings) -> Program:
    """It copies pages, runs the graph, and finds each wanted row's likeliest token."""
    graph = passes.fuse_projections(passes.select_early(graph), products.can_stack)
    graph = passes.drop_dead_nodes(passes.fuse_attention(graph))
    graph.require_kernels(KERNELS, "wgpu")
    program = Program(graph, settings)
    for part, words in enumerate(program.pool.part_words):
        accessors, pages = program.pool.access(part, writes=True)
        grid = partial(_copying_grid, -(-words // WIDE_THREADS))
        program.dispatch("copy_pages", grid, accessors, THREADS=WIDE_THREADS, **pages)
    apart = {node.out for node in graph.nodes if isinstance(node, nodes.RopeAngles)}
    if settings.has_drafts:  # a state takes in the right ones after the step, from these
        apart.update(*(node.inputs for node in graph.nodes if isinstance(node, nodes.Recurrent)))
    for node in program.placed_nodes(apart | {*graph.results}):
        KERNELS[type(node)](program, node)
    if graph.logits:
        program.dispatch(
            "argmax",
            lambda shape: (shape.rows, 1, 1),
            THREADS=WIDE_THREADS,
            logits=graph.logits,
            tokens=likeliest_tokens(program),
            vocabulary=graph.vocab_size,
        )
    return program


def likeliest_tokens(program: Program) -> Buffer:
    return program.scratch("likeliest tokens", 1).buffer


def _copying_grid(workgroups: int, shape: Shape) -> Grid:
    return workgroups * shape.has_copies, 1, 1
