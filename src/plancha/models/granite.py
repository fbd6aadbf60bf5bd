"""Granite: Llama with four multipliers. Granite 4 adds Mamba-2 layers and experts."""

from dataclasses import replace

from plancha.graph.layers import Routing
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block, GatedMlp, MlpNames, Residual
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, read_gated_experts
from plancha.models.parameters import Parameters
from plancha.models.recurrent import Mamba2, StateShape
from plancha.weights.settings import Settings

_MLP_NAMES = MlpNames(down="output_linear", gate_and_up="input_linear")
_STATE_KEYS = "mamba_n_groups", "mamba_d_state", "mamba_n_heads", "mamba_d_head", "mamba_d_conv"


class Granite(Llama):
    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.logits_divisor = config.number("logits_scaling", 1)
        super().__init__(config, weights, context)

    def logits(self, ops: Ops, x: Value) -> Value:
        return ops.scale(super().logits(ops, x), 1 / self.logits_divisor)

    def layer(self, name: str, index: int) -> list[Residual]:
        scale = self.config.number("residual_multiplier", 1)
        return [replace(block, scale=scale) for block in super().layer(name, index)]

    def attention(self, name: str, index: int) -> Attention:
        attention, scale = (
            super().attention(name, index),
            self.config.number("attention_multiplier", 1),
        )
        return replace(attention, state=replace(attention.state, scale=scale))


class GraniteHybrid(Granite):
    def mixer(self, layer: str, index: int) -> Block:
        config = self.config
        kind = self.layer_type(index, "mamba", "linear_attention", "attention", "full_attention")
        if kind in ("attention", "full_attention"):
            attention = self.attention(f"{layer}.self_attn", index)
            has_rope = config.text("position_embedding_type", "") == "rope"
            return attention if has_rope else replace(attention, rope=None)
        config.expect("hidden_act", "silu", "swish")
        if config.values.get("mamba_d_head", "auto") == "auto":
            inner = config.size("mamba_expand", 2) * self.width
            config = config.with_changes({"mamba_d_head": inner // config.size("mamba_n_heads")})
        shape = StateShape.read(config, *_STATE_KEYS)
        return Mamba2.read(config, self.weights, f"{layer}.mamba", shape, self.epsilon)

    def window(self, index: int) -> None:
        return None

    def mlp(self, name: str, index: int) -> Block:
        config, weights, layer = self.config, self.weights, name.removesuffix(".mlp")
        sizes = self.width, config.size("shared_intermediate_size")
        if f"{name}.down_proj.weight" in weights:  # as MLX names it where there are no experts
            return GatedMlp.read(weights, name, *sizes, self.activation)
        shared = GatedMlp.read(weights, f"{layer}.shared_mlp", *sizes, self.activation, _MLP_NAMES)
        if not config.get("num_local_experts", int, 8):
            return shared
        name = f"{layer}.block_sparse_moe"
        counts = config.size("num_local_experts", 8), self.width, config.size("intermediate_size")
        mlps = read_gated_experts(weights, name, counts, self.activation, _MLP_NAMES)
        routing = Routing(config.size("num_experts_per_tok"), normalise=True)
        return replace(Mixture.of(weights, f"{name}.router.layer", mlps, routing), shared=shared)
