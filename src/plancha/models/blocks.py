"""The parts that architectures share."""

from collections.abc import Sequence
from dataclasses import dataclass

from plancha.errors import ModelError
from plancha.graph.layers import (
    GELU_TANH,
    SILU,
    Activation,
    AttentionState,
    Experts,
    Linear,
    Norm,
    Rope,
)
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.parameters import Parameters
from plancha.weights.settings import Settings

MAX_HEAD_DIM = 256

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_new": GELU_TANH, "gelu_pytorch_tanh": GELU_TANH}


def read_activation(config: Settings, key: str) -> Activation:
    config.expect(key, *_ACTIVATIONS)
    return _ACTIVATIONS[config.text(key)]


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int
    dim: int

    @classmethod
    def read(cls, config: Settings) -> "Heads":
        queries = config.size("num_attention_heads")
        kv = config.size("num_key_value_heads", queries)
        dim = config.size("head_dim", config.size("hidden_size") // queries)
        if queries % kv:
            raise ModelError(f"{config.origin}: {queries} heads cannot share {kv} KV heads evenly")
        if dim % 2 or dim > MAX_HEAD_DIM:
            raise ModelError(
                f"{config.origin}: heads of {dim} dimensions are not supported; "
                f"the number must be even and at most {MAX_HEAD_DIM}"
            )
        return cls(queries, kv, dim)

    def projections(self, query: str, key: str, value: str) -> dict[str, range]:
        """The three layers' outputs within a fused one."""
        keys_at, size = self.queries * self.dim, self.kv * self.dim
        values_at = keys_at + size
        return {
            query: range(keys_at),
            key: range(keys_at, values_at),
            value: range(values_at, values_at + size),
        }


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    state: AttentionState
    rope: Rope | None = None
    head_norms: tuple[Norm, Norm] | None = None  # of the queries and of the keys

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        queries, keys, values = (ops.linear(x, each) for each in (self.query, self.key, self.value))
        if self.head_norms:
            queries, keys = map(ops.norm, (queries, keys), self.head_norms)
        if self.rope:
            queries, keys = ops.rope(queries, self.rope), ops.rope(keys, self.rope)
        return ops.linear(ops.attend(queries, keys, values, self.state), self.output, add_to)


@dataclass(frozen=True)
class GatedMlp:
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation

    @classmethod
    def read(
        cls, weights: Parameters, name: str, width: int, inner: int, activation: Activation
    ) -> "GatedMlp":
        halves = {f"{name}.gate_proj": range(inner), f"{name}.up_proj": range(inner, 2 * inner)}
        weights.unfuse(f"{name}.gate_up_proj", halves, width)
        gate, up = (weights.linear(half, inner, width) for half in halves)
        return cls(gate, up, weights.linear(f"{name}.down_proj", width, inner), activation)

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        return ops.linear(ops.gated(x, self.gate, self.up, self.activation), self.down, add_to)


@dataclass(frozen=True)
class Mixture:
    experts: Experts

    @classmethod
    def of(
        cls,
        weights: Parameters,
        router: str,
        mlps: Sequence[GatedMlp],
        chosen: int,
        *,
        normalise: bool,
    ) -> "Mixture":
        if chosen > len(mlps):
            raise weights.error(f"would choose {chosen} of {len(mlps)} experts")
        layers = [[mlp.gate for mlp in mlps], [mlp.up for mlp in mlps], [mlp.down for mlp in mlps]]
        for alike in layers:
            matrices = [layer.weight for layer in alike]
            if any(
                m.format is not matrices[0].format or m.column_order is not None for m in matrices
            ):
                raise weights.error(
                    "has experts in mixed formats or with reordered columns (desc_act)"
                )
        # The router is never quantised: it is tiny, and an error in it swaps a whole expert.
        scores = Linear(
            weights.tensor(f"{router}.weight", len(mlps), mlps[0].gate.weight.columns),
            weights.bias(router, len(mlps)),
        )
        gates, ups, downs = layers
        return cls(Experts(scores, gates, ups, downs, mlps[0].activation, chosen, normalise))

    def __call__(self, ops: Ops, x: Value, add_to: Value) -> Value:
        return ops.experts(x, self.experts, add_to)


def unstack_experts(
    weights: Parameters, name: str, count: int, *, bare_are_transposed: bool = False
) -> None:
    """Give each expert tensors of its own, in a checkpoint that stacks them."""
    for role in ("gate_proj", "up_proj", "gate_up_proj", "down_proj"):
        for stored, suffix in {
            "": ".weight",
            ".weight": ".weight",
            "_bias": ".bias",
            ".bias": ".bias",
        }.items():
            name_of = f"{name}.{{}}.{role}{suffix}".format
            transposed = bare_are_transposed and not stored
            weights.unstack(f"{name}.{role}{stored}", count, name_of, transposed=transposed)
