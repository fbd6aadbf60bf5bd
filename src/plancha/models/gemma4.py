"""Gemma 4: layers that share keys and values, an input for each layer, and experts beside MLPs."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from plancha.graph.layers import AttentionState, Linear, Norm, Rope, Routing
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Block, GatedMlp, Heads, Residual, unweighted_norm
from plancha.models.gemma3 import sandwiches
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, read_gated_experts
from plancha.models.parameters import Parameters
from plancha.models.rope import scaling_by_type
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor

_LOCAL_ROPE = {"rope_theta": 1e4}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


@dataclass(frozen=True)
class _Attention:
    """With no key, it reads an earlier layer's cache. With no value, the key serves as one."""

    query: Linear
    query_norm: Norm
    output: Linear
    rope: Rope
    state: AttentionState
    key: tuple[Linear, Norm] | None = None
    value: Linear | None = None

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        layers = filter(None, (self.query, self.key and self.key[0], self.value))
        queries, *stored = (ops.linear(x, each) for each in layers)
        queries = ops.rope(ops.norm(queries, self.query_norm), self.rope)
        if not self.key:
            return ops.linear(ops.attend_again(queries, self.state), self.output, add_to)
        keys = ops.rope(ops.norm(stored[0], self.key[1]), self.rope)
        values = ops.norm(stored[-1], unweighted_norm(self.state.head_dim, self.query_norm.epsilon))
        return ops.linear(ops.attend(queries, keys, values, self.state), self.output, add_to)


@dataclass(frozen=True)
class _MlpAndExperts:
    """The two have norms of their own, so it takes the residual as it is."""

    mlp: Block
    mixture: Mixture
    before: tuple[Norm, Norm, Norm]  # the MLP, the experts and the router
    after: tuple[Norm, Norm]

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        dense, routed, router = (ops.norm(x, each) for each in self.before)
        results = self.mlp(ops, dense), ops.experts(routed, self.mixture.experts, routed_by=router)
        return ops.add(*map(ops.norm, results, self.after))


