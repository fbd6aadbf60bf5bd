"""LFM2 and LFM2.5: short gated convolutions, with attention in a few layers."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from plancha.graph.layers import SILU, Convolution, Linear
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block, GatedMlp, MlpNames, Residual
from plancha.models.llama import Llama
from plancha.models.mixture import Mixture, read_gated_experts, sigmoid_routing
from plancha.models.parameters import Parameters
from plancha.models.recurrent import read_convolution
from plancha.weights.settings import Settings

_MLP_NAMES = MlpNames("w1", "w3", "w2")


@dataclass(frozen=True)
class ShortConvolution:
    inputs: tuple[Linear, ...]  # the gate before, the gate after, and what they gate
    convolution: Convolution
    output: Linear

    def __call__(self, ops: Ops, x: Value, add_to: Value | None = None) -> Value:
        before, after, x = [ops.linear(x, each) for each in self.inputs]
        y = ops.convolve(ops.multiply(x, before), self.convolution)
        return ops.linear(ops.multiply(y, after), self.output, add_to)


class Lfm2(Llama):
    defaults: ClassVar[dict[str, Any]] = {
        "conv_L_cache": 3,
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    epsilon_key = "norm_eps"
    final_norm_name = "model.embedding_norm"
    attention_output_name = "out_proj"
    head_norm_name = "layernorm"

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        if "tie_embedding" in config:
            config = config.with_changes({"tie_word_embeddings": config.values["tie_embedding"]})
        super().__init__(config, weights, context)

    def layer(self, name: str, index: int) -> list[Residual]:
        return [
            Residual(self.norm(f"{name}.operator_norm"), self.mixer(name, index)),
            Residual(self.norm(f"{name}.ffn_norm"), self.mlp(f"{name}.feed_forward", index)),
        ]

    def mixer(self, layer: str, index: int) -> Block:
        attends = index in self.config.items("full_attn_idxs", int, [index])
        if kind := self.layer_type(index, "conv", "full_attention", "sliding_attention"):
            attends = kind != "conv"
        if attends:
            return super().mixer(layer, index)
        name, weights, width = f"{layer}.conv", self.weights, self.width
        parts = {
            f"{name}.{role}": range(at * width, (at + 1) * width) for at, role in enumerate("BCx")
        }
        weights.unfuse(f"{name}.in_proj", parts, width)
        taps = self.config.size("conv_L_cache")
        return ShortConvolution(
            tuple(weights.linear(part, width, width) for part in parts),
            read_convolution(weights, f"{name}.conv", width, taps, has_silu=False),
            weights.linear(f"{name}.out_proj", width, width),
        )

    def attention(self, name: str, index: int) -> Attention:
        query, key = (self.norm(f"{name}.{x}_{self.head_norm_name}", self.heads.dim) for x in "qk")
        return replace(super().attention(name, index), head_norms=(query, key))

    def mlp(self, name: str, index: int) -> Block:
        # A config may give its width before an adjustment.
        inner, *_ = self.weights.shape(f"{name}.w1.weight") or [1]
        return GatedMlp.read(self.weights, name, self.width, max(1, inner), SILU, _MLP_NAMES)


class Lfm2Moe(Lfm2):
    def mlp(self, name: str, index: int) -> Block:
        config, weights = self.config, self.weights
        if index < config.get("num_dense_layers", int, 2):
            return super().mlp(name, index)
        count = config.size("num_experts")
        sizes = count, self.width, config.size("moe_intermediate_size")
        mlps = read_gated_experts(weights, f"{name}.experts", sizes, SILU, _MLP_NAMES)
        bias = f"{name}.expert_bias" if config.flag("use_expert_bias", True) else None
        routing = sigmoid_routing(config, weights, bias, count, epsilon=1e-6)
        return Mixture.of(weights, f"{name}.gate", mlps, routing)
