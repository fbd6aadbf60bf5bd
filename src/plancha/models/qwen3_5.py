"""Qwen3.5 and later, and Qwen3-Next: gated DeltaNet, with attention in every fourth layer."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from plancha.graph.layers import Norm
from plancha.models.blocks import Attention, Block, GatedMlp
from plancha.models.llama import Llama
from plancha.models.parameters import Parameters
from plancha.models.qwen3_moe import read_mixture
from plancha.models.recurrent import DeltaNet, StateShape, read_convolution, read_recurrence
from plancha.weights.settings import Settings

_STATE_DEFAULTS = {
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


class Qwen35(Llama):
    defaults: ClassVar[dict[str, Any]] = _STATE_DEFAULTS | {
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
    }
    may_turn_part = True
    norms_add_one = True
    attention_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    def __init__(self, config: Settings, weights: Parameters, context: int | None) -> None:
        # MLX adds the 1 to its norms as it moves the convolutions' taps to their middle axis.
        names = (f"model.layers.{at}.linear_attn.conv1d.weight" for at in range(8))
        if any(weights.shape(name)[2:] == (1,) for name in names):
            config = config.with_changes({"norm_weights_include_one": True})
        super().__init__(config, weights, context)

    def mixer(self, layer: str, index: int) -> Block:
        is_full = (index + 1) % self.config.size("full_attention_interval", 4) == 0
        if kind := self.layer_type(index, "linear_attention", *self.attention_types):
            is_full = kind != "linear_attention"
        return super().mixer(layer, index) if is_full else self.delta_net(f"{layer}.linear_attn")

    def window(self, index: int) -> None:
        return None

    def attention(self, name: str, index: int) -> Attention:
        weights, heads = self.weights, self.heads
        rows = np.arange(2 * heads.queries * heads.dim).reshape(heads.queries, 2, -1)
        halves = {
            f"{name}.{role}_proj": rows[:, at].ravel().tolist() for at, role in enumerate("qg")
        }
        weights.unfuse(f"{name}.q_proj", halves, self.width)
        gate = weights.linear(f"{name}.g_proj", heads.queries * heads.dim, self.width)
        return replace(super().attention(name, index), head_norms=self.head_norms(name), gate=gate)

    def delta_net(self, name: str) -> DeltaNet:
        config, weights, width = self.config, self.weights, self.width
        config.expect("hidden_act", "silu", "swish")
        shape = StateShape.read(config, *_STATE_DEFAULTS)
        self._unfuse(f"{name}.in_proj", shape)
        layers = [
            weights.linear(f"{name}.in_proj_qkv", shape.channels, width),
            weights.exact_linear(f"{name}.in_proj_a", shape.heads, width),
            weights.exact_linear(f"{name}.in_proj_b", shape.heads, width),
            weights.linear(f"{name}.in_proj_z", shape.inner, width),
            weights.linear(f"{name}.out_proj", width, shape.inner),
        ]
        # GGUF reorders the value heads, and an adapter's would then be in the wrong places.
        alternate = config.flag("value_heads_alternate", False) and shape.heads > shape.key_heads
        inputs, steps, strengths, gate, output = (
            replace(each, name="", fused=None) if alternate else each for each in layers
        )
        return DeltaNet(
            *(inputs, steps, strengths, gate, output),
            read_convolution(weights, f"{name}.conv1d", shape.channels, shape.taps, has_silu=True),
            read_recurrence(weights, name, shape, keys_alternate=alternate),
            Norm(weights.tensor(f"{name}.norm.weight", shape.value_dim), self.epsilon),
        )

    def _unfuse(self, name: str, shape: StateShape) -> None:
        """Qwen3-Next has each key head's rows together, and GGUF has one layer after another."""
        keys, values = shape.key_dim, shape.inner // shape.key_heads
        rows = np.arange(shape.channels + shape.inner)
        *qkv, z = np.split(rows.reshape(shape.key_heads, -1), np.cumsum([keys, keys, values]), 1)
        gates = np.arange(2 * shape.heads)
        fused = {
            "qkvz": {"qkv": np.concatenate(qkv, axis=None), "z": z},
            "ba": dict(zip("ba", np.split(gates.reshape(shape.key_heads, -1), 2, 1), strict=True)),
            "qkv_z": {"qkv": rows[: shape.channels], "z": rows[shape.channels :]},
            "b_a": dict(zip("ba", np.split(gates, 2), strict=True)),
        }
        for whole, parts in fused.items():
            is_adapted = whole in ("qkvz", "ba") and self.config.text("model_type") == "qwen3_next"
            if is_adapted or f"{name}_{whole}.weight" in self.weights:
                own = {f"{name}_{part}": each.ravel().tolist() for part, each in parts.items()}
                self.weights.unfuse(f"{name}_{whole}", own, self.width)


class Qwen35Moe(Qwen35):
    defaults: ClassVar[dict[str, Any]] = Qwen35.defaults | {"norm_topk_prob": True}

    def mlp(self, name: str, index: int) -> Block:
        if not (mixture := read_mixture(self, name, index)):
            return super().mlp(name, index)
        weights, inner = self.weights, self.config.size("shared_expert_intermediate_size")
        shared = GatedMlp.read(weights, f"{name}.shared_expert", self.width, inner, self.activation)
        gate = weights.exact_linear(f"{name}.shared_expert_gate", 1, self.width)
        return replace(mixture, shared=shared, shared_gate=gate)
