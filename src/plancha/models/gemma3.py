"""Gemma 3's language model: norms on both sides of each block, and mostly local attention."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Norm
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Heads
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.rope import build_rope, read_scaling
from plancha.weights.settings import Settings
from plancha.weights.tensor import Tensor


class Gemma3(Llama):
    # The multimodal checkpoints rely on these: they list only what differs.
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_hidden_layers": 26,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "vocab_size": 262_208,
    }
    unsupported = ("attn_logit_softcapping", "final_logit_softcapping")

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        config = config.with_defaults(self.defaults)
        ropes = config.section("rope_parameters")
        local_config = {
            "rope_parameters": ropes.section("sliding_attention").values,
            "rope_theta": config.number("rope_local_base_freq", 10_000),
        }
        local = read_scaling(Settings(config.origin, local_config))
        local.expect("partial_rotary_factor", 1)
        self.local_rope, _ = build_rope(
            local, Heads.read(config).dim, config.size("max_position_embeddings"), context
        )
        is_nested = "full_attention" in ropes or "sliding_attention" in ropes
        full = ropes.section("full_attention") if is_nested else ropes
        own = {
            "hidden_act": config.text("hidden_activation", "gelu_pytorch_tanh"),
            "rope_parameters": full.values | config.section("rope_scaling").values,
            "rope_scaling": None,
        }
        super().__init__(config.with_changes(own), weights, context)

    def forward(self, ops: Ops) -> Value:
        x = ops.embed(self.embedding, self.width**0.5)
        for blocks in self.layers:
            for before, block, after in blocks:
                x = ops.add(x, ops.norm(block(ops, ops.norm(x, before)), after))
        return ops.linear(ops.norm(ops.select(x), self.final_norm), self.head)

    def layer(self, name: str, index: int) -> tuple[Any, ...]:
        before_attention, attention, after_attention, mlp = super().layer(name, index)
        before_mlp = self.norm(f"{name}.pre_feedforward_layernorm")
        after_mlp = self.norm(f"{name}.post_feedforward_layernorm")
        return (before_attention, attention, after_attention), (before_mlp, mlp, after_mlp)

    def norm(self, name: str, width: int | None = None) -> Norm:
        norm = super().norm(name, width)
        if self.config.flag("norm_weights_include_one", False):
            return norm
        return replace(norm, weight=Tensor.holding(name, norm.weight.values() + 1))

    def slides(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern", 6) != 0

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        return replace(
            attention,
            state=replace(
                attention.state, scale=self.config.number("query_pre_attn_scalar") ** -0.5
            ),
            rope=self.local_rope if attention.state.window else self.rope,
            head_norms=self.head_norms(name),
        )


def gemma3_multimodal(config: Settings, weights: Parameters, context: int | None) -> Gemma3:
    weights.rename(lambda name: name.replace("language_model.", ""))
    tied = {"tie_word_embeddings": config.flag("tie_word_embeddings", True)}
    return Gemma3(config.section("text_config").with_defaults(tied), weights, context)
