"""LFM3: LFM2 with sliding layers, a gate for each head, and a norm after each block."""

from dataclasses import replace
from typing import Any, ClassVar

from plancha.graph.layers import Rope
from plancha.models.blocks import Attention, Residual
from plancha.models.lfm2 import Lfm2
from plancha.models.rope import scaling_by_type

_LOCAL_ROPE = {"rope_theta": 1e4}
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 1e6}


class Lfm3(Lfm2):
    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {
        "conv_L_cache": 7,
        "head_dim": 128,
        "sliding_window": 256,
    }
    attention_output_name = "o_proj"
    head_norm_name = "norm"

    def read_rope(self) -> tuple[Rope, int]:
        config, dim = self.config, self.heads.dim
        config.get("layer_types", list)
        local = scaling_by_type(config, "sliding_attention", _LOCAL_ROPE)
        self.local_rope, _ = self.rope_from(local, dim)
        return self.rope_from(scaling_by_type(config, "full_attention", _FULL_ROPE), dim)

    def layer(self, name: str, index: int) -> list[Residual]:
        blocks = super().layer(name, index)
        if not self.config.flag("use_sandwich_norm", True):
            return blocks
        norms = self.norm(f"{name}.post_operator_norm"), self.norm(f"{name}.post_ffn_norm")
        return [replace(block, after=norm) for block, norm in zip(blocks, norms, strict=True)]

    def attention(self, name: str, index: int) -> Attention:
        attention, gate = super().attention(name, index), None
        if self.config.flag("use_attention_gate", True):
            role = "g_proj" if f"{name}.g_proj.weight" in self.weights else "gate_proj"
            gate = self.weights.exact_linear(f"{name}.{role}", self.heads.queries, self.width)
        rope = self.local_rope if attention.state.window else self.rope
        return replace(attention, gate=gate, rope=rope)
