"""Routed experts, and those that every token uses beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from plancha.graph.layers import Activation, Experts, Linear, Routing
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import USUAL_NAMES, Block, GatedMlp, MlpNames, PlainMlp
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings


@dataclass(frozen=True)
class Mixture:
    experts: Experts
    shared: Block | None = None
    shared_gate: Linear | None = None  # its sigmoid multiplies the shared expert

    @classmethod
    def of(
        cls, weights: Parameters, router: str, mlps: Sequence[GatedMlp | PlainMlp], routing: Routing
    ) -> "Mixture":
        if routing.chosen > len(mlps):
            raise weights.error(f"would choose {routing.chosen} of {len(mlps)} experts")
        gates = [mlp.gate for mlp in mlps if isinstance(mlp, GatedMlp)]
        ups, downs = [mlp.up for mlp in mlps], [mlp.down for mlp in mlps]
        for alike in (gates, ups, downs):
            matrices = [layer.weight for layer in alike]
            if any(
                m.format is not matrices[0].format or m.column_order is not None for m in matrices
            ):
                raise weights.error(
                    "has experts in mixed formats or with reordered columns (desc_act)"
                )
        # With no name, it takes no adapter.
        scores = weights.exact_linear(router, len(mlps), ups[0].weight.columns)
        return cls(
            Experts(replace(scores, name=""), gates, ups, downs, mlps[0].activation, routing)
        )

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        if self.shared and self.shared_gate:
            gate = ops.linear(x, self.shared_gate)
            shared = ops.multiply(self.shared(ops, x), gate, sigmoid=True)
            add_to = ops.add(add_to, shared) if add_to else shared
        elif self.shared:
            add_to = self.shared(ops, x, add_to)
        return ops.experts(x, self.experts, add_to)


def read_gated_experts(
    weights: Parameters,
    name: str,
    sizes: tuple[int, int, int],
    activation: Activation,
    roles: MlpNames = USUAL_NAMES,
) -> list[GatedMlp]:
    """The sizes are their count, their width and their inner width."""
    count, width, inner = sizes
    is_transposed = inner != width and weights.shape(f"{name}.down_proj")[1:] == (inner, width)
    unstack_experts(weights, name, count, roles, bare_are_transposed=is_transposed)
    return [
        GatedMlp.read(weights, f"{name}.{expert}", width, inner, activation, roles)
        for expert in range(count)
    ]


def unstack_experts(
    weights: Parameters,
    name: str,
    count: int,
    roles: MlpNames = USUAL_NAMES,
    *,
    bare_are_transposed: bool = False,
) -> None:
    """Give each expert tensors of its own, in a checkpoint that stacks them."""
    suffixes = {"": ".weight", ".weight": ".weight", "_bias": ".bias", ".bias": ".bias"}
    for usual, role in zip(USUAL_NAMES, roles, strict=True):
        for stored, suffix in suffixes.items():
            name_of = f"{name}.{{}}.{role}{suffix}".format
            transposed = bare_are_transposed and not stored
            for stack in dict.fromkeys((usual, role)):
                weights.unstack(f"{name}.{stack}{stored}", count, name_of, transposed=transposed)


def sigmoid_routing(
    config: Settings, weights: Parameters, bias: str | None, count: int, epsilon: float = 1e-20
) -> Routing:
    config.expect("scoring_func", "sigmoid")
    groups, normalise = config.size("n_group", 1), config.flag("norm_topk_prob", True)
    chosen, chosen_groups = config.size("num_experts_per_tok"), config.size("topk_group", 1)
    if groups > 1 and (
        count % groups or count < 2 * groups or chosen > count // groups * chosen_groups
    ):
        raise config.wrong("n_group", f"a number of groups that suits {count} experts")
    return Routing(
        chosen,
        normalise,
        is_sigmoid=True,
        epsilon=epsilon * normalise,
        groups=groups,
        chosen_groups=chosen_groups,
        bias=weights.values(bias, count) if bias else None,
        scales=np.full(count, config.number("routed_scaling_factor", 1), np.float32),
    )
