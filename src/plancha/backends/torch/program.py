"""A graph as a list of PyTorch calls. Building it reads no matrix."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import accumulate, pairwise, takewhile
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from plancha.backends.batch import LowRank
from plancha.backends.kv_layout import KvLayout
from plancha.backends.torch.cache import Cache, CacheLayer
from plancha.backends.torch.device import Device
from plancha.backends.torch.kernels import Finish, Heads, Kernels, Mixture, Scaling
from plancha.backends.torch.matrices import Matrix, Stack
from plancha.backends.torch.plain import attention, recurrent, rows
from plancha.backends.torch.states import States
from plancha.backends.torch.step import TILE_QUERIES, Step
from plancha.graph import nodes, passes
from plancha.graph.layers import Linear, Norm
from plancha.graph.nodes import Graph, Node, Value

# Stand-ins, among a call's arguments, for the step and for some of its fields.
_STEP, _TOKENS, _POSITIONS, _SLOTS, _WANTED_ROWS = _STEP_VALUES = [Value(0) for _ in range(5)]
_TRITON_HEAD_DIM = 256


class Call(NamedTuple):
    """Values among the arguments stand for their tensors. It returns its node's outputs."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass
class Projection:
    matrix: Matrix
    finish: Finish
    is_selected: bool  # whether its input has only the rows whose logits are wanted
    outputs: dict[int, slice]  # of each layer in it, by its index among an adapter's


class Adapter:
    def __init__(self, updates: Sequence[LowRank | None], device: Device) -> None:
        self.updates = [
            update and [Matrix.holding(device.put(each).to(device.dtype)) for each in update]
            for update in updates
        ]