class Gemma4(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "tie_word_embeddings": True,
    }

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        activation = config.text("hidden_activation", "gelu_pytorch_tanh")
        self._caches: dict[int | None, AttentionState] = {}  # the last of each window
        super().__init__(config.with_changes({"hidden_act": activation}), weights, context)
        names = [f"model.layers.{index}" for index in range(len(self.layers))]
        self.scalars = [float(weights.values(f"{name}.layer_scalar", 1)[0]) for name in names]
        table, key = "model.embed_tokens_per_layer", "hidden_size_per_layer_input"
        self.input_width = size = config.get(key, int, 256 * (f"{table}.weight" in weights))
        if size:
            width, every = self.width, len(names) * size
            self.input_table = weights.matrix(table, self.vocab_size, every, is_vocabulary=True)
            self.input_projection = weights.linear("model.per_layer_model_projection", every, width)
            self.input_norm = self.norm("model.per_layer_projection_norm", size)
            self.input_layers = [
                (
                    weights.linear(f"{name}.per_layer_input_gate", size, width),
                    weights.linear(f"{name}.per_layer_projection", width, size),
                    self.norm(f"{name}.post_per_layer_input_norm"),
                )
                for name in names
            ]

    def forward(self, ops: Ops) -> Value:
        x, size = ops.residual(ops.embed(self.embedding, self.width**0.5)), self.input_width
        if size:
            projected = ops.scale(ops.linear(x, self.input_projection), self.width**-0.5)
            inputs = ops.add(
                ops.norm(projected, self.input_norm), ops.embed(self.input_table, size**0.5)
            )
        for index, layer in enumerate(self.layers):
            for block in layer:
                x = block(ops, x)
            if size:
                gate, projection, norm = self.input_layers[index]
                own = ops.scale(
                    ops.columns(inputs, range(index * size, (index + 1) * size)), 2**-0.5
                )
                gated = ops.multiply(ops.activated(x, gate, self.activation), own)
                x = ops.add(x, ops.norm(ops.linear(gated, projection), norm))
            x = ops.residual(ops.scale(x, self.scalars[index]))
        logits, key = self.logits(ops, x), "final_logit_softcapping"
        return ops.cap(logits, self.config.number(key)) if self.config.values.get(key) else logits

    def read_rope(self) -> tuple[Rope, int]:
        self._full_ropes: dict[int, Rope] = {}  # by the size of a head
        local = scaling_by_type(self.config, "sliding_attention", _LOCAL_ROPE)
        local.expect("partial_rotary_factor", 1)
        return self.rope_from(local, self.heads.dim)

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def window(self, index: int) -> int | None:
        return super().window(index) if index + 1 < self.config.size("num_hidden_layers") else None

    def layer(self, name: str, index: int) -> list[Residual]:
        config, weights = self.config, self.weights
        is_wide = self._shares_cache(index) and config.flag("use_double_wide_mlp", False)
        inner = config.size("intermediate_size") * (1 + is_wide)
        mlp = GatedMlp.read(weights, f"{name}.mlp", self.width, inner, self.activation)
        first, second = sandwiches(self, name, self.mixer(name, index), mlp)
        if not (config.flag("enable_moe_block", False) and second.before):
            return [first, second]
        count = config.size("num_experts")
        sizes = count, self.width, config.size("moe_intermediate_size")
        mlps = read_gated_experts(weights, f"{name}.experts", sizes, self.activation)
        scales = weights.values(f"{name}.router.per_expert_scale", count)
        routing = Routing(config.size("top_k_experts"), normalise=True, scales=scales)
        router = weights.values(f"{name}.router.scale", self.width) * self.width**-0.5
        both = _MlpAndExperts(
            mlp,
            Mixture.of(weights, f"{name}.router.proj", mlps, routing),
            (
                second.before,
                self.norm(f"{name}.pre_feedforward_layernorm_2"),
                Norm(Tensor.holding(name, router), self.epsilon),
            ),
            (
                self.norm(f"{name}.post_feedforward_layernorm_1"),
                self.norm(f"{name}.post_feedforward_layernorm_2"),
            ),
        )
        return [first, Residual(None, both, second.after)]

    def mixer(self, layer: str, index: int) -> Block:
        name, weights, window = f"{layer}.self_attn", self.weights, self.window(index)
        heads, rope = self._heads(index), self.rope
        if not window:
            full = scaling_by_type(self.config, "full_attention", _FULL_ROPE)
            rope = self._full_ropes.setdefault(heads.dim, self.rope_from(full, heads.dim)[0])
        state = AttentionState(heads.kv, heads.dim, 1.0, window)
        attention = _Attention(
            weights.linear(f"{name}.q_proj", heads.queries * heads.dim, self.width),
            self.norm(f"{name}.q_norm", heads.dim),
            weights.linear(f"{name}.o_proj", self.width, heads.queries * heads.dim),
            rope,
            self._caches.get(window, state),
        )
        is_alike = (attention.state.kv_heads, attention.state.head_dim) == (heads.kv, heads.dim)
        if rope.head_dim != heads.dim or (
            self._shares_cache(index) and (attention.state is state or not is_alike)
        ):
            raise weights.error(f"has no earlier layer with the heads of layer {index}")
        if self._shares_cache(index):
            weights.ignore(rf"{name}\.[kv]_(proj|norm)\.")
            return attention
        self._caches[window], size = state, heads.kv * heads.dim
        key = (
            weights.linear(f"{name}.k_proj", size, self.width),
            self.norm(f"{name}.k_norm", heads.dim),
        )
        has_value = window or not self.config.flag("attention_k_eq_v", False)
        value = weights.linear(f"{name}.v_proj", size, self.width) if has_value else None
        return replace(attention, state=state, key=key, value=value)

    def _shares_cache(self, index: int) -> bool:
        shared: int = self.config.get("num_kv_shared_layers", int, 0)
        return index >= self.config.size("num_hidden_layers") - shared

    def _heads(self, index: int) -> Heads:
        config, own = self.config, {}
        if "per_layer_config" in config:
            layers = config.section("per_layer_config")
            keys = (key for key in layers.values if key.lstrip("0") == str(index).lstrip("0"))
            own = layers.section(next(keys, "")).values
            if own.keys() - {"head_dim", "num_key_value_heads"}:
                raise config.wrong("per_layer_config", "only the sizes and numbers of heads")
        elif not self.window(index):
            own = {"head_dim": config.size("global_head_dim", 512)}
            if config.flag("attention_k_eq_v", False):
                own["num_key_value_heads"] = config.size(
                    "num_global_key_value_heads", self.heads.kv
                )
        return Heads.read(config.with_changes(own))
