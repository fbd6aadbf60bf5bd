"""What the passes make of a graph. That they change no result is for the back ends' tests."""

from dataclasses import dataclass

import pytest
import torch

from plancha import ModelError
from plancha.backends.cpu.plan import CpuPlan
from plancha.backends.reference import ReferenceBackend
from plancha.backends.torch.device import Device
from plancha.backends.torch.program import TorchProgram
from plancha.graph import nodes, parallel, passes
from plancha.graph.ops import record
from tests.support.architectures import write_architecture
from tests.support.logits import open_model


@dataclass(eq=False)
class Recur(nodes.Node):
    """An op that no back end has, which carries a state from token to token."""

    state = "its own"

    x: nodes.Value
    out: nodes.Value


@pytest.fixture(scope="module")
def graph(tiny_model):
    return record(open_model(tiny_model))


@pytest.fixture(scope="module")
def recurrent(graph):
    """The last MLP's input passes through the new op."""
    at = max(at for at, node in enumerate(graph.nodes[:-2]) if isinstance(node, nodes.Normalise))
    norm, between = graph.nodes[at], nodes.Value(graph.nodes[at].out.width)
    new = [norm.substituted({norm.out: between}), Recur(between, norm.out)]
    return graph.with_nodes([*graph.nodes[:at], *new, *graph.nodes[at + 1 :]])


def kinds(graph):
    return [type(node) for node in graph.nodes]


def test_rows_are_selected_straight_after_the_last_node_that_mixes_them(graph, recurrent):
    for each, last in ((graph, nodes.Attend), (recurrent, Recur)):
        order = kinds(passes.select_early(each))
        at = order.index(nodes.Select)
        assert order[at - 1] is last and last not in order[at:]


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("reference", lambda graph: ReferenceBackend(graph, 1)),
        ("cpu", CpuPlan),
        ("torch", lambda graph: TorchProgram(graph, Device(torch.device("cpu"), torch.float32))),
    ],
)
def test_a_back_end_names_the_op_that_it_lacks(recurrent, name, start):
    with pytest.raises(ModelError, match=f"the op Recur, which the {name} back end lacks"):
        start(recurrent)


def test_an_unknown_state_is_not_sharded(recurrent):
    with pytest.raises(ModelError, match="Recur cannot be split by tensor"):
        parallel.shard(recurrent, 0, 2)


def test_every_rank_gathers_the_same_rows(graph):
    first, second = (
        [
            kind
            for kind in kinds(passes.select_early(each))
            if kind in (nodes.Select, parallel.AllGather)
        ]
        for each, _ in (parallel.shard(graph, rank, 2) for rank in range(2))
    )
    assert first == second and nodes.Select in first


def test_a_layer_is_four_matrix_products(graph):
    fused = [n for n in passes.fuse_projections(graph).nodes if isinstance(n, passes.FusedProject)]
    assert [len(node.parts) for node in fused] == [3, 1, 2, 1] * 2 + [1]


def test_attention_takes_over_the_norms_and_rotations_of_heads(tmp_path):
    graph = record(open_model(write_architecture(tmp_path, "qwen3")))
    before, after = kinds(graph), kinds(passes.drop_dead_nodes(passes.fuse_attention(graph)))
    assert (before.count(nodes.Rotate), before.count(nodes.Normalise)) == (4, 9)
    assert (after.count(nodes.Rotate), after.count(nodes.Normalise)) == (0, 5)


def test_more_layers_take_no_more_buffers(tiny_model, deep_model):
    shallow, deep = (CpuPlan(record(open_model(each))) for each in (tiny_model, deep_model))
    assert len(deep.graph.states) > len(shallow.graph.states)
    assert deep.activation_bytes(1) == shallow.activation_bytes(1)


def test_a_gated_product_is_written_over_its_gate(graph):
    owners = passes.share_buffers(passes.fuse_projections(graph))
    gated = [node for node in graph.nodes if isinstance(node, nodes.Project) and node.gate]
    assert [owners[node.out] is owners[node.gate] for node in gated] == [True, True]


def test_only_the_residual_and_the_angles_cross_between_stages(graph):
    first, second = (parallel.cut_stage(graph, stage, 2) for stage in range(2))
    assert first.nodes[-1].inputs == second.nodes[0].outputs
    assert [value.width for value in second.nodes[0].outputs] == [16, 96]