class TorchProgram:
    def __init__(self, graph: Graph, device: Device, layout: KvLayout | None = None) -> None:
        device = device if suits_triton(graph) else replace(device, uses_triton=False)
        graph = passes.fuse_attention(passes.fuse_projections(graph, _can_stack))
        self.graph = graph = passes.drop_dead_nodes(graph)
        graph.require_kernels(KERNELS, "torch")
        self.device = device
        package = "triton" if device.uses_triton else "plain"
        self.kernels = cast(Kernels, import_module(f"plancha.backends.torch.{package}"))
        self.matrices: dict[Stack, Matrix] = {}
        self.layers = passes.adapter_layers(graph)
        self.cache = Cache(graph, layout or KvLayout(), device)
        self.states = States(self.cache)
        self.tile_tokens = TILE_QUERIES
        self._layer_indices = iter(range(len(self.layers)))
        # These have a row for every token.
        self._unselected = set(takewhile(lambda n: not isinstance(n, nodes.Select), graph.nodes))
        # The most numbers that one of them holds for a token.
        self.widest = max(sum(x.width for x in node.outputs) for node in self._unselected)
        routed = (node.scores for node in graph.nodes if isinstance(node, nodes.MixExperts))
        *_, head = (
            node for node in graph.nodes if isinstance(node, passes.FusedProject | nodes.Select)
        )
        self._precise = {*head.outputs, *routed}  # these stay in float32
        self.calls = [KERNELS[type(node)](self, node) for node in graph.nodes]
        self._last_uses = passes.last_uses(graph)

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices.values())

    def values(self) -> list[Value]:
        """All that can be among the calls' arguments, in a fixed order."""
        return [*_STEP_VALUES, *(value for node in self.graph.nodes for value in node.outputs)]

    def run(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits that the step wants, and the states that they were made from."""
        given = step, step.tokens, step.positions, step.slots[0], step.logits_requests
        known: dict[Value, Any] = dict(zip(_STEP_VALUES, given, strict=True))
        self.states.begin(step.chunks)
        for node, call, dead in zip(self.graph.nodes, self.calls, self._last_uses, strict=True):
            out = call.function(*[known[x] if isinstance(x, Value) else x for x in call.arguments])
            known.update(zip(node.outputs, out if isinstance(out, tuple) else [out], strict=True))
            for value in dead:
                del known[value]
        self.states.end()
        logits, hidden = (known[value] for value in self.graph.results)
        return logits.float(), hidden

    def embed(self, node: nodes.Embed) -> Call:
        ids = _POSITIONS if node.by_position else _TOKENS
        return Call(self.kernels.embed, (ids, self._matrix((node.table,)), node.scale))

    def embed_ngrams(self, node: nodes.EmbedNgrams) -> Call:
        return Call(rows.embed_ngrams, (node.history, self._matrix((node.table,)), node.hashing))

    def normalise(self, node: nodes.Normalise) -> Call:
        return Call(self.kernels.norm, (node.x, self._scaling(node.norm)))

    def gather_columns(self, node: nodes.GatherColumns) -> Call:
        return Call(torch.index_select, (node.x, 1, self.device.put(node.order)))

    def project(self, node: passes.FusedProject) -> Call:
        first = node.parts[0]
        matrix, bias = self._weights([part.layer for part in node.parts])
        finish = Finish(bias, activation=first.activation, is_precise=first.out in self._precise)
        edges = pairwise(accumulate((x.width for x in node.outputs), initial=0))
        outputs = {next(self._layer_indices): slice(*each) for each in edges}
        projection = Projection(matrix, finish, node not in self._unselected, outputs)
        return Call(self._multiply, (_STEP, first.x, first.add_to or first.gate, projection))

    def mix_experts(self, node: nodes.MixExperts) -> Call:
        experts = node.experts
        gates, routing = self._weights(experts.gates) if experts.gates else None, experts.routing
        ups, downs = self._weights(experts.ups), self._weights(experts.downs)
        bias, scales = (
            None if x is None else self.device.put(x) for x in (routing.bias, routing.scales)
        )
        routing = routing._replace(bias=None, scales=None)
        mixture = Mixture(gates, ups, downs, experts.activation, routing, bias, scales)
        self.widest = max(self.widest, routing.chosen * max(node.x.width, downs[0].columns))
        slots = _SLOTS if node in self._unselected else None
        return Call(self._mix_experts, (node.x, node.scores, node.add_to, mixture, slots))

    def project_heads(self, node: nodes.ProjectHeads) -> Call:
        return Call(
            rows.multiply_heads, (node.x, self._matrix(tuple(node.weights)), len(node.weights))
        )

    def rope_angles(self, node: nodes.RopeAngles) -> Call:
        rope, frequencies = node.rope, self.device.put(node.rope.frequencies)
        magnitude = rope.magnitude, rope.growth, rope.period
        return Call(rows.rope_angles, (_POSITIONS, frequencies, rope.lag, *magnitude))

    def choose_keys(self, node: nodes.ChooseKeys) -> Call:
        layer = self.cache.layers[node.layer]
        return Call(attention.choose_keys, (_STEP, node.queries, node.keys, layer, node.index))

    def attend(self, node: passes.FusedAttend) -> Call:
        fitting = TILE_QUERIES * node.keys.width // node.queries.width
        self.tile_tokens = min(self.tile_tokens, max(1, fitting))
        norms = tuple(norm and self._scaling(norm) for norm in node.norms)
        inputs = node.queries, node.keys, node.values, *node.angles
        return Call(self._attend, (_STEP, self.cache.layers[node.layer], norms, *inputs))

    def attend_again(self, node: nodes.AttendAgain) -> Call:
        return Call(_attend_again, (_STEP, node.queries, self.cache.layers[node.layer]))

    def convolve(self, node: nodes.Convolve) -> Call:
        given, put = node.convolution, self.device.put
        layer = recurrent.Convolution(put(given.weights.T), put(given.bias), given.has_silu)
        return Call(self.states.run, (layer, self.states.add(layer), node.x))

    def recur(self, node: nodes.Recur) -> Call:
        rule = node.rule
        by_head = np.array(rule.key_head_of_each), rule.step_biases, rule.rates, rule.skips
        keys, biases, rates, skips = map(self.device.put, by_head)
        layer = recurrent.Recurrence(
            keys, biases, rates, skips, (rule.heads, rule.key_dim, rule.value_dim)
        )
        return Call(
            self.states.run, (layer, self.states.add(layer), node.x, node.steps, node.strengths)
        )

    def _mix_experts(
        self, x: torch.Tensor, scores: torch.Tensor, add_to: torch.Tensor | None, *rest: Any
    ) -> torch.Tensor:
        start = torch.zeros_like(x) if add_to is None else add_to
        return self.kernels.mix_experts(x, scores, start, *rest)

    def _attend(
        self, step: Step, layer: CacheLayer, norms: Sequence[Scaling | None], *inputs: torch.Tensor
    ) -> torch.Tensor:
        queries, keys, values, *angles = inputs
        query_heads, key_heads = map(Heads, (queries, keys), norms, angles)
        return self.kernels.attend(step, query_heads, key_heads, values, layer)

    def _multiply(
        self, step: Step, x: torch.Tensor, operand: torch.Tensor | None, projection: Projection
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        multiply, matrix, update = self.kernels.multiply, projection.matrix, None
        for adapter, choices in step.adapters.items():
            own = choices[projection.is_selected]
            for layer, outputs in projection.outputs.items():
                if adapter.updates[layer] and len(own):
                    down, up = adapter.updates[layer]
                    if update is None:
                        update = x.new_zeros((len(x), matrix.rows), dtype=torch.float32)
                    low = multiply(x.index_select(0, own), down, Finish())
                    update[own, outputs] = multiply(low, up, Finish(is_precise=True))
        y = multiply(x, matrix, projection.finish._replace(update=update, operand=operand))
        parts = projection.outputs.values()
        return y if len(parts) == 1 else tuple(y[:, part] for part in parts)

    def _scaling(self, norm: Norm) -> Scaling:
        bias = self.device.put(norm.bias.values()) if norm.bias else None
        return Scaling(self.device.put(norm.weight.values()), bias, norm.epsilon, norm.groups)

    def _weights(self, layers: Sequence[Linear]) -> tuple[Matrix, torch.Tensor | None]:
        matrix = self._matrix(tuple(layer.weight for layer in layers))
        if not any(layer.bias for layer in layers):
            return matrix, None
        biases = [
            layer.bias.values() if layer.bias else np.zeros(layer.weight.rows, np.float32)
            for layer in layers
        ]
        return matrix, self.device.put(np.concatenate(biases))

    def _matrix(self, stack: Stack) -> Matrix:
        return self.matrices.setdefault(stack, Matrix.planned(stack, self.device))


def suits_triton(graph: Graph) -> bool:
    """Whether its kernels cover the model. Any other runs wholly on plain ops."""

    def is_covered(node: Node) -> bool:
        match node:
            case nodes.MixExperts(experts=experts):
                routing = experts.routing
                return bool(experts.gates) and not routing.is_sigmoid and routing.scales is None
            case nodes.Attend():
                return node.state.head_dim <= _TRITON_HEAD_DIM and not node.state.index
            case nodes.Normalise():
                return node.norm.groups == 1
            case nodes.Project():
                return not (node.activation and node.activation.squares)
        return not isinstance(node, nodes.Recurrent | nodes.AttendAgain | nodes.ProjectHeads)

    return all(map(is_covered, graph.nodes))


def _attend_again(step: Step, queries: torch.Tensor, layer: CacheLayer) -> torch.Tensor:
    return attention.attend_again(step, Heads(queries), layer)


def _can_stack(first: nodes.Project, second: nodes.Project) -> bool:
    """Whether the two can be multiplied as one matrix."""
    is_plain = not any(each.add_to or each.activation for each in (first, second))
    return is_plain and first.layer.weight.format is second.layer.weight.format


KERNELS: dict[type[Node], Callable[[TorchProgram, Any], Call]] = {
    nodes.Embed: TorchProgram.embed,
    nodes.TokenNumbers: lambda _, node: Call(rows.token_numbers, (_TOKENS, node.out.width)),
    nodes.EmbedNgrams: TorchProgram.embed_ngrams,
    nodes.Add: lambda _, node: Call(torch.add, (node.x, node.y)),
    nodes.Multiply: lambda _, node: Call(rows.gated, (node.x, node.gate, node.is_sigmoid)),
    nodes.Scale: lambda _, node: Call(rows.scaled, (node.x, node.factor)),
    nodes.Cap: lambda _, node: Call(rows.capped, (node.x, node.limit)),
    nodes.SignedRoot: lambda _, node: Call(rows.signed_root, (node.x, node.floor)),
    nodes.Join: lambda _, node: Call(rows.joined, (node.x, node.y, node.heads)),
    nodes.Normalise: TorchProgram.normalise,
    nodes.GatherColumns: TorchProgram.gather_columns,
    passes.FusedProject: TorchProgram.project,
    nodes.ProjectHeads: TorchProgram.project_heads,
    nodes.MixExperts: TorchProgram.mix_experts,
    nodes.RopeAngles: TorchProgram.rope_angles,
    nodes.Rotate: lambda _, node: Call(rows.rotate, (node.x, node.angles, node.head_dim)),
    nodes.ChooseKeys: TorchProgram.choose_keys,
    passes.FusedAttend: TorchProgram.attend,
    nodes.AttendAgain: TorchProgram.attend_again,
    nodes.Convolve: TorchProgram.convolve,
    nodes.Recur: TorchProgram.recur,
    nodes.Select: lambda _, node: Call(torch.index_select, (*node.xs, 0, _WANTED_ROWS)),
}
