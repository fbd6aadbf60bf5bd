"""Gemma 3's language model: norms on both sides of each block, and mostly local attention."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Bidirectional
from plancha.graph.nodes import Value
from plancha.graph.ops import Ops
from plancha.models.blocks import Attention, Block, Heads, Residual
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.rope import build_rope, read_scaling
from plancha.weights.settings import Settings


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
    norms_add_one = True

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
        self.embedding_scale = self.width**0.5

    def layer(self, name: str, index: int) -> list[Residual]:
        return sandwiches(self, name, self.mixer(name, index), self.mlp(f"{name}.mlp", index))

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


class EmbeddingGemma(Gemma3):
    """Gemma 3 as an encoder."""

    def logits(self, ops: Ops, x: Value) -> Value:
        return ops.norm(ops.select(x), self.final_norm)

    def attention(self, name: str, index: int) -> Attention:
        attention = super().attention(name, index)
        causal = attention.state
        window = causal.window and causal.window // 2 + 1  # the config gives both sides together
        rule = Bidirectional(causal.kv_heads, causal.head_dim, causal.scale, window)
        return replace(attention, state=rule)


def sandwiches(model: Llama, name: str, attention: Block, mlp: Block) -> list[Residual]:
    """Each block has a norm before it and another after."""
    roles = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    norms = [model.norm(f"{name}.{role}_layernorm") for role in roles]
    return [Residual(norms[0], attention, norms[1]), Residual(norms[2], mlp, norms[3])]
